"""A Gaussian process learns its length scale and its noise from the data.

Its prediction interval widens in the gap, and beyond the last point.
"""

import numpy as np
from matplotlib import pyplot

from mercer import GaussianProcessRegressor, plot

rng = np.random.default_rng(0)
x = np.r_[rng.uniform(0, 4, 25), rng.uniform(7, 10, 20)]
y = np.sin(1.5 * x) + 0.15 * rng.normal(size=45)
model = GaussianProcessRegressor().fit(x[:, None], y)

figure, ax = pyplot.subplots(figsize=(10, 4), layout="constrained")
x_grid = np.linspace(0, 13, 200)
plot.curve(model, x_grid, ax=ax)
ax.plot(x_grid, np.sin(1.5 * x_grid), "C3--", label="true function")
ax.plot(x, y, "o", markersize=4, label="data")
ax.set_title(f"Learned standard deviation of the noise: {model.noise_**0.5:.2f} (true: 0.15)")
figure.legend(loc="outside right upper")
ax.get_legend().remove()
figure.savefig("gaussian_process.png")
