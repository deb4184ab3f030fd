"""Pairings Σₖ wₖ term(xₖ, yₖ), and the profile that maps a pairing to a kernel value."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Samples
from mercer.backends.codegen.formula import Operand, trace_formula
from mercer.backends.codegen.microkernels import compile_profile

#: The address of a compiled profile, and the constants to call it with.
type CompiledProfile = tuple[int, Array]

_IDENTITY = trace_formula(lambda t: t)
_BATCH_VALUES = 2**16  # values of X in a batch, so that the temporary arrays stay in the cache


@dataclass(frozen=True)
class Pairing:
    """A sum over the features of a symmetric term that is zero at (0, 0).

    Attributes
    ----------
    term : callable
        The contribution term(x, y) of one feature.
    power : int
        p if the pairing is the p-th power of a norm of x − y, and otherwise 0.
    overlap : callable, optional
        A simplified form of term(x, y) − term(x, 0) − term(0, y), which sparse samples use.
    """

    term: Callable[[Operand, Operand], Operand]
    power: int = 0
    overlap: Callable[[Operand, Operand], Operand] | None = None

    @functools.cache  # noqa: B019  The five pairings are module constants, so nothing leaks.
    def trace_term(self, weighted: bool, overlap: bool = False) -> str:
        """Return the per-feature term(x, y) as a serialized formula, `TracedFormula.text`.

        With `overlap`, the formula is term(x, y) − term(x, 0) − term(0, y). Its inputs are x, y and
        a weight, which multiplies the result if `weighted`.
        """
        term = full_term = self.term
        if overlap:
            term = self.overlap or (
                lambda x, y: full_term(x, y) - full_term(x, 0.0) - full_term(0.0, y)
            )
        formula = trace_formula(lambda x, y, w: w * term(x, y) if weighted else term(x, y), 3)
        assert formula is not None
        return formula.text

    def pair_with_scaled(self, X: Samples, weights: Array | float, factor: float) -> Array:
        """Compute Σₖ weightsₖ term(xₖ, factor · xₖ) for each row x of `X`.

        `factor` is 1 to pair a row with itself and 0 to pair it with the origin. `weights` is a
        scalar, or has one value for each feature.
        """
        feature_weights = np.broadcast_to(np.asarray(weights, np.float64), X.shape[1])
        with np.errstate(all="ignore"):
            if sparse.issparse(X):
                terms = self.term(X.data, factor * X.data)
                terms *= feature_weights[X.indices] if np.ndim(weights) else weights
                return np.asarray(sparse.csr_array((terms, X.indices, X.indptr), X.shape).sum(1))
            batch_size = 1 + _BATCH_VALUES // X.shape[1]
            feature_weights = np.ascontiguousarray(feature_weights)
            batches = (X[i : i + batch_size] for i in range(0, len(X), batch_size))
            return np.concatenate([self.term(x, factor * x) @ feature_weights for x in batches])


DOT = Pairing(operator.mul, overlap=operator.mul)
SQUARED_DISTANCE = Pairing(lambda x, y: (x - y) ** 2, power=2, overlap=lambda x, y: -2 * x * y)
L1_DISTANCE = Pairing(lambda x, y: abs(x - y), power=1)
CHI_SQUARED = Pairing(lambda x, y: (x - y) * ((x - y) / np.where(x + y > 0, x + y, 1.0)))
MINIMUM = Pairing(lambda x, y: np.minimum(x, y))


class KernelSpec:
    """The definition of a vector kernel, k(x, y) = profile(Σₖ scaleₖ term(xₖ, yₖ)).

    Parameters
    ----------
    pairing : Pairing
    scale : float or ndarray of shape (n_features,)
    profile : callable
        Maps the scaled pairing to the kernel value.
    bound : float, default=inf
        An upper bound on the magnitude of the profile and of its derivative in the scaled distance,
        from which the float32 error bound follows. Infinite if none is known.

    Attributes
    ----------
    weighted : bool
        Whether `scale` has one value for each feature. A scalar is folded into `profile` instead.
    weights : float or ndarray
        `scale` if `weighted`, and otherwise 1.
    formula : TracedFormula or None
        The traced profile, or None if only NumPy can evaluate it.
    term : str
        The `TracedFormula.text` of the pairing's term.
    """

    def __init__(
        self,
        pairing: Pairing,
        scale: Array | float,
        profile: Callable[[Operand], Operand],
        bound: float = math.inf,
    ) -> None:
        self.pairing = pairing
        self.scale = scale
        self.bound = bound if pairing.power else math.inf
        self.weighted = isinstance(scale, np.ndarray)
        self.weights = scale if self.weighted else 1.0
        self.profile = profile if self.weighted else lambda t: profile(scale * t)
        self.formula = trace_formula(self.profile)
        self.term = pairing.trace_term(self.weighted)

    def compile_profile(self, dtype: np.dtype[np.floating]) -> CompiledProfile:
        """Compile the profile, which maps a distance or dot product to a kernel value.

        Return the address of the routine for `dtype`, and its constants. If the profile could not
        be traced (`formula` is None), the routine is the identity.
        """
        formula = self.formula or _IDENTITY
        assert formula is not None
        return compile_profile(formula.steps, dtype).address, formula.constants.astype(dtype)

    def apply_untraced_profile(self, values: Array) -> None:
        """Map the distances or dot products `values` to kernel values in place, with NumPy.

        Do nothing if the profile was traced, because the compiled routine has then applied it.
        """
        if self.formula is None:
            values[...] = self.evaluate_profile(values)

    def compute_diagonal(self, X: Samples) -> Array:
        """Compute k(x, x) for each row x of `X`."""
        if self.pairing.power:
            return np.full(X.shape[0], self.evaluate_profile(np.zeros(1))[0])
        return self.evaluate_profile(self.pairing.pair_with_scaled(X, self.weights, 1.0))

    def evaluate_profile(self, pairings: Array) -> Array:
        """Return the kernel values for `pairings`, an array of distances or dot products."""
        try:
            with np.errstate(all="ignore"):
                values: Array = np.asarray(self.profile(pairings), np.float64)
                return values + np.zeros_like(pairings)  # a constant profile gives a scalar
        except (TypeError, ValueError) as error:
            raise TypeError(
                "A kernel's profile must work on a NumPy array: write np.exp for math.exp, and "
                f"np.where for `if`. This one failed with: {error}"
            ) from error


LINEAR = KernelSpec(DOT, 1.0, lambda t: t)
