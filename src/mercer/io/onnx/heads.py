"""An estimator's labels, scores and probabilities in a graph, from its fitted function."""

import numpy as np
from sklearn.base import (
    BaseEstimator,
    is_classifier,
    is_clusterer,
    is_outlier_detector,
    is_regressor,
)

from mercer.base.hooks import get_head
from mercer.cluster.spectral import SpectralClustering
from mercer.io.export_support import UnsupportedModelError
from mercer.io.onnx import kernels
from mercer.io.onnx.tensors import Symbolic
from mercer.linear_model.relevance import RVC
from mercer.models.heads import MIN_PAIR_PROBABILITY, Coupling, Head, NearestMean, OrderedVote, Vote
from mercer.svm.novelty import SVDD

#: The name of each graph output, and the estimator method that it equals.
METHOD_OF_OUTPUT = {
    "label": "predict",
    "prediction": "predict",
    "probabilities": "predict_proba",
    "scores": "decision_function",
    "features": "transform",
}
#: A graph's outputs, by the names in `METHOD_OF_OUTPUT`.
type GraphOutputs = dict[str, Symbolic]


def build_outputs(
    model: BaseEstimator, X: Symbolic, n_features: int, transform_only: bool = False
) -> GraphOutputs:
    """Return the outputs at `X` of an estimator that has a `model_`.

    With `transform_only`, the only output is "features".
    """
    if "model_" not in vars(model):
        raise UnsupportedModelError(f"this {type(model).__name__}, which is not a kernel expansion")
    F = kernels.evaluate_model(model.model_, X, n_features)
    features: GraphOutputs = {}
    if hasattr(model, "transform"):
        features["features"] = F[:, : len(model.get_feature_names_out())]
    if transform_only:
        return features
    if is_classifier(model):
        pairwise_scores = getattr(model, "decision_function_shape", None) == "ovo"
        outputs = build_classifier_outputs(
            model, get_head(model), F, pairwise_scores, isinstance(model, RVC)
        )
        return outputs | features
    if is_outlier_detector(model):
        if isinstance(model, SVDD):
            F = 2 * F - kernels.evaluate_model_diagonal(model.model_, X, n_features)
        margin = F[:, 0]
        return {"label": np.where(margin >= 0, 1, -1).astype(np.int64), "scores": margin}
    if isinstance(model, SpectralClustering):
        centers = model._centers  # noqa: SLF001
        unit_rows = F / np.maximum(np.sqrt((F * F).sum(1, keepdims=True)), 1e-300)
        return {"label": (unit_rows @ centers.T - (centers**2).sum(axis=1) / 2).argmax(1)}
    if is_clusterer(model):
        return {"label": F.argmax(1)} | features
    if is_regressor(model):
        has_log_link = getattr(model, "link_", None) == "log"
        return {"prediction": np.exp(F) if has_log_link else F} | features
    return features


def compute_log_sigmoid(x: Symbolic) -> Symbolic:
    """Return −log(1 + exp(−x)), without overflow."""
    return np.minimum(x, 0) - np.log1p(np.exp(-abs(x)))


def build_classifier_outputs(
    model: BaseEstimator,
    head: Head,
    F: Symbolic,
    pairwise_scores: bool = False,
    one_vs_rest: bool = False,
) -> GraphOutputs:
    """Return a classifier's "label", and its "probabilities" and "scores" if it has those methods.

    Parameters
    ----------
    model : classifier
    head : Head
        The rule that converts `F` to scores and classes.
    F : tensor of shape (n_samples, n_outputs)
        The values of the fitted function.
    pairwise_scores : bool
        Whether "scores" is `F` itself, as for ``decision_function_shape="ovo"``.
    one_vs_rest : bool
        Whether each score is the log odds of its class against the rest, not a softmax logit.
    """
    n_classes = len(model.classes_)
    score_head = head.inner if isinstance(head, Coupling) else head
    scores = _compute_scores(score_head, F, n_classes)
    class_scores: Symbolic = np.hstack([F.broadcast_row(0), scores]) if n_classes == 2 else scores
    outputs: GraphOutputs = {}
    if isinstance(head, Coupling):
        first, second = np.triu_indices(n_classes, 1)
        is_pairwise = isinstance(score_head, Vote)
        pair_values = F if is_pairwise else class_scores[:, first] - class_scores[:, second]
        outputs["probabilities"] = pair_values.map_batches(
            lambda batch: _couple_probabilities(head, batch), n_classes**2
        )
        if not head.predicts_by_score:
            class_scores = outputs["probabilities"]
    elif hasattr(model, "predict_proba"):
        needs_sigmoid = one_vs_rest and n_classes > 2
        logits = compute_log_sigmoid(class_scores) if needs_sigmoid else class_scores
        outputs["probabilities"] = logits.apply_operator("Softmax", axis=1)
    if hasattr(model, "decision_function"):
        if n_classes == 2:
            outputs["scores"] = scores[:, 0]
        else:
            outputs["scores"] = F if pairwise_scores else scores
    classes = np.array(model.classes_.tolist())
    if classes.dtype.kind not in "bif":
        classes = classes.astype(str)
    return {"label": F.graph.add_constant(classes).take(class_scores.argmax(1))} | outputs


def _build_pair_matrices(upper: Symbolic, lower: Symbolic, n_classes: int) -> Symbolic:
    """Return a tensor of shape (n_samples, n_classes, n_classes) with a zero diagonal.

    For each pair of classes i < j, `upper` has a column for entry (i, j) and `lower` for (j, i).
    """
    first, second = np.triu_indices(n_classes, 1)
    n_pairs = len(first)
    sources = np.full((n_classes, n_classes), 2 * n_pairs)
    sources[first, second] = np.arange(n_pairs)
    sources[second, first] = n_pairs + np.arange(n_pairs)
    return np.hstack([upper, lower, upper.broadcast_row(0)]).take(sources, 1)


def _compute_scores(head: Head, F: Symbolic, n_classes: int) -> Symbolic:
    """Return a matrix of class scores from `F`, the values of the fitted function.

    `head` is the rule that converts them: the identity, the nearest mean, or one-vs-one votes.
    """
    if type(head) is Head:
        return F
    if type(head) is NearestMean:  # its scores are affine in F
        origin = np.zeros((1, head.means.shape[1]))
        coef = head.means.T if n_classes > 2 else np.diff(head.means.T)
        return F @ coef + head.compute_scores(origin).ravel()
    if not isinstance(head, Vote):
        raise UnsupportedModelError(f"classes that are chosen by a {type(head).__name__}")

    def count_votes(pair_values: Symbolic) -> Symbolic:
        """Return each class's votes from the one-vs-one `pair_values`, plus a tie-breaking term."""
        margins = _build_pair_matrices(pair_values, -pair_values, n_classes)
        votes = (np.sign(margins).sum(2) + (n_classes - 1)) / 2
        if isinstance(head, OrderedVote):
            return np.rint(votes) - head.label_ranks / (3 * n_classes)
        confidence = margins.sum(2)
        return votes + confidence / (3 * (abs(confidence) + 1))

    return F.map_batches(count_votes, n_classes**2)


def _couple_probabilities(head: Coupling, pair_values: Symbolic) -> Symbolic:
    """Return class probabilities from `pair_values`, a decision value for each pair of classes.

    `head` has the Platt scaling parameters A and B. ONNX has no linear solver, so the pairwise
    coupling system Qp = 1 is solved by Gauss-Jordan elimination.
    """
    n_classes = head.n_classes
    identity = np.eye(n_classes)
    r = 1 / (1 + np.exp(head.A * pair_values + head.B))
    r = np.clip(r, MIN_PAIR_PROBABILITY, 1 - MIN_PAIR_PROBABILITY)
    R = _build_pair_matrices(r, 1 - r, n_classes)
    R_transposed = _build_pair_matrices(1 - r, r, n_classes)
    Q = 1 - R * R_transposed + (R_transposed * R_transposed).sum(2, keepdims=True) * identity
    augmented = Q.apply_operator(
        "Concat", pair_values.broadcast_row(np.ones(n_classes))[:, :, None], axis=2
    )
    for i in range(n_classes):  # each eliminated column is dropped
        pivot_column = augmented[:, :, :1]
        augmented = augmented[:, :, 1:]
        pivot_row = augmented[:, i : i + 1] / pivot_column[:, i : i + 1]
        augmented = augmented - (pivot_column - identity[:, i : i + 1]) * pivot_row
    p = np.maximum(augmented[:, :, 0], np.finfo(np.float64).tiny)
    return p / p.sum(1, keepdims=True)
