"""Support vector machines."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import log_loss

from benchmarks import accuracy, jobs
from benchmarks.data import DataSplit, load_split
from benchmarks.timing import Job, JobFactory, Row

#: The dataset, the maximum number of training rows, and C.
BINARY_CASES = [
    ("spam", None, 10),
    ("letter", None, 10),
    ("magic", None, 10),
    ("magic", 10000, 1000),
    ("ijcnn1", 49990, 10),
    ("skin", 50000, 10),
    ("adult", 32561, 1),
    ("fashion", 15000, 10),
]
REGRESSION_DATASETS = ("california", "protein", "kin40k")


def compare_with_libsvm(
    class_name: str,
    data: DataSplit,
    prepare_job: Callable[..., JobFactory] = jobs.prepare_fit,
    **options: Any,
) -> Row:
    """Return the row that compares Mercer's `class_name` with scikit-learn's and intelex's."""
    title_options = [f"{key} {value}" for key, value in options.items() if key in ("C", "nu")]
    options["gamma"] = data.gamma
    peers = {
        "intelex": prepare_job(f"sklearnex.svm:{class_name}", data, cache_size=2000, **options),
        "scikit-learn": prepare_job(f"sklearn.svm:{class_name}", data, cache_size=2000, **options),
    }
    if class_name == "OneClassSVM":
        del peers["intelex"]  # it has none
    return Row(
        ", ".join([f"`{class_name}` {data.title}", *title_options]),
        prepare_job(f"mercer:{class_name}", data, **options),
        peers,
    )


def compare_svc_binary(data_directory: Path | None) -> Iterator[Row]:
    """Binary `SVC` fit."""
    for name, n_rows, C in BINARY_CASES:
        yield compare_with_libsvm(
            "SVC",
            load_split(data_directory, name, n_rows, binary=True),
            format_accuracy=accuracy.format_kkt_gap,
            C=C,
        )


def compare_svc_float32(data_directory: Path | None) -> Iterator[Row]:
    """Binary `SVC` fit, float32 input."""
    for name, n_rows, C in (BINARY_CASES[0], BINARY_CASES[2], *BINARY_CASES[-2:]):
        data = load_split(data_directory, name, n_rows, binary=True)
        data = dataclasses.replace(data, X=data.X.astype(np.float32))
        yield compare_with_libsvm("SVC", data, format_accuracy=accuracy.format_kkt_gap, C=C)


def compare_svc_prediction(data_directory: Path | None) -> Iterator[Row]:
    """Prediction of the held-out rows."""
    for name, is_binary in [
        ("spam", True),
        ("magic", True),
        ("ijcnn1", True),
        ("adult", True),
        ("fashion", True),
        ("letter", False),
    ]:
        row = compare_with_libsvm(
            "SVC",
            load_split(data_directory, name, 10000, binary=is_binary),
            jobs.prepare_predict,
            C=10,
        )
        if name in ("adult", "fashion"):
            del row.peers["scikit-learn"]  # ten times slower, and minutes to fit
        yield row


def compare_svc_multiclass(data_directory: Path | None) -> Iterator[Row]:
    """Multiclass `SVC` fit."""
    for name in ("letter", "pendigits", "fashion"):
        yield compare_with_libsvm("SVC", load_split(data_directory, name, 15000), C=10)


def compare_svm_variants(data_directory: Path | None) -> Iterator[Row]:
    """`SVR`, `NuSVR`, `NuSVC` and `OneClassSVM` fit."""
    for name in REGRESSION_DATASETS:
        data = load_split(data_directory, name, 20000)
        yield from (
            compare_with_libsvm("SVR", data, C=1),
            compare_with_libsvm("NuSVR", data, nu=0.5),
        )
    for name in ("spam", "magic", "adult"):
        data = load_split(data_directory, name, 16000, binary=True)
        yield from (
            compare_with_libsvm("NuSVC", data, nu=0.4),
            compare_with_libsvm("OneClassSVM", data, nu=0.1),
        )


def compare_svc_probabilities(data_directory: Path | None) -> Iterator[Row]:
    """`SVC(probability=True)`, beside Mercer's plain fit and then scikit-learn's own."""

    def format_accuracy(model: BaseEstimator, data: DataSplit) -> str:
        return f"log loss {log_loss(data.y_test, model.predict_proba(data.X_test)):.4f}"

    for name in ("spam", "magic", "letter"):
        data = load_split(data_directory, name, 9000)
        options = {"C": 10, "gamma": data.gamma, "random_state": 0}
        mercer_job, sklearn_job = (
            jobs.prepare_fit(f"{module}:SVC", data, format_accuracy, probability=True, **options)
            for module in ("mercer", "sklearn.svm")
        )
        yield Row(
            data.title, mercer_job, {"plain fit": jobs.prepare_fit("mercer:SVC", data, **options)}
        )
        yield Row(data.title, mercer_job, {"scikit-learn": sklearn_job})


def compare_svm_formulations(data_directory: Path | None) -> Iterator[Row]:
    """Machines with no peer, beside their nearest sibling in Mercer."""

    def make_row(data: DataSplit, name: str, baseline: str, **options: Any) -> Row:
        title = " ".join([f"`{name}`", *options.values(), data.title])
        peers = {f"`{baseline}`": jobs.prepare_fit(f"mercer:{baseline}", data)}
        return Row(title, jobs.prepare_fit(f"mercer:{name}", data, **options), peers)

    for name in ("spam", "magic", "ijcnn1"):
        yield make_row(load_split(data_directory, name, 20000), "SVC", "SVC", loss="squared_hinge")
    yield make_row(
        load_split(data_directory, "kin40k", 20000),
        "SVR",
        "SVR",
        loss="squared_epsilon_insensitive",
    )
    yield make_row(load_split(data_directory, "magic"), "SVDD", "OneClassSVM")
    for formulation in ("crammer_singer", "weston_watkins"):
        yield make_row(
            load_split(data_directory, "pendigits"), "SVC", "SVC", multiclass=formulation
        )
    yield make_row(load_split(data_directory, "magic", 5000), "LPSVC", "SVC")


def compare_reduced_set(data_directory: Path | None) -> Iterator[Row]:
    """Prediction by `ReducedSet` with a tenth of the support vectors."""
    from mercer import SVC

    for name, n_rows in [("magic", 15000), ("adult", 32561)]:
        data = load_split(data_directory, name, n_rows)

        def make_job(data: DataSplit = data) -> Job:
            n_vectors = len(SVC().fit(data.X, data.y).support_) // 10
            return jobs.prepare_predict(
                "mercer:ReducedSet", data, estimator=SVC(), n_vectors=n_vectors
            )()

        yield Row(data.title, make_job, {"`SVC`": jobs.prepare_predict("mercer:SVC", data)})
