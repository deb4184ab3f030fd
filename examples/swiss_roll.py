"""Laplacian eigenmaps unroll a Swiss roll.

The neighbor graph follows the manifold, so the first component runs along it. Kernel PCA uses
Euclidean distances across the layers, and mixes them. Color is the position along the manifold.
"""

from matplotlib import pyplot
from sklearn.datasets import make_swiss_roll

from mercer import KernelPCA, LaplacianEigenmaps

X, position = make_swiss_roll(1500, random_state=0)
X[:, 1] *= 2.5  # over half as wide as it is long, so that the second component runs across

figure = pyplot.figure(figsize=(10, 3.6), layout="constrained")
roll_ax = figure.add_subplot(131, projection="3d", elev=6, azim=-85, title="The roll")
roll_ax.scatter(*X.T, c=position, s=6)
roll_ax.set(xticks=[], yticks=[], zticks=[])
roll_ax.set_box_aspect((1, 1, 1), zoom=1.2)
for subplot_index, model in ((132, KernelPCA(2)), (133, LaplacianEigenmaps(2))):
    ax = figure.add_subplot(subplot_index, title=type(model).__name__)
    ax.scatter(*model.fit_transform(X).T, c=position, s=6)
    ax.set(xlabel="component 1", ylabel="component 2")
figure.savefig("swiss_roll.png")
