"""Kernel PCA of the 50 US states, by their arrest rates in 1973 and their urban population.

The data are R's `USArrests` (McNeil 1977, from the World Almanac 1975), which Mercer does not ship.
In R, `write.csv(USArrests, "usarrests.csv")` writes the file. Put it in the working directory, or
in the one that `MERCER_DATA` names.
"""

import os
from pathlib import Path

import pandas as pd
from matplotlib import pyplot
from sklearn.preprocessing import scale

from mercer import KernelPCA, plot
from mercer.kernels import RBF

states = pd.read_csv(Path(os.environ.get("MERCER_DATA", "."), "usarrests.csv"), index_col=0)
Z = KernelPCA(2, kernel=RBF(length_scale=3)).fit_transform(scale(states))
figure, ax = pyplot.subplots(figsize=(10, 7), layout="constrained")
plot.embedding(Z, states["Assault"], names=states.index, ax=ax).margins(x=0.12)
for label in ax.texts:  # these labels would overlap a neighbor on their right
    if label.get_text() in ("Vermont", "Utah", "Hawaii", "New Hampshire", "New Mexico", "Illinois"):
        label.set(horizontalalignment="right", position=(-3, 2))
    if label.get_text() in ("New York", "Alaska"):
        label.set_y(-7)
figure.axes[-1].set_ylabel("arrests for assault per 100,000 residents")
figure.savefig("us_arrests.png")
