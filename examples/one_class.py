"""A one-class SVM learns a boundary around unlabeled points.

At most a fraction ν of the training points lie outside it.
"""

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import make_blobs

from mercer import OneClassSVM, plot

X, _ = make_blobs(200, centers=[(-2, -1), (2, 1)], cluster_std=0.8, random_state=0)
figure, axes = pyplot.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
for ax, nu in zip(axes, (0.05, 0.3), strict=True):
    model = OneClassSVM(nu=nu, gamma=0.15).fit(X)
    is_outlier = model.predict(X) == -1
    plot.decision_boundary(model, X, np.where(is_outlier, "outlier", "typical"), ax=ax)
    ax.set_title(f"ν = {nu}: {is_outlier.mean():.1%} outside")
figure.savefig("one_class.png")
