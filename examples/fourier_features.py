"""The Gaussian kernel, and its approximation by m random Fourier features.

Each thin line is one draw. The error, taken over 100 draws, falls as 1/√m: four times the features
halve it.
"""

import numpy as np
from matplotlib import pyplot

from mercer import RandomFourierFeatures
from mercer.kernels import RBF

X = np.linspace(-4, 4, 201)[:, None]
kernel = RBF(length_scale=1)
K = kernel(X)

figure, axes = pyplot.subplots(1, 3, figsize=(10, 3.6), sharey=True, layout="constrained")
for ax, m in zip(axes, (20, 100, 400), strict=True):
    squared_errors = []
    for seed in range(100):
        Z = RandomFourierFeatures(n_components=m, kernel=kernel, random_state=seed).fit_transform(X)
        squared_errors.append(np.mean((Z @ Z.T - K) ** 2))
        if seed < 5:
            ax.plot(X, Z @ Z[100], "C0", linewidth=0.8, label=None if seed else "features")
    ax.plot(X, K[100], "k", label="exact")
    ax.set(title=f"m = {m}: RMS error {np.mean(squared_errors) ** 0.5:.3f}", xlabel="x")
axes[0].set_ylabel("k(x, 0)")
axes[-1].legend()
figure.savefig("fourier_features.png")
