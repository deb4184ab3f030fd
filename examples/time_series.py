"""The global alignment kernel compares series of any lengths, wherever their events occur.

Each generated series has a plateau, a rise or a fall, of random duration and at a random time. An
RBF kernel needs them resampled to one length, and then compares them point by point.
"""

import numpy as np
from matplotlib import pyplot
from sklearn.model_selection import cross_val_score

from mercer import SVC
from mercer.kernels import GlobalAlignment

rng = np.random.default_rng(0)
shapes = {"plateau": (4, 4), "rise": (0, 4), "fall": (4, 0)}


def generate_series(shape):
    """Generate 60 to 80 points of noise, with one event of the named `shape`."""
    series = rng.normal(0, 0.5, rng.integers(60, 80))
    duration = rng.integers(12, 25)
    start = rng.integers(3, len(series) - duration - 3)
    series[start : start + duration] += np.linspace(*shapes[shape], duration)
    return series


y = list(shapes) * 20
X = [generate_series(shape) for shape in y]
resampled = [np.interp(np.linspace(0, len(x) - 1, 70), range(len(x)), x) for x in X]
scores = {
    "RBF": cross_val_score(SVC(C=10), resampled, y).mean(),
    "Alignment": cross_val_score(SVC(C=10, kernel=GlobalAlignment()), X, y).mean(),
}

figure, axes = pyplot.subplots(1, 4, figsize=(10, 3.2), layout="constrained")
for index, shape in enumerate(shapes):
    for series in X[index:9:3]:
        axes[index].plot(series, linewidth=1)
    axes[index].set_title(shape)
axes[3].bar_label(axes[3].bar(list(scores), scores.values()), fmt="{:.0%}")
axes[3].set(title="Held-out accuracy", ylim=(0, 1.1))
figure.savefig("time_series.png")
