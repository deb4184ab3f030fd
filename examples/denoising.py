"""Noisy digits, and their pre-images from kernel PCA.

The digits are by Alpaydin and Kaynak, from the UCI repository, as shipped with scikit-learn.
"""

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_digits

from mercer import KernelPCA

clean = load_digits().data / 16
noisy = clean + 0.25 * np.random.default_rng(0).normal(size=clean.shape)
pca = KernelPCA(20).fit(noisy[10:])
images_by_title = {
    "clean": clean,
    "noisy": noisy,
    "pre-image": pca.inverse_transform(pca.transform(noisy)),
}
figure, axes = pyplot.subplots(3, figsize=(10, 3.6), layout="constrained")
for ax, (title, images) in zip(axes, images_by_title.items(), strict=True):
    ax.imshow(np.hstack(images[:10].reshape(10, 8, 8)), cmap="gray_r", vmin=0, vmax=1)
    ax.set(ylabel=title, xticks=[], yticks=[])
figure.savefig("denoising.png")
