"""Seeded random tables with a known conditional mean, and simple models to compare with."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import softmax
from sklearn import dummy, ensemble, linear_model, neighbors
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import StandardScaler

N_QUERIES = 1500
#: Row counts, with both sides of each change of solver or of calibration.
SIZES = [30, 60, 120, 249, 251, 500, 501, 1000, 2000, 2490, 2510, 4990, 5100, 10_001, 30_000]
TARGETS = ["gaussian", "gaussian", "student", "poisson", "gamma", "tweedie", "binary", "classes"]


@dataclass
class Table:
    """Training rows, then `N_QUERIES` new rows, with the true mean or class probabilities."""

    description: str
    X: Any
    numeric: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    means: np.ndarray
    n_classes: int

    def split(self, n_rows=None):
        """Return the indices of the first `n_rows` training rows, and those of the queries."""
        n_train = len(self.y) - N_QUERIES
        return np.arange(n_rows or n_train), np.arange(n_train, len(self.y))

    def take(self, index):
        return self.X.iloc[index] if isinstance(self.X, pd.DataFrame) else self.X[index]


def _draw_column(rng, n, is_discrete):
    """Return a column, and a standardized version of it on which effects are defined."""
    if is_discrete:
        latent = rng.integers(0, rng.choice([2, 3, 6]), n).astype(float)
        return latent, (latent - latent.mean()) / latent.std()
    latent = rng.normal(size=n)
    transforms = [latent, np.exp(latent), latent.round(1), 1e6 + 1e4 * latent]
    return transforms[rng.integers(4)], latent


def _draw_effect(rng, latent):
    a, b = latent[:, rng.choice(latent.shape[1], 2)].T
    shape = rng.choice(["line", "line", "sine", "step", "product", "rule"])
    effects = {
        "line": a,
        "sine": 1.4 * np.sin(2 * a),
        "step": 2.0 * (a > 0.3),
        "product": np.tanh(a) * b * 1.5,
        "rule": 2.0 * ((a > 0) & (b > 0)),
    }
    return rng.choice([-1, 1]) * rng.uniform(0.4, 1) * effects[shape]


def _draw_targets(rng, family, scores, weights):
    """Return the targets, and their means or class probabilities."""
    n = len(scores)
    f = (scores - scores.mean(0)) / (scores.std(0) + 1e-9)
    if family in ("binary", "classes"):
        n_classes = 2 if family == "binary" else 3
        probabilities = softmax(
            rng.choice([0.7, 2]) * f[:, :n_classes] + rng.normal(size=n_classes), 1
        )
        return (rng.random((n, 1)) > probabilities.cumsum(1)[:, :-1]).sum(1), probabilities
    f = f[:, 0]
    if family in ("gaussian", "student"):
        noise = rng.normal(size=n) if family == "gaussian" else rng.standard_t(3, n) / 1.7
        return f + rng.choice([0.1, 0.5, 1.5]) * noise / np.sqrt(weights), f
    means = np.exp(0.6 * np.tanh(f / 2.5) * 2.5)
    if family == "gamma":
        return rng.gamma(4 * weights, means / (4 * weights)) * 100, means * 100
    counts = rng.poisson(2 * means * weights)
    if family == "poisson":
        return counts / weights, 2 * means
    return np.where(counts, rng.gamma(2 * counts + 1e-9, 50), 0) / weights, 200 * means


def generate_table(seed, n_rows=None):
    """Return a random table. Its size is drawn from `SIZES` unless `n_rows` is given."""
    rng = np.random.default_rng(seed)
    size_weights = 1 / (1 + np.array(SIZES) / 1500)
    drawn_size = rng.choice(SIZES, p=size_weights / size_weights.sum())
    n_train = n_rows or drawn_size
    n = n_train + N_QUERIES
    family = rng.choice(TARGETS)
    layout = rng.choice(["continuous", "mixed", "mixed", "discrete"])
    extra = rng.choice(["none", "none", "groups", "text", "sparse"])
    defect = rng.choice(["none", "none", "copies", "repeats", "outlier", "weights", "float32"])
    n_features = rng.choice([1, 3, 6, 12])
    discrete = {"continuous": 0, "mixed": 0.5, "discrete": 1}[layout]
    columns = [_draw_column(rng, n, rng.random() < discrete) for _ in range(n_features)]
    numeric, latent = (np.transpose(arrays) for arrays in zip(*columns, strict=True))
    scores = np.transpose([sum(_draw_effect(rng, latent) for _ in range(3)) for _ in range(3)])
    X = pd.DataFrame(numeric).add_prefix("x")
    if defect == "float32":
        X = X.astype("float32")
    if extra == "groups":
        n_groups = min(max(n_train // 12, 3), 400)
        codes = rng.integers(0, n_groups, n)
        X["group"] = pd.Categorical([f"g{code}" for code in codes])
        scores += 0.7 * rng.normal(size=(n_groups, 3))[codes]
        numeric = np.c_[numeric, np.eye(n_groups, dtype=np.float32)[codes]]
    elif extra in ("text", "sparse"):
        words = rng.zipf(1.3, (n, 8)) % 150
        scores += 0.3 * rng.normal(size=(150, 3))[words].sum(1)
        X["text"] = [" ".join(f"word{word}" for word in row) for row in words]
        counts = CountVectorizer().fit_transform(X["text"])
        numeric = np.c_[numeric, counts.toarray()]
        if extra == "sparse":
            padding = sparse.random_array((n, 4000), density=min(1.5 / n_train, 0.01), rng=rng)
            X = sparse.hstack([sparse.csr_array(numeric), padding], "csr")
    weights = rng.uniform(0.2, 2, n) if defect == "weights" else np.ones(n)
    y, means = _draw_targets(rng, family, scores, weights)
    n_classes = means.shape[1] if means.ndim == 2 else 0
    if n_classes:
        y[:n_classes] = np.arange(n_classes)
    index = np.arange(n)
    if defect == "copies":  # half of the training rows are copies of the others
        index[1:n_train:2] = index[: n_train - 1 : 2]
        index[1 : 2 * n_classes] = np.arange(1, max(2 * n_classes, 1))
    elif defect == "repeats":  # few distinct rows, with independent targets, in the queries too
        index = rng.integers(0, max(n_train // 5, 4), n)
        y, means = _draw_targets(rng, family, scores[index], weights)
        y[:n_classes] = np.arange(n_classes)
    elif defect == "outlier" and not n_classes:
        y[5] = 1000 * (abs(y).max() + 1)
    if defect != "repeats":
        y = y[index]
        means = means[index]
    X = X[index] if sparse.issparse(X) else X.iloc[index].reset_index(drop=True)
    description = f"{n_train} x {n_features} {layout} {family} {extra} {defect}"
    weights = weights if defect == "weights" else None
    return Table(description, X, numeric[index], y, weights, means, n_classes)


def predict_with_baselines(table, train, queries):
    """Return the means or probabilities of a constant, a line, neighbors and boosting."""
    X = table.numeric
    is_dense = (X[train] != 0).mean(0) > 0.3
    scaler = StandardScaler().fit(X[train])
    X = np.where(is_dense, scaler.transform(X), X).astype(np.float32)
    n_neighbors = int(np.sqrt(len(train)) / 2 + 2)
    if table.n_classes:
        models = {
            "constant": dummy.DummyClassifier(),
            "linear": linear_model.LogisticRegression(max_iter=200, tol=1e-3),
            "neighbors": neighbors.KNeighborsClassifier(n_neighbors),
            "boosting": ensemble.HistGradientBoostingClassifier(max_iter=60, random_state=0),
        }
    else:
        models = {
            "constant": dummy.DummyRegressor(),
            "linear": linear_model.RidgeCV(np.logspace(-2, 3, 11)),
            "neighbors": neighbors.KNeighborsRegressor(n_neighbors),
            "boosting": ensemble.HistGradientBoostingRegressor(max_iter=60, random_state=0),
        }
    predictions = {}
    for name, model in models.items():
        is_weighted = table.weights is not None and name != "neighbors"
        options = {"sample_weight": table.weights[train]} if is_weighted else {}
        model.fit(X[train], table.y[train], **options)
        predictions[name] = (model.predict_proba if table.n_classes else model.predict)(X[queries])
    return predictions


def compute_error(table, queries, predictions):
    """Return the root mean squared error on the queries' targets, or class indicators."""
    y = table.y[queries]
    expected = np.eye(table.n_classes)[y] if table.n_classes else y
    return float(np.sqrt(np.sum((predictions - expected) ** 2) / len(y)))
