import numpy as np
from sklearn.datasets import load_digits

import mercer as m
from tests.oracles import assert_close


def test_preimages_are_shift_equivariant(rng):
    X = rng.normal(size=(100, 3))
    original, shifted = (m.KernelPCA(5, fit_inverse_transform=True).fit(Z) for Z in (X, X + 50))
    assert_close(
        shifted.inverse_transform(shifted.transform(X + 50)) - 50,
        original.inverse_transform(original.transform(X)),
        1e-9,
    )


def test_preimages_denoise_digits(rng):
    X = load_digits().data / 16
    noisy = X + 0.25 * rng.normal(size=X.shape)
    pca = m.KernelPCA(20).fit(noisy[:1500])
    assert (
        np.mean((pca.inverse_transform(pca.transform(noisy[1500:])) - X[1500:]) ** 2) < 0.25**2 / 2
    )
