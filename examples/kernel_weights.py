"""Multiple kernel learning selects the relevant columns.

There is one kernel for each of eight columns, and the class depends on columns 1 and 4. The 1-norm
gives the other kernels little or no weight. The 2-norm gives every kernel some weight.
"""

import numpy as np
from matplotlib import pyplot

from mercer import MKLClassifier
from mercer.kernels import RBF

X = np.random.default_rng(0).uniform(-2, 2, (600, 8))
y = np.sin(2 * X[:, 1]) + X[:, 4] ** 2 / 2 > 0.7
kernels = [RBF().on([column]) for column in range(8)]

figure, axes = pyplot.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
for ax, norm in zip(axes, (1, 2), strict=True):
    model = MKLClassifier(kernels, norm=norm).fit(X[:300], y[:300])
    ax.bar_label(ax.bar(range(8), model.weights_), fmt="%.2f")
    ax.set(title=f"norm={norm}: accuracy {model.score(X[300:], y[300:]):.0%}", xlabel="column")
axes[0].set(ylabel="weight of its kernel", ylim=(0, 1))
figure.savefig("kernel_weights.png")
