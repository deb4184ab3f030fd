"""Smoothing splines at three penalties, and at the one that generalized cross-validation chooses.

A larger λ leaves fewer degrees of freedom. The band is a confidence interval of the curve, not a
prediction interval.
"""

import numpy as np
from matplotlib import pyplot

from mercer import SmoothingSpline, plot

rng = np.random.default_rng(0)
x = rng.uniform(0, 30, 100)
y = np.sin(x / 2) * np.exp(-x / 25) + 0.2 * rng.normal(size=100)

figure, axes = pyplot.subplots(2, 2, figsize=(10, 6), sharey=True, layout="constrained")
for ax, lam in zip(axes.flat, (1, 30, 80, None), strict=True):
    spline = SmoothingSpline(lam=lam).fit(x[:, None], y)
    title = f"λ = {spline.lam_:.3g}{'' if lam else ' by GCV'}: {spline.df_:.1f} degrees of freedom"
    plot.curve(spline, x, y, ax=ax).set_title(title)
figure.savefig("splines.png")
