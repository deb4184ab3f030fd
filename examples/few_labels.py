"""Two labels, propagated over a graph of labeled and unlabeled points.

The stars are the labeled points, and color is the predicted class.
"""

import numpy as np
from sklearn.datasets import make_moons

from mercer import SVC, neighbor_graph, plot, regularized_laplacian_kernel

X, y = make_moons(300, noise=0.08, random_state=0)
labeled = [y.argmin(), y.argmax()]
K = regularized_laplacian_kernel(neighbor_graph(X))
K /= np.sqrt(np.outer(K.diagonal(), K.diagonal()))
svm = SVC(kernel="precomputed").fit(K[np.ix_(labeled, labeled)], y[labeled])
y_pred = svm.predict(K[:, labeled])
ax = plot.embedding(X, y_pred)
ax.plot(*X[labeled].T, "k*", markersize=15)
ax.set(title=f"Two labels: accuracy {np.mean(y_pred == y):.0%}", xlabel="x₁", ylabel="x₂")
ax.figure.savefig("few_labels.png")
