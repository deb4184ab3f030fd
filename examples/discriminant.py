"""Fisher's discriminant on three rings, with a linear and a Gaussian kernel.

No linear projection separates the rings, but the Gaussian kernel maps each to a cluster. The points
that are plotted and scored were held out of the fit.
"""

import numpy as np
from matplotlib import pyplot

from mercer import KernelFisherDiscriminant, plot

rng = np.random.default_rng(0)
y = np.arange(600) % 3 + 1
angle = rng.uniform(0, 2 * np.pi, 600)
X = y[:, None] * np.c_[np.cos(angle), np.sin(angle)] + 0.13 * rng.normal(size=(600, 2))
train = slice(300)
test = slice(300, None)

figure, axes = pyplot.subplots(1, 3, figsize=(10, 3.5), layout="constrained")
plot.embedding(X[test], y[test], ax=axes[0]).set(title="The rings", xlabel="x₁", ylabel="x₂")
for ax, kernel in zip(axes[1:], ("linear", "rbf"), strict=True):
    fisher = KernelFisherDiscriminant(alpha=0.01, kernel=kernel).fit(X[train], y[train])
    plot.embedding(fisher.transform(X[test]), y[test], ax=ax)
    ax.set_title(f"{kernel}: accuracy {fisher.score(X[test], y[test]):.0%}")
for ax in axes[:2]:
    ax.get_legend().remove()
axes[2].legend(title="ring", loc="lower center")
figure.savefig("discriminant.png")
