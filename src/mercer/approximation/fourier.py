"""Random Fourier features."""

from dataclasses import KW_ONLY

import numpy as np

from mercer.approximation.base import LowRankApproximation
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.memory import check_memory
from mercer.base.parameters import declare_parameters
from mercer.base.validation import create_generator
from mercer.kernels.fourier import draw_fourier_basis
from mercer.kernels.origin import estimate_median
from mercer.kernels.samples import to_dense
from mercer.models.expansion import FeatureMap
from mercer.solvers.limits import Limits

_N_ORIGIN_SAMPLES = 64  # rows that set the origin of the phases, so that an offset costs no digits


@declare_parameters
class RandomFourierFeatures(LowRankApproximation, stored_as="RandomFourierFeatures"):
    """k(x, y) ≈ (2/m) Σⱼ cos(ωⱼ·x + bⱼ) cos(ωⱼ·y + bⱼ), with ω drawn from the kernel's spectrum.

    Each ω is used twice, as a cosine and a sine. The error falls as 1/√m.
    The kernel is RBF, Laplacian, Matérn, rational quadratic, or one with `sample_frequencies`.

    Parameters
    ----------
    n_components : int, default=100
        m.
    orthogonal : bool, default=True
        Whether frequencies are drawn orthogonally, which lowers the error. The Laplacian
        kernel's cannot be.
    kernel : Kernel, str or callable, default="rbf"
        A kernel from `mercer.kernels`; one of scikit-learn's names; "precomputed"; or a function
        ``f(X, Y)`` that returns a matrix.
    gamma : float, array of shape (n_features,), "scale" or "auto", default="scale"
        For a kernel given by name. For "rbf", "scale" is 1 / Σⱼ var(Xⱼ); "auto" is 1 / n_features.
    degree : float, default=3
        The degree of "poly".
    coef0 : float, default=1
        The constant in "poly" and "sigmoid".
    cache_size : float or "auto", default="auto"
        Megabytes that a fit may hold in kernel values; "auto" is a quarter of the free memory.
    device : str, default="cpu"
        "cuda" or "cuda:N" runs vector kernels on a GPU, through PyTorch. Where that GPU is missing,
        a fitted model predicts on the processor.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=None
        A seed, used only where the answer is random.

    Attributes
    ----------
    frequencies_ : ndarray of shape (m, n_features)
        ω.
    kernel_ : Kernel
        The kernel, with its scale filled in.

    Examples
    --------
    >>> from mercer import RandomFourierFeatures
    >>> features = RandomFourierFeatures(10_000, gamma=0.5, random_state=0)
    >>> Z = features.fit_transform([[0.0, 0.0], [1.0, 0.0]])
    >>> (Z @ Z.T).round(1)  # exp(−0.5) is 0.61
    array([[1. , 0.6],
           [0.6, 1. ]])
    """

    _: KW_ONLY
    orthogonal: bool = True

    def _choose_features(
        self, data: Dataset, limits: Limits, centering_options: tuple[bool, ...]
    ) -> FeatureMap:
        """Draw ``frequencies_`` from the spectrum of ``kernel_``. `data` sets only the origin.

        Return the cosine features. `limits` and `centering_options` are not used.
        """
        check_memory(
            32 * self.n_components * data.n_features, "The frequencies", "Lower n_components."
        )
        X = data.take(np.arange(0, data.size, 1 + data.size // _N_ORIGIN_SAMPLES)).X
        if X.dtype == object:
            raise ValueError("RandomFourierFeatures takes vectors; Nystroem takes any kernel.")
        origin = to_dense(estimate_median(X)).ravel()
        rng = create_generator(self.random_state)
        basis, centers = draw_fourier_basis(
            self.kernel_, origin, self.n_components, self.orthogonal, rng
        )
        self.frequencies_ = centers[:, :-1]
        return FeatureMap(basis, centers, None)
