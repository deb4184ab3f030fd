"""Hyperparameter searches."""

from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from benchmarks import accuracy, jobs
from benchmarks.data import DataSplit, load_split
from benchmarks.timing import Job, JobFactory, Row


def _prepare_search(
    class_path: str, data: DataSplit, param_grid: dict[str, list[float]] | None
) -> JobFactory:
    """Return a factory for a search over `param_grid`, for the estimator at `class_path`."""

    def make_job() -> Job:
        model = resolve_name(class_path)()
        if class_path.startswith("mercer"):
            search = resolve_name("mercer:KernelSearchCV")(model, param_grid)
        else:
            search = resolve_name("sklearn.model_selection:GridSearchCV")(
                model.set_params(cache_size=2000), param_grid, n_jobs=-1
            )
        return Job(
            lambda: search.fit(data.X, data.y),
            lambda fitted: f"best {fitted.best_score_:.4f}, {accuracy.format_score(fitted, data)}",
        )

    return make_job


def compare_grid_search(data_directory: Path | None) -> Iterator[Row]:
    """Search over 4 C × 4 gamma × 5 folds."""
    for name, model in [
        ("spam", "SVC"),
        ("magic", "SVC"),
        ("california", "SVR"),
        ("kin40k", "SVR"),
    ]:
        data = load_split(data_directory, name, 4000)
        param_grid = {"C": [0.1, 1, 10, 100], "gamma": list(data.gamma * 4.0 ** np.arange(-2, 2))}
        peers = {
            peer: _prepare_search(f"{module}.svm:{model}", data, param_grid)
            for peer, module in [("intelex", "sklearnex"), ("scikit-learn", "sklearn")]
        }
        yield Row(
            f"`{model}` {data.title}", _prepare_search(f"mercer:{model}", data, param_grid), peers
        )


def compare_ridge_cv(data_directory: Path | None) -> Iterator[Row]:
    """`KernelRidgeCV` over 20 penalties."""
    for name in ("california", "kin40k"):
        data = load_split(data_directory, name, 2500)
        alphas = np.logspace(-4, 2, 20)
        options = {"kernel": "rbf", "kernel_params": {"gamma": data.gamma}, "alphas": alphas}
        peer = jobs.prepare_fit("himalaya.kernel_ridge:KernelRidgeCV", data, **options)
        yield Row(
            data.title,
            jobs.prepare_fit("mercer:KernelRidgeCV", data, alphas=alphas),
            {"himalaya": peer},
        )


def compare_automatic_search(data_directory: Path | None) -> Iterator[Row]:
    """The search with no grid, beside Mercer's own on 11 C × 10 gamma."""
    for name, model in [
        ("spam", "SVC"),
        ("magic", "SVC"),
        ("pendigits", "SVC"),
        ("california", "SVR"),
    ]:
        data = load_split(data_directory, name, 4000)
        param_grid = {"C": list(np.logspace(-2, 3, 11)), "gamma": list(np.logspace(-3.5, 1, 10))}
        grid_job = _prepare_search(f"mercer:{model}", data, param_grid)
        yield Row(
            f"`{model}` {data.title}",
            _prepare_search(f"mercer:{model}", data, None),
            {"grid": grid_job},
        )
