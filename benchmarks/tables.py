"""The learned kernel against gradient boosting and xRFM, all with defaults, as Markdown.

Each Parquet file is a shuffled table with a column "target". It is a regression target if it holds
floats, and otherwise a class label. The last quarter, up to 10,000 rows, is scored; in a table of
under 2,500 rows, each quarter in turn. The error is the RMSE divided by the targets' standard
deviation or, for classes, the root of the Brier score.
"""

import argparse
import contextlib
import io
import math
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import impute, linear_model, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline

import mercer
from benchmarks.timing import get_peak_memory

_WARM_UP_TABLE = pd.DataFrame({"x": np.arange(2500), "target": np.sin(np.arange(2500))})


def convert_for_peers(X):
    """Convert dates in `X` to numbers and other strings to categories.

    Return the new table, whose columns are named x0, x1, …, and the names of its categorical ones.
    """
    X = X.copy()
    categories = []
    for name in [name for name in X if X[name].dtype.kind not in "biuf"]:
        if X[name].astype(str).str.match(r"\d{4}-\d\d-\d\d").all():
            X[name] = (pd.to_datetime(X[name]) - pd.Timestamp(0)).dt.days
        else:
            X[name] = X[name].astype(object).fillna("nan").astype(str).astype("category")
            categories.append(name)
    renamed = X.set_axis([f"x{j}" for j in range(X.shape[1])], axis=1)
    return renamed, [f"x{X.columns.get_loc(name)}" for name in categories]


def build_encoder(categories):
    """Return one-hot encoding for the categories, and imputation and scaling for the rest."""
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    numeric_pipeline = make_pipeline(
        impute.SimpleImputer(add_indicator=True), preprocessing.StandardScaler()
    )
    return make_column_transformer((one_hot, categories), remainder=numeric_pipeline)


class _XRFMAdapter:
    """xRFM on standardized columns and targets, with a fifth of the rows for its validation."""

    def __init__(self, is_regression, categories):
        from xrfm import xRFM

        self.is_regression = is_regression
        self.encoder = build_encoder(categories)
        self.model = xRFM(
            device="cpu", tuning_metric="mse" if is_regression else "brier", verbose=False
        )

    def fit(self, X, y):
        X = np.float32(self.encoder.fit_transform(X))
        n_train = len(y) * 4 // 5
        if self.is_regression:
            self.mean = y.mean()
            self.scale = y.std()
            y = np.float32((y - self.mean) / self.scale)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            self.model.fit(X[:n_train], y[:n_train], X[n_train:], y[n_train:])

    def predict(self, X):
        F = self.model.predict(np.float32(self.encoder.transform(X)))
        return self.mean + self.scale * np.ravel(F)

    def predict_proba(self, X):
        return self.model.predict_proba(np.float32(self.encoder.transform(X)))


def _build_mercer(is_regression, _):
    return mercer.AutoKernelRegressor() if is_regression else mercer.AutoKernelClassifier()


def _build_catboost(is_regression, categories):
    from catboost import CatBoostClassifier, CatBoostRegressor

    model_class = CatBoostRegressor if is_regression else CatBoostClassifier
    return model_class(cat_features=categories, verbose=0, allow_writing_files=False)


def _build_lightgbm(is_regression, _):
    from lightgbm import LGBMClassifier, LGBMRegressor

    return (LGBMRegressor if is_regression else LGBMClassifier)(verbose=-1)


def _build_linear_model(is_regression, categories):
    ridge = linear_model.RidgeCV(np.logspace(-3, 4, 15))
    model = ridge if is_regression else linear_model.LogisticRegression(max_iter=500)
    return make_pipeline(build_encoder(categories), model)


MODELS = {
    "Mercer": _build_mercer,
    "CatBoost": _build_catboost,
    "LightGBM": _build_lightgbm,
    "xRFM": _XRFMAdapter,
    "Linear": _build_linear_model,
}


def measure_model(name, table):
    """Return the mean error, fit time and interval coverage of the model `name` on `table`."""
    X = table.drop(columns="target")
    y = table["target"].to_numpy()
    n = len(table)
    X, categories = (X, []) if name == "Mercer" else convert_for_peers(X)
    if not (is_regression := y.dtype.kind == "f"):
        y = np.unique(y, return_inverse=True)[1]
    if n < 2500:
        test_ranges = [(n * k // 4, n * (k + 1) // 4) for k in range(4)]
    else:
        test_ranges = [(max(n * 3 // 4, n - 10_000), n)]
    results = []
    for start, stop in test_ranges:
        train = np.r_[:start, stop:n]
        model = MODELS[name](is_regression, categories)
        start_time = time.perf_counter()
        model.fit(X.iloc[train], y[train])
        seconds = time.perf_counter() - start_time
        queries = X.iloc[start:stop]
        y_true = y[start:stop]
        if is_regression:
            squared_errors = (model.predict(queries) - y_true) ** 2 / y_true.var(ddof=1)
        else:
            differences = np.eye(y.max() + 1)[y_true]
            differences[:, np.unique(y[train])] -= model.predict_proba(queries)
            squared_errors = (differences**2).sum(axis=1)
        coverage = math.nan
        if hasattr(model, "predict_interval"):
            low, high = model.predict_interval(queries).T
            coverage = np.mean((low <= y_true) & (y_true <= high))
        results.append((np.sqrt(squared_errors.mean()), seconds, coverage))
    return np.mean(results, axis=0).tolist()


def _warm_and_measure(name, table):
    """Return `measure_model` and the peak megabytes, or None if the library is missing."""
    try:  # Mercer compiles what a table needs, and the other libraries only need to load
        measure_model(name, table.head(3000) if name == "Mercer" else _WARM_UP_TABLE)
    except ImportError:
        return None
    return [*measure_model(name, table), get_peak_memory() / 2**20]


def compare_models(tables, models=MODELS):
    """Measure each installed one of `models` on each of `tables`, each in its own process."""
    results = {}
    fork = multiprocessing.get_context("fork")
    for title, table in tables:
        results[title] = row = {"size": f"{len(table):,} × {table.shape[1] - 1}"}
        for name in models:
            with ProcessPoolExecutor(1, fork) as pool:
                if figures := pool.submit(_warm_and_measure, name, table).result():
                    row[name] = figures
    return results


def compute_ratios(results, name):
    """Return the errors and the times of the model `name` in `results`, divided by CatBoost's."""
    return np.transpose([np.divide(row[name][:2], row["CatBoost"][:2]) for row in results.values()])


def _format_figures(name, error, seconds, coverage, megabytes):
    extras = [f"{megabytes:.0f} MB"] * (name == "Mercer") + [f"{coverage:.1%}"] * (coverage >= 0)
    return ", ".join([f"{error:.3f}", f"{seconds:.1f} s", *extras])


def generate_table_lines(results):
    """Yield the Markdown table of `results`, followed by each model's ratios to CatBoost."""
    names = [name for name in MODELS if all(name in row for row in results.values())]
    yield "| Table | Size | " + " | ".join(names) + " |\n" + "| --- " * (len(names) + 2) + "|"
    for title, row in results.items():
        yield (
            f"| {title} | {row['size']} | "
            + " | ".join(_format_figures(n, *row[n]) for n in names)
            + " |"
        )
    if "CatBoost" in names:
        errors, seconds = np.transpose([compute_ratios(results, name) for name in names], (1, 2, 0))
        for title, figures in [
            ("Error over CatBoost's: geometric mean", np.exp(np.log(errors).mean(axis=0))),
            ("Median", np.median(errors, axis=0)),
            ("Worst", errors.max(axis=0)),
            ("Time over CatBoost's: geometric mean", np.exp(np.log(seconds).mean(axis=0))),
        ]:
            yield f"| **{title}** | | " + " | ".join(f"{figure:.3f}" for figure in figures) + " |"


def main():
    """Run the models that are requested and installed."""
    parser = argparse.ArgumentParser(prog="benchmarks.tables", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    tables = ((file.stem, pd.read_parquet(file)) for file in options.files)
    print(*generate_table_lines(compare_models(tables, options.models)), sep="\n")


if __name__ == "__main__":
    main()
