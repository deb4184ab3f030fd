"""Random Fourier features: shift-invariant kernels as means of cosines (Rahimi and Recht 2007)."""

import math

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Samples
from mercer.backends.runtime.threads import run_interruptibly
from mercer.kernels.algebra import Scaled
from mercer.kernels.base import Kernel
from mercer.kernels.origin import subtract_origin
from mercer.kernels.samples import to_dense
from mercer.kernels.vector import DotProduct, ProfileValue
from mercer.linalg.cholesky import Cholesky
from mercer.linalg.products import dot

# Sparse samples stay sparse if the origin has more than this many features for each nonzero.
_MIN_FEATURES_PER_NONZERO = 20
# A Gaussian matrix with over this many rows for each column is well conditioned, so Cholesky QR,
# which is faster than Householder QR, is accurate.
_MIN_CHOLESKY_ASPECT_RATIO = 10


class FourierBasis(DotProduct, stored_as="Waves"):
    """height · cos(ω·(x − origin) + phase), for a sample x and a center (ω, phase).

    Parameters
    ----------
    origin : ndarray of shape (n_features,)
        Subtracted from the samples, so that an offset costs the phase no digits.
    height : float
        The amplitude of each cosine.
    variance : float
        k(x, x) of the kernel that the features approximate, which is reported as the diagonal.
    """

    def __init__(self, origin: Array, height: float, variance: float) -> None:
        self.origin = origin
        self.height = height
        self.variance = variance

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return a Fourier feature's value for its angle `t` = ω·(x − origin) + phase."""
        return self.height * np.cos(t)

    def prepare_samples(self, X: Samples) -> Samples:
        """Center the samples `X`, and append a column of ones to multiply the phases."""
        n_features = len(self.origin)
        if X.shape[1] > n_features:  # the centers, whose extra column is the phase
            return X
        max_nonzeros = n_features / _MIN_FEATURES_PER_NONZERO
        if sparse.issparse(X) and np.count_nonzero(self.origin) < max_nonzeros:
            X = subtract_origin(X, sparse.csr_array(self.origin[None]))
            return sparse.hstack([X, np.ones((X.shape[0], 1))], format="csr")
        return np.c_[to_dense(X) - self.origin, np.ones(X.shape[0])]

    def compute_diagonal(self, X: Samples) -> Array:
        """Return k(x, x) of the approximated kernel, a constant, for each row of `X`."""
        return np.full(X.shape[0], self.variance)


def draw_fourier_basis(
    kernel: Kernel, origin: Array, n_components: int, orthogonal: bool, rng: np.random.Generator
) -> tuple[FourierBasis, Array]:
    """Draw random Fourier features whose expected dot product is `kernel`.

    Parameters
    ----------
    kernel : Kernel
        A result of `resolve_params`, with a known spectral density.
    origin : ndarray of shape (n_features,)
        A point among the samples.
    n_components : int
        The number of features.
    orthogonal : bool
        Whether to draw the frequencies in orthogonal blocks.
    rng : numpy.random.Generator

    Returns
    -------
    basis : FourierBasis
        The features of X are its matrix between X and `centers`.
    centers : ndarray of shape (n_components, n_features + 1)
        A frequency and then a phase in each row.
    """
    n_frequencies = (n_components + 1) // 2
    shape = n_frequencies, len(origin)
    variance = 1.0
    while type(kernel) is Scaled:
        variance *= kernel.weight
        kernel = kernel.kernel
    frequencies = kernel.sample_frequencies(
        shape, rng, lambda: _draw_normal_rows(*shape, orthogonal, rng)
    )
    if frequencies is None:
        raise ValueError(
            f"{kernel!r} has no known spectral density. RandomFourierFeatures takes RBF, "
            "Laplacian, Matern, RationalQuadratic, and a kernel that defines sample_frequencies "
            "for its own profile and scale; Nystroem takes any kernel."
        )
    variance *= float(kernel.compute_diagonal(kernel.prepare_samples(origin[None]))[0])
    # Each frequency gives a cosine and a sine. The phase cancels in the sum of their products,
    # which lowers the variance.
    phases = np.repeat(rng.uniform(0, 2 * np.pi, n_frequencies), 2)
    phases += np.tile([0, np.pi / 2], n_frequencies)
    centers = np.c_[frequencies, phases[::2]].repeat(2, axis=0)
    centers[:, -1] = phases
    amplitude = math.sqrt(2 * variance / n_components)
    return FourierBasis(origin, amplitude, variance), centers[:n_components]


def _draw_normal_rows(
    n_rows: int, n_features: int, orthogonal: bool, rng: np.random.Generator
) -> Array:
    """Draw a standard normal matrix of shape (n_rows, n_features).

    If `orthogonal`, each block of `n_features` rows is mutually orthogonal (Yu et al. 2016).
    """
    if not orthogonal:
        return rng.standard_normal((n_rows, n_features))
    block_size = min(n_features, n_rows)
    G = rng.standard_normal((math.ceil(n_rows / block_size), n_features, block_size))
    if n_features > _MIN_CHOLESKY_ASPECT_RATIO * block_size:  # then there is only one block
        directions = dot(Cholesky(dot(G[0].T, G[0])).compute_inverse_factor(), G[0].T)
    else:
        Q, R = run_interruptibly(lambda: np.linalg.qr(G), G.size * block_size)
        Q *= np.sign(np.diagonal(R, axis1=1, axis2=2))[:, None]  # makes Q uniformly distributed
        directions = Q.transpose(0, 2, 1).reshape(-1, n_features)[:n_rows]
    return np.asarray(directions * np.sqrt(rng.chisquare(n_features, (n_rows, 1))))
