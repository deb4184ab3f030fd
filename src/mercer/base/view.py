"""One set of samples with its kernel, for methods that relate two such sets."""

from dataclasses import replace

from mercer.backends.arrays import Array, Input
from mercer.base.context import FitContext, SharedWork
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.parameters import declare_parameters
from mercer.base.prediction import dispatch_rowwise
from mercer.base.space import Space
from mercer.kernels.base import Kernel
from mercer.kernels.samples import contains_objects, reshape_to_column


@declare_parameters
class View(KernelEstimator, stored_as="View"):
    """The kernel, the column names and the model of one view. A flat list is one column."""

    def build_space(self, X: Input, context: FitContext) -> Space:
        """Validate the samples `X`, and return their Gram matrix or features as a `Space`.

        The features may be centered. `context` gives the memory limit; its cache is not used.
        """
        self._validate_params()
        data = self._read_dataset(reshape_to_column(X), None, None)
        return self._build_space(data, replace(context, shared=SharedWork()), centered=True)

    @dispatch_rowwise
    def predict_outputs(self, X: Input) -> Array:
        """Return the outputs of ``model_`` for each row of `X`."""
        return self._compute_outputs(reshape_to_column(X))


def is_kernel_applicable(kernel: object, Y: Input) -> bool:
    """Return whether `kernel` can be applied to `Y`. A kernel on objects takes no numbers."""
    return not (isinstance(kernel, Kernel) and kernel.takes_objects()) or contains_objects(Y)
