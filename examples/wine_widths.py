"""Kernel PCA of 178 wines, colored by cultivar, at three bandwidths of the Gaussian kernel.

A narrow kernel is local, and its spectrum decays slowly. A wide one tends to linear PCA.
The data are by Forina et al., from the UCI repository, as shipped with scikit-learn.
"""

from matplotlib import pyplot
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale

from mercer import KernelPCA, plot
from mercer.kernels import RBF

X, y = load_wine(return_X_y=True)
figure, axes = pyplot.subplots(2, 3, figsize=(10, 5.5), height_ratios=(2, 1), layout="constrained")
for (embedding_ax, spectrum_ax), length_scale in zip(axes.T, (1, 3, 10), strict=True):
    pca = KernelPCA(10, kernel=RBF(length_scale=length_scale))
    plot.embedding(pca.fit_transform(scale(X)), y + 1, ax=embedding_ax).set_title(
        f"σ = {length_scale}"
    )
    plot.spectrum(pca, ax=spectrum_ax).set_ylim(0, 1.1 * pca.eigenvalues_[0])
figure.savefig("wine_widths.png")
