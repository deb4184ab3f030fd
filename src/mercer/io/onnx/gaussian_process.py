"""`GaussianProcessClassifier` in a graph. Its probabilities also need the latent variances."""

import numpy as np
from scipy import stats

from mercer.gaussian_process.classifier import GaussianProcessClassifier
from mercer.gaussian_process.posterior import Posterior
from mercer.io.export_support import UnsupportedModelError
from mercer.io.onnx import kernels
from mercer.io.onnx.heads import GraphOutputs, build_classifier_outputs, compute_log_sigmoid
from mercer.io.onnx.normal import compute_log_tail
from mercer.io.onnx.tensors import Symbolic
from mercer.models.heads import Head, Vote

_MIN_RELATIVE_VARIANCE = 1e-15  # of the prior variance, against cancellation


def build_outputs(model: GaussianProcessClassifier, X: Symbolic, n_features: int) -> GraphOutputs:
    """Return the label, the scores and any probabilities of `model`, as graph tensors.

    `X` is the symbolic input, with `n_features` columns.
    """
    posteriors = [p for p in model._posteriors if isinstance(p, Posterior)]  # noqa: SLF001
    noise_variances = [state["noise"] for state in model._training]  # noqa: SLF001
    if not posteriors:
        raise UnsupportedModelError(
            f"this {type(model).__name__}, which predicts from nearest neighbors"
        )
    means = [kernels.evaluate_model(posterior.model, X, n_features) for posterior in posteriors]
    variances = [_compute_variance(posterior, X, n_features) for posterior in posteriors]
    latent_variance = np.hstack(variances) * model.amplitude_ + noise_variances
    log_odds = _compute_log_odds(np.hstack(means), latent_variance)
    if not hasattr(model, "predict_proba"):  # one-vs-one
        pair_values = 0.5 - np.exp(compute_log_sigmoid(log_odds))
        return build_classifier_outputs(model, Vote(model.n_classes_), pair_values)
    return build_classifier_outputs(model, Head(), log_odds, one_vs_rest=True)


def _compute_variance(posterior: Posterior, X: Symbolic, n_features: int) -> Symbolic:
    """Return the variance of `posterior` at `X`, as a column."""
    explained = posterior.explained
    if explained is None:
        prior_variance = X.broadcast_row(0)
    else:
        prior_variance = kernels.evaluate_model_diagonal(explained, X, n_features)
    variance = prior_variance
    for sign, factor in ((-1, explained), (1, posterior.added)):
        if factor is not None:
            values = kernels.evaluate_model(factor, X, n_features)
            variance = variance + sign * np.square(values).sum(1, keepdims=True)
    return np.maximum(variance, _MIN_RELATIVE_VARIANCE * prior_variance)


def _compute_log_odds(mean: Symbolic, variance: Symbolic) -> Symbolic:
    """Return the log odds of E[sigmoid(f)], for a normal f with this `mean` and `variance`.

    As in the classifier, the sigmoid is approximated by a mixture of normal CDFs.
    """
    scales = np.exp(np.linspace(-1.3, 1.6, 20))
    weights = stats.kstwobign.pdf(scales) * scales
    z = abs(mean)[:, :, None] / np.sqrt(variance[:, :, None] + 4 * scales**2)
    log_tails = compute_log_tail(z)
    max_log_tail = log_tails[:, :, -1:]
    mixture = (np.exp(log_tails - max_log_tail) * (weights / weights.sum())).sum(2)
    log_minority = max_log_tail[:, :, 0] + np.log(mixture)  # of the less probable class
    return np.sign(mean) * (np.log1p(-np.exp(log_minority)) - log_minority)
