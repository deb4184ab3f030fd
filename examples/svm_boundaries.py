"""A linear and a quadratic support vector machine, on classes that a parabola separates.

The solid line is the boundary and the dashed lines are the margins. The kernel that suits the data
needs far fewer support vectors.
"""

import numpy as np
from matplotlib import pyplot

from mercer import SVC, plot
from mercer.kernels import Linear, Polynomial

rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, (120, 2))
y = np.where(X[:, 1] + 0.2 * rng.normal(size=120) > X[:, 0] ** 2 - 1.2, "above", "below")
kernels = {"linear": Linear(), "quadratic": Polynomial(2, gamma=1, coef0=1)}

figure, axes = pyplot.subplots(1, 2, figsize=(10, 4.8), layout="constrained")
for ax, (name, kernel) in zip(axes, kernels.items(), strict=True):
    svm = SVC(C=1, kernel=kernel).fit(X, y)
    plot.decision_boundary(svm, X, y, ax=ax)
    ax.set_title(f"{name}: {len(svm.support_)} support vectors")
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=3, frameon=False)
figure.savefig("svm_boundaries.png")
