"""Datasets, read from a directory of .npz files that hold X and y, or generated."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.datasets import make_classification, make_friedman1
from sklearn.utils.sparsefuncs import mean_variance_axis

FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist

#: For each dataset that may be generated: n_samples, n_features, n_classes (0 if regression).
DATASET_SHAPES = {
    "spam": (4601, 57, 2),
    "letter": (20000, 16, 26),
    "magic": (19020, 10, 2),
    "pendigits": (10992, 16, 10),
    "ijcnn1": (60000, 22, 2),
    "adult": (48842, 108, 2),
    "skin": (245057, 5, 2),
    "fashion": (20000, 784, 10),
    "california": (20640, 8, 0),
    "protein": (45730, 9, 0),
    "kin40k": (40000, 8, 0),
    "flights": (327346, 8, 0),
}


@dataclass
class DataSplit:
    """Shuffled, standardized samples, split into a training set and a test set."""

    name: str
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    @property
    def gamma(self) -> float:
        """The default RBF `gamma`, which is passed to every library as a number."""
        if sparse.issparse(self.X):
            return float(1 / mean_variance_axis(self.X, 0)[1].sum())
        return float(1 / self.X.var(axis=0, dtype=np.float64).sum())

    @property
    def title(self) -> str:
        """The name and the shape."""
        return f"{self.name} {self.X.shape[0]:,} × {self.X.shape[1]:,}"


def _read_dataset(data_directory: Path | None, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Return X and y of the dataset `name`, or None if it is not on disk."""
    if name == "fashion" and data_directory and FASHION_DIRECTORY.exists():
        images, labels = (
            gzip.decompress((FASHION_DIRECTORY / f"train-{content}-ubyte.gz").read_bytes())
            for content in ("images-idx3", "labels-idx1")
        )
        X = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
        return X, np.frombuffer(labels, np.uint8, offset=8)
    if data_directory and (data_directory / f"{name}.npz").exists():
        with np.load(data_directory / f"{name}.npz") as file:
            return file["X"], file["y"]
    return None


def load_split(
    data_directory: Path | None, name: str, n_rows: int | None = None, binary: bool = False
) -> DataSplit:
    """Load the dataset `name`, or generate one of its shape if it is not in `data_directory`.

    The training set has up to `n_rows` rows, and leaves a tenth or more, up to 10,000, for testing.
    With `binary`, the classes are merged into two.
    """
    n_samples, n_features, n_classes = DATASET_SHAPES[name]
    if (arrays := _read_dataset(data_directory, name)) is None:
        name = f"generated ({name})"
        options = {"n_informative": min(n_features - 2, 12), "random_state": 0}
        arrays = (
            make_classification(n_samples, n_features, n_classes=n_classes, **options)
            if n_classes
            else make_friedman1(n_samples, n_features, noise=1, random_state=0)
        )
    order = np.random.default_rng(0).permutation(len(arrays[1]))
    n_rows = min(n_rows or len(order), len(order) - min(len(order) // 10, 10000))
    X, y = (array[order[: n_rows + 10000]].astype(np.float64) for array in arrays)
    X = (X - X[:n_rows].mean(0)) / np.where(X[:n_rows].std(0) > 0, X[:n_rows].std(0), 1)
    if not n_classes:
        y = (y - y.mean()) / y.std()
    if n_classes:
        y = (y > y.max() // 2 if binary else y).astype(int)
    return DataSplit(name, X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:])
