"""Kernel ridge with a cubic and a Gaussian kernel, without and with a penalty.

A cubic has four coefficients, so it cannot fit the noise, and the penalty changes little. The
Gaussian kernel interpolates every point unless the penalty regularizes it.
"""

import numpy as np
from matplotlib import pyplot

from mercer import KernelRidge, plot
from mercer.kernels import RBF, Polynomial

rng = np.random.default_rng(0)
X = np.linspace(-3, 3, 19)[:, None] + rng.uniform(-0.1, 0.1, (19, 1))
y = np.sin(1.5 * X[:, 0]) + 0.3 * rng.normal(size=19)
kernels = {"cubic": Polynomial(3, gamma=1, coef0=1), "Gaussian": RBF(length_scale=0.5)}

figure, axes = pyplot.subplots(2, 2, figsize=(10, 6), sharey=True, layout="constrained")
for row, (name, kernel) in zip(axes, kernels.items(), strict=True):
    for ax, alpha in zip(row, (0, 0.5), strict=True):
        model = KernelRidge(alpha=alpha, kernel=kernel).fit(X, y)
        plot.curve(model, X, y, ax=ax).set_title(f"{name}, α = {alpha}")
figure.savefig("ridge_penalty.png")
