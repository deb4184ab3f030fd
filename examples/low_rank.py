"""Ridge on Nyström and incomplete Cholesky factors, against the exact fit to 500 points.

Both build the curve from m of the points. For a smooth kernel, a few dozen are enough.
"""

import numpy as np
from matplotlib import pyplot

from mercer import IncompleteCholesky, KernelRidge, Nystroem

rng = np.random.default_rng(0)
X = np.sort(rng.uniform(0, 10, (500, 1)), axis=0)
y = np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=500)
ridge = KernelRidge(alpha=0.1, gamma=1, random_state=0)
y_exact = ridge.fit(X, y).predict(X)
ranks = range(4, 33, 2)

figure, (fit_ax, error_ax) = pyplot.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
fit_ax.plot(X, y, ".", color="0.8")
fit_ax.plot(X, y_exact, "k", label="exact")
for approximation in (Nystroem, IncompleteCholesky):
    predictions = {
        m: ridge.set_params(approximation=approximation(n_components=m)).fit(X, y).predict(X)
        for m in ranks
    }
    fit_ax.plot(X, predictions[10], label=approximation.__name__)
    error_ax.semilogy(ranks, [np.abs(predictions[m] - y_exact).max() for m in ranks], "o-")
fit_ax.set(title="Fits at m = 10", xlabel="x", ylabel="y")
error_ax.set(title="Largest difference from the exact fit", xlabel="m")
figure.legend(loc="outside lower center", ncols=3)
figure.savefig("low_rank.png")
