"""Three losses on a curve with outliers.

Least squares is biased toward them. The Huber and ε-insensitive losses grow only linearly, so
their fits follow the inliers.
"""

import numpy as np
from matplotlib import pyplot

from mercer import SVR, KernelHuberRegressor, KernelRidge, plot

rng = np.random.default_rng(0)
X = np.sort(rng.uniform(0, 10, (80, 1)), axis=0)
y_true = np.sin(X[:, 0])
y = y_true + 0.15 * rng.normal(size=80)
y[4::9] += rng.uniform(3, 5, 9)
models = {
    "least squares": KernelRidge(alpha=0.1, gamma=0.3),
    "Huber": KernelHuberRegressor(alpha=0.1, gamma=0.3),
    "ε-insensitive": SVR(C=5, epsilon=0.25, gamma=0.3),
}

figure, axes = pyplot.subplots(1, 3, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (name, model) in zip(axes, models.items(), strict=True):
    plot.curve(model.fit(X, y), X, y, ax=ax).set_title(name)
    ax.plot(X, y_true, "C1--", linewidth=2, zorder=4, label="true function")
    ax.legend().remove()
figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=2)
figure.savefig("robust_losses.png")
