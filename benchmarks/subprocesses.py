"""The time of complete processes: short scripts, and the command line."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.data import load_split
from benchmarks.timing import Job, JobFactory, Row

_SCRIPT = """
import numpy as np
from {} import {} as Model
X = np.random.default_rng(0).normal(size=(200, 10))
Model(kernel="rbf").fit(X, X[:, 0] > 0).predict(X)
"""


def _run_python(*arguments: str, **options: Any) -> str:
    return subprocess.check_output([sys.executable, *arguments], text=True, **options)


def _prepare_subprocess(
    run: Callable[[], Any], format_accuracy: Callable[[Any], str] = lambda _: ""
) -> JobFactory:
    return lambda: Job(run, format_accuracy, is_subprocess=True)


def _prepare_first_run(*arguments: str, **options: Any) -> JobFactory:
    """Return a factory for a Python process with `arguments` and an empty Numba cache."""

    def run() -> None:
        with tempfile.TemporaryDirectory() as empty_directory:
            _run_python(
                *arguments, env=os.environ | {"NUMBA_CACHE_DIR": empty_directory}, **options
            )

    return _prepare_subprocess(run)


def compare_startup(data_directory: Path | None) -> Iterator[Row]:
    """A new process: import, fit and predict on 200 rows."""

    def prepare_script(module: str, name: str) -> JobFactory:
        return _prepare_subprocess(lambda: _run_python("-c", _SCRIPT.format(module, name)))

    for name, module in [("SVC", "sklearn.svm"), ("KernelRidge", "sklearn.kernel_ridge")]:
        title = f"`{name}`, a new process"
        yield Row(
            title, prepare_script("mercer", name), {"scikit-learn": prepare_script(module, name)}
        )
    yield Row(
        "`SVC`, the first run ever, which compiles",
        _prepare_first_run("-c", _SCRIPT.format("mercer", "SVC")),
    )


def compare_command_line(data_directory: Path | None) -> Iterator[Row]:
    """The command line on CSV files, with no options but the target."""

    def format_scores(output: str) -> str:
        scores = json.loads(output).get("scores", {})
        return ", ".join(
            f"{name} {scores[name]:.3f}" for name in ("accuracy", "r2") if name in scores
        )

    with tempfile.TemporaryDirectory() as directory:
        launcher = ["-c", "import sys; from mercer.cli import main; sys.exit(main())"]
        for name, n_rows, subcommands in [
            ("magic", 200, ["fit", "predict"]),
            ("magic", 5000, ["fit", "embed", "outliers"]),
            ("skin", 50_000, ["fit", "embed", "outliers"]),
            ("california", None, ["fit"]),
            ("flights", None, ["fit", "predict", "smooth"]),
        ]:
            data = load_split(data_directory, name, n_rows)
            table = pd.DataFrame(data.X).add_prefix("x").assign(y=data.y)
            table.to_csv(Path(directory, "data.csv"), index=False, float_format="%.6g")
            for command in subcommands:
                arguments = {
                    "fit": "data.csv --target y -o model",
                    "predict": "model data.csv -o out.csv",
                    "smooth": "data.csv -x x0 -y y -o out.csv",
                }.get(command, "data.csv -o out.csv")
                argv = [*launcher, command, *arguments.split(), "--json"]
                job = _prepare_subprocess(
                    lambda argv=argv: _run_python(*argv, cwd=directory), format_scores
                )
                yield Row(f"`mercer {command}` {data.title}", job)
            if n_rows == 5000:
                argv = [*launcher, "fit", "data.csv", "--target", "y", "--report", "report.html"]
                warm_run = {
                    "again": _prepare_subprocess(
                        lambda argv=argv: _run_python(*argv, cwd=directory)
                    )
                }
                title = f"`mercer fit --report` {data.title}, the first run ever"
                yield Row(title, _prepare_first_run(*argv, cwd=directory), warm_run)
