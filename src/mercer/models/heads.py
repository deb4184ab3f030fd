"""Output heads, which turn the outputs of a fitted function into scores, classes or probabilities.

A head is plain data, so it applies to any model with the same outputs, such as a reduced one.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit, log_softmax

from mercer.backends.arrays import Array, PreparedSamples
from mercer.backends.runtime.jit import jit
from mercer.models.expansion import Model

#: The minimum probability of either class of a pair, as in LIBSVM.
MIN_PAIR_PROBABILITY = 1e-7
_COUPLING_BATCH_ENTRIES = 2**17  # of the linear systems that are solved at once


@dataclass(frozen=True)
class Head:
    """The outputs are the scores of the classes. Of two classes, only the second has an output."""

    def compute_scores(self, outputs: Array) -> Array:
        """Return a score for each class from a model's `outputs`, or one for the second of two."""
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def predict_codes(self, model: Model, prepared: PreparedSamples, n_samples: int) -> Array:
        """Return the index of the class that `model` predicts for each sample.

        `prepared` holds `n_samples` samples, preprocessed by the model's kernel.
        """
        if type(self) is Head and len(model.intercept) == 1:  # a sign is cheaper than a value
            outputs = model.evaluate_for_decision(prepared, n_samples, _has_certain_sign)
            return np.asarray(outputs[:, 0] > 0)
        scores = self.compute_scores(model.evaluate_prepared(prepared, n_samples))
        return np.asarray(scores > 0 if scores.ndim == 1 else scores.argmax(axis=1))

    def compute_log_probabilities(self, outputs: Array) -> Array:
        """Return the log-softmax of the scores for a model's `outputs`, with a column per class."""
        scores = self.compute_scores(outputs)
        return np.asarray(log_softmax(np.c_[0 * scores, scores] if scores.ndim == 1 else scores, 1))


@dataclass(frozen=True)
class Vote(Head):
    """One-against-one voting: there is an output for each pair of classes."""

    n_classes: int

    def compute_scores(self, outputs: Array) -> Array:
        """Return each class's votes from the pairs' `outputs`, plus under 1/3 for confidence."""
        return _count_votes(np.ascontiguousarray(outputs.T), self.n_classes).T

    def predict_codes(self, model: Model, prepared: PreparedSamples, n_samples: int) -> Array:
        """Return the index of the class that wins the one-vs-one vote of `model` for each sample.

        `prepared` holds `n_samples` samples, preprocessed by the model's kernel.
        """
        outputs = model.evaluate_for_decision(prepared, n_samples, self._has_certain_winner)
        return np.asarray(self.compute_scores(outputs).argmax(axis=1))

    def _has_certain_winner(self, outputs: Array, bounds: Array) -> Array:
        """Mark the rows of `outputs` where a class wins all its pairs by more than `bounds`."""
        n_classes = self.n_classes
        start = 0
        wins = np.zeros((n_classes, len(outputs)), np.int32)
        for first in range(n_classes - 1):
            pairs = slice(start, start + n_classes - 1 - first)
            start = pairs.stop
            wins[first] += (outputs.T[pairs] > bounds[pairs, None]).sum(axis=0)
            wins[first + 1 :] += outputs.T[pairs] < -bounds[pairs, None]
        return np.asarray(wins.max(axis=0) == n_classes - 1)


@dataclass(frozen=True)
class OrderedVote(Vote):
    """LIBSVM's voting: among classes that tie, the one with the lowest label rank wins."""

    label_ranks: Array

    def compute_scores(self, outputs: Array) -> Array:
        """Return each class's votes from the pairs' `outputs`, minus under 1/3 to break ties."""
        return np.asarray(
            np.rint(super().compute_scores(outputs)) - self.label_ranks / (3 * self.n_classes)
        )


@dataclass(frozen=True)
class NearestMean(Head):
    """The outputs are coordinates, in which each class is a unit Gaussian with a prior."""

    means: Array
    priors: Array

    def compute_scores(self, outputs: Array) -> Array:
        """Return each class's unnormalized log posterior at `outputs`, or the log-odds of two."""
        scores = outputs @ self.means.T - (self.means**2).sum(axis=1) / 2 + np.log(self.priors)
        return np.asarray(scores[:, 1] - scores[:, 0] if len(self.priors) == 2 else scores)


@dataclass(frozen=True)
class Coupling(Head):
    """Probabilities by pairwise coupling of a sigmoid for each pair of classes.

    With rᵢⱼ = 1 / (1 + exp(A fᵢⱼ + B)) for i < j, p minimizes Σᵢⱼ (rⱼᵢ pᵢ − rᵢⱼ pⱼ)² under Σp = 1
    (Wu, Lin and Weng 2004). The scores are those of the `inner` head. The prediction is the most
    probable class or, with `predicts_by_score`, that of the `inner` head.
    """

    inner: Head
    n_classes: int
    A: Array
    B: Array
    predicts_by_score: bool = False

    def compute_scores(self, outputs: Array) -> Array:
        """Return the class scores for a model's `outputs`, which the sigmoids do not change."""
        return self.inner.compute_scores(outputs)

    def predict_codes(self, model: Model, prepared: PreparedSamples, n_samples: int) -> Array:
        """Return the index of the most probable class under `model`, for each sample.

        With `predicts_by_score`, it is the class with the highest score. `prepared` holds
        `n_samples` samples, preprocessed by the model's kernel.
        """
        if self.predicts_by_score:
            return self.inner.predict_codes(model, prepared, n_samples)
        return np.asarray(
            self.compute_probabilities(model.evaluate_prepared(prepared, n_samples)).argmax(axis=1)
        )

    def compute_log_probabilities(self, outputs: Array) -> Array:
        """Return the log-probabilities for a model's `outputs`, with a column per class."""
        return np.log(self.compute_probabilities(outputs))

    def compute_probabilities(self, outputs: Array) -> Array:
        """Return the probabilities for a model's `outputs`, of shape (n_samples, n_classes)."""
        k = self.n_classes
        step = 1 + _COUPLING_BATCH_ENTRIES // k**2
        if len(outputs) > step:
            batches = (outputs[i : i + step] for i in range(0, len(outputs), step))
            return np.concatenate([self.compute_probabilities(batch) for batch in batches])
        f = outputs if isinstance(self.inner, Vote) else compute_pair_differences(outputs)
        r = np.clip(expit(-(self.A * f + self.B)), MIN_PAIR_PROBABILITY, 1 - MIN_PAIR_PROBABILITY)
        if k == 2:
            return np.hstack([r, 1 - r])
        first, second = np.triu_indices(k, 1)
        R = np.zeros((len(r), k, k))
        R[:, first, second] = r
        R[:, second, first] = 1 - r
        Q = 1 - R * R.transpose(0, 2, 1)  # adding 11ᵀ moves no minimum, and makes Q definite
        Q[:, np.arange(k), np.arange(k)] += np.einsum("nji,nji->ni", R, R)
        p = np.maximum(np.linalg.solve(Q, np.ones(k)), np.finfo(np.float64).tiny)
        return np.asarray(p / p.sum(axis=1, keepdims=True))


def normalize_ovr_log_odds(log_odds: Array) -> Array:
    """Return normalized log-probabilities from the one-against-rest `log_odds` of each class.

    A single column holds the log-odds of the second of two classes.
    """
    log_odds = np.c_[-log_odds, log_odds] if log_odds.shape[1] == 1 else log_odds
    return np.asarray(log_softmax(log_expit(log_odds), axis=1))


def compute_pair_differences(scores: Array) -> Array:
    """Convert the class `scores` to one value for each pair, positive for its first class."""
    if scores.shape[1] == 1:
        return -scores
    first, second = np.triu_indices(scores.shape[1], 1)
    return np.asarray(scores[:, first] - scores[:, second])


def _has_certain_sign(outputs: Array, bounds: Array) -> Array:
    """Mark the rows of a single column of `outputs` whose sign no error up to `bounds` changes."""
    return np.asarray(np.abs(outputs[:, 0]) > bounds[0])


@jit
def _count_votes(pair_outputs: Array, n_classes: int) -> Array:
    """Return the votes of each class, plus a confidence between −1/3 and 1/3 that breaks ties.

    `pair_outputs` has the shape (n_pairs, n_samples), and is positive for the first class of a
    pair. The result has the shape (n_classes, n_samples).
    """
    n_samples = pair_outputs.shape[1]
    pair = 0
    votes = np.zeros((n_classes, n_samples))
    confidence = np.zeros((n_classes, n_samples))
    for first in range(n_classes):
        for second in range(first + 1, n_classes):
            for i in range(n_samples):
                value = pair_outputs[pair, i]
                vote = 1.0 if value > 0 else 0.0 if value < 0 else 0.5
                votes[first, i] = votes[first, i] + vote
                confidence[first, i] = confidence[first, i] + value
                votes[second, i] = votes[second, i] + 1 - vote
                confidence[second, i] = confidence[second, i] - value
            pair += 1
        for i in range(n_samples):
            votes[first, i] += confidence[first, i] / (3 * (abs(confidence[first, i]) + 1))
    return votes
