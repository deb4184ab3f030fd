"""A classifier, a regression with error bars and an embedding, from one kernel.

The first two are on generated points, and the third on the Wine data (Forina et al.). A copy of
this figure is the README's, `docs/overview.png`.
"""

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_wine, make_moons
from sklearn.preprocessing import scale

from mercer import SVC, GaussianProcessRegressor, KernelPCA, plot
from mercer.kernels import RBF

figure, (svm_ax, gp_ax, pca_ax) = pyplot.subplots(1, 3, figsize=(9, 2.5), layout="constrained")

X, y = make_moons(120, noise=0.15, random_state=0)
plot.decision_boundary(SVC(C=30, kernel=RBF()).fit(X, y), X, y, ax=svm_ax)

rng = np.random.default_rng(0)
x = np.r_[rng.uniform(0, 4.5, 22), rng.uniform(7, 10, 14)][:, None]
y = np.sin(1.5 * x[:, 0]) + 0.15 * rng.normal(size=36)
plot.curve(GaussianProcessRegressor(RBF()).fit(x, y), x, y, ax=gp_ax)

X, y = load_wine(return_X_y=True)
plot.embedding(KernelPCA(2, kernel=RBF()).fit_transform(scale(X)), y, ax=pca_ax)

for ax, title in zip(figure.axes, ["SVC", "GaussianProcessRegressor", "KernelPCA"], strict=True):
    ax.set(title=title, xlabel="", ylabel="", xticks=[], yticks=[])
    ax.get_legend().remove()
figure.savefig("overview.png")
