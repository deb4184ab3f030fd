"""The learned kernel as an ordinary one, which takes the unprocessed table."""

from collections.abc import Iterator

import numpy as np

from mercer.backends.arrays import Array, Samples, select_rows
from mercer.backends.dataset import Dataset
from mercer.backends.tiles.base import Tiles
from mercer.columns.schema import Schema, convert_to_frame
from mercer.kernels.base import Kernel, ScaleMode
from mercer.kernels.table.encoding import Encoding
from mercer.kernels.table.formula import EncodedRows, KernelInputs, TableFormula

_BATCH_VALUES = 2**21  # numbers in one batch of encoded rows, which bounds the memory


class TableKernel(Kernel, stored_as="TableKernel"):
    """k = exp(−‖z₁ − z₁′‖₁) + Matérn(‖z₂ − z₂′‖₂) + an additive and a linear part, on a table.

    Each z is a learned warp of the columns. This is the ``kernel_`` of a fitted
    `AutoKernelRegressor` or `AutoKernelClassifier`, and is not built by hand. It takes tables with
    the same columns, missing values and all, and any estimator can use it.

    Parameters
    ----------
    schema
        The names and types of the columns.
    encoding
        Their knots, levels and vocabularies.
    formula
        The learned weights.
    """

    def __init__(self, schema: Schema, encoding: Encoding, formula: TableFormula) -> None:
        self.schema = schema
        self.encoding = encoding
        self.formula = formula

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"TableKernel(<{self.schema.n_columns} columns>)"

    def __sklearn_clone__(self) -> TableKernel:
        """Return a shallow copy, so that `sklearn.base.clone` keeps the learned state."""
        return TableKernel(self.schema, self.encoding, self.formula)

    def takes_objects(self) -> bool:
        """Return whether the input is a table of objects, which it is unless it is sparse."""
        return self.schema.column_types != ["sparse"]

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Check that `data` has the columns of the training table. `scales` is unused."""
        self.schema.check_names(data.n_features, data.names)

    def iterate_encoded_batches(self, X: Samples) -> Iterator[tuple[slice, EncodedRows]]:
        """Yield the slice and the encoded rows of each batch of the table X."""
        batch_size = int(np.clip(_BATCH_VALUES // self._count_row_values(), 256, 2**16))
        for start in range(0, X.shape[0], batch_size):
            span = slice(start, start + batch_size)
            batch = select_rows(X, span)
            yield (
                span,
                self.encoding.encode_columns(
                    self.schema.convert_columns(batch, start), batch.shape[0]
                ),
            )

    def _count_row_values(self) -> int:
        """Estimate how many numbers one row takes: its parsed cells and its encoded features."""
        n_encoded = len(self.formula.warp_anchors) + self.formula.weights.vector_scales.size
        return len(self.schema.column_types) + n_encoded

    def prepare_samples(self, X: Samples) -> KernelInputs:
        """Parse and encode the table `X`, and return the input of each sub-kernel."""
        columns = self.schema.convert_columns(convert_to_frame(X))
        return self.formula.compute_inputs(self.encoding.encode_columns(columns, X.shape[0]))

    def build_tiles(self, X: KernelInputs, Y: KernelInputs) -> Tiles:
        """Return k(X, Y) for prepared samples as a lazy matrix, with blocks computed on demand."""
        return self.formula.build_tiles(X, Y)

    def compute_diagonal(self, X: KernelInputs) -> Array:
        """Compute k(x, x) for each prepared row of `X`."""
        return self.formula.compute_diagonal(X)

    def estimate_footprint(self, X: Array) -> Array:
        """Estimate how many 8-byte numbers `prepare_samples` allocates for each row of `X`."""
        return np.full(len(X), 5.0 * self._count_row_values())
