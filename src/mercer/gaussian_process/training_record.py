"""What a fitted Gaussian process keeps of its fit, as plain values that a model file can store."""

from typing import TypedDict

from mercer.backends.arrays import Array, Samples
from mercer.backends.dataset import Dataset
from mercer.gaussian_process.prior import Prior
from mercer.kernels.base import Kernel
from mercer.kernels.learning.tabulated import untabulate_kernel


class TrainingRecord(TypedDict, total=False):
    """The state for ``log_marginal_likelihood`` and ``partial_fit``. The keys are stored names."""

    # The fields of the learned `Prior`.
    kernel: Kernel
    amplitude: float
    noise: float
    intercept: bool
    extra: Array | None
    #: The parameters that were learned.
    names: list[str]
    # The training rows, unless the model is low-rank or its kernel is precomputed.
    X: Samples
    y: Array
    w: Array
    #: The kernel in whose metric a Vecchia process ordered its rows.
    metric: Kernel | None
    #: For a classifier on a precomputed kernel: k(x, x), if it is constant.
    diagonal: float | None
    # For a regressor: the user's targets are level + scale · y, and the weights are unit · w.
    level: Array
    scale: Array
    unit: float
    # For a regressor: the rows, and the distinct samples, from which the parameters were learned.
    n_learned_rows: int
    n_learned_sites: int
    #: For a low-rank regressor: the user's X, y and weights, while those rows are few.
    buffer: tuple[Samples, Array, Array]


def build_record(prior: Prior, data: Dataset | None, free_names: list[str]) -> TrainingRecord:
    """Record the learned `prior`, its `free_names`, and the training `data` unless that is None."""
    record = TrainingRecord(
        kernel=untabulate_kernel(prior.kernel),
        amplitude=prior.amplitude,
        noise=prior.noise,
        intercept=prior.intercept,
        extra=prior.extra,
        names=free_names,
    )
    if data is not None:
        extra_noise = None if prior.extra is None else prior.extra[data.source_indices]
        record |= {"X": data.X, "y": data.y, "w": data.w, "extra": extra_noise}
    return record


def restore_prior(record: TrainingRecord) -> Prior:
    """Return the learned prior in `record`."""
    return Prior(
        record["kernel"], record["amplitude"], record["noise"], record["intercept"], record["extra"]
    )


def restore_rows(record: TrainingRecord) -> Dataset:
    """Return the training rows in `record`, or raise ValueError if it has none."""
    if record.get("X") is None:
        raise ValueError(
            "log_marginal_likelihood(theta) needs the training rows, which this model does not "
            "store: it is low-rank, has kernel='precomputed' or comes from an older file."
        )
    return Dataset(record["X"], record["y"], record["w"])
