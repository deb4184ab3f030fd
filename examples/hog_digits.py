"""Histograms of oriented gradients of digits, under the χ² kernel. It needs scikit-image.

The digits are by Alpaydin and Kaynak, from the UCI repository, as shipped with scikit-learn.
"""

import numpy as np
from skimage.feature import hog
from skimage.transform import rescale
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_predict

from mercer import SVC, plot
from mercer.kernels import ChiSquared

digits = load_digits()
options = {"orientations": 9, "pixels_per_cell": (4, 4), "cells_per_block": (2, 2)}
X = np.array([hog(rescale(image, 2), **options) for image in digits.images])
y_pred = cross_val_predict(SVC(C=10, kernel=ChiSquared("scale")), X, digits.target)
ax = plot.confusion(digits.target, y_pred)
ax.set_title(f"Accuracy {np.mean(y_pred == digits.target):.1%}")
ax.figure.savefig("hog_digits.png")
