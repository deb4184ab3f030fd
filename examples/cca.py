"""Kernel CCA finds a nonlinear correlation between two views that linear CCA misses.

A latent variable, shown as color, lies on a spiral in one view and on a parabola in the other.
The functions f and g are learned on half of the pairs, and plotted on the other half.
"""

import numpy as np
from matplotlib import pyplot

from mercer import KernelCCA

rng = np.random.default_rng(0)
t = rng.uniform(-1, 1, 600)
X = np.c_[np.cos(2 * np.pi * t), np.sin(2 * np.pi * t)] * (2 + t[:, None])
Y = np.c_[t, t**2]
X = X + 0.1 * rng.normal(size=X.shape)
Y = Y + 0.04 * rng.normal(size=Y.shape)
train = slice(300)
test = slice(300, None)

figure, axes = pyplot.subplots(2, 2, figsize=(8, 7), layout="constrained")
for ax, view, name in zip(axes[0], (X, Y), "XY", strict=True):
    ax.scatter(*view[test].T, c=t[test], s=10)
    ax.set_title(f"View {name}")
for ax, kernel in zip(axes[1], ("linear", "rbf"), strict=True):
    cca = KernelCCA(kernel=kernel).fit(X[train], Y[train])
    ax.scatter(*cca.transform(X[test], Y[test]), c=t[test], s=10)
    correlation = cca.score(X[test], Y[test])
    ax.set(title=f"{kernel}: correlation {correlation:.2f}", xlabel="f(x)", ylabel="g(y)")
figure.savefig("cca.png")
