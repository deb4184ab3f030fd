"""The types that a model file may name. These names are the file format.

Mercer's own classes declare theirs; see `mercer.storage`.
"""

from importlib import import_module
from typing import Any

from sklearn import model_selection, pipeline, preprocessing

import mercer
from mercer import kernels
from mercer.columns.checks import ColumnProfile
from mercer.columns.schema import Schema
from mercer.kernels.table import encoding
from mercer.kernels.table.bags import Bag
from mercer.kernels.table.formula import EncodedRows, FormulaWeights, TableFormula
from mercer.kernels.table.projections import Projection
from mercer.learned_kernel import quantiles, terms
from mercer.learned_kernel.duplicates import SiteTable
from mercer.learned_kernel.forest import Forest
from mercer.learned_kernel.likelihoods import Likelihood
from mercer.learned_kernel.linear import LinearTerm, NumberScaler
from mercer.learned_kernel.model import LearnedModel, Uncertainty
from mercer.learned_kernel.stacking import Component
from mercer.manifold.neighbors import NeighborIndex
from mercer.models.expansion import Expansion, FeatureModel, Terms
from mercer.storage import STORED_CLASSES

#: For each stored record type: its class, and the stored names of its constructor's parameters, in
#: order. They are matched by position, so renaming a field of the class does not change the format.
RECORD_TYPES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "expansion": (Expansion, ("kernel", "intercept", "centres", "terms")),
    "terms": (Terms, ("centres", "outputs", "coef")),
    "feature model": (FeatureModel, ("kernel", "intercept", "weights", "origin")),
    "neighbours": (NeighborIndex, ("samples", "count", "kernel", "gamma", "reach")),
    "learned model": (
        LearnedModel,
        (
            *("kernel", "likelihood", "components", "link", "sample"),
            *("uncertainty", "duplicates", "lower_bounds"),
        ),
    ),
    "likelihood": (Likelihood, ("name", "power", "n_classes", "mean", "scale")),
    "component": (Component, ("terms", "slope", "log_slope", "softness")),
    "global expansion": (terms.GlobalExpansion, ("formula", "centres", "coef", "intercept")),
    "local expansions": (
        terms.LocalExpansions,
        ("formula", "rows", "centres", "members", "edges", "coef", "intercepts"),
    ),
    "level effects": (terms.LevelEffects, ("places", "effects")),
    "linear term": (LinearTerm, ("scaler", "intercept", "number_coef", "vector_coef", "bag_coefs")),
    "number scaler": (NumberScaler, ("marks", "gaps", "low", "high", "tail_scales")),
    "forest": (
        Forest,
        ("marks", "levels", "n_vectors", "roots", "features", "thresholds", "children", "values"),
    ),
    "site table": (SiteTable, ("keys", "scores", "counts")),
    "uncertainty": (Uncertainty, ("new_rows", "duplicates", "extrapolation")),
    "residual model": (
        quantiles.ResidualModel,
        ("knots", "levels", "features", "coef", "min_root", "tables"),
    ),
    "residual table": (
        quantiles.ResidualTable,
        ("residuals", "probabilities", "is_symmetric", "center", "zero_fraction"),
    ),
    "extrapolation": (
        quantiles.Extrapolation,
        ("formula", "rows", "threshold", "factors", "scaler", "slope_errors"),
    ),
    "schema": (Schema, ("width", "names", "kinds", "shown", "levels", "profiles")),
    "column profile": (
        ColumnProfile,
        ("missing_fraction", "singleton_fraction", "has_numeric_dtype"),
    ),
    "encoding": (encoding.Encoding, ("numbers", "categories", "projections", "bags")),
    "number": (encoding.NumericFeature, ("column", "aspect", "knots", "fill", "scores")),
    "category": (encoding.CategoricalFeature, ("column", "levels", "place", "tolerance")),
    "projection": (Projection, ("column", "features", "mean", "axes", "limit")),
    "bag": (Bag, ("column", "kind", "terms", "weights")),
    "formula": (TableFormula, ("weights", "marks")),
    "weights": (
        FormulaWeights,
        ("heights", "mismatches", "scales", "bags", "amplitudes", "rotation"),
    ),
    "rows": (EncodedRows, ("positions", "codes", "vectors", "bags")),
    "graph": (
        kernels.Graph,
        ("sources", "targets", "labels", "edge_labels", "weights", "attributes"),
    ),
    "slice": (slice, ("start", "stop", "step")),
    "range": (range, ("start", "stop", "step")),
}
_SKLEARN_CLASSES = (
    pipeline.Pipeline,
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.RobustScaler,
    model_selection.KFold,
    model_selection.StratifiedKFold,
    model_selection.GroupKFold,
    model_selection.ShuffleSplit,
    model_selection.StratifiedShuffleSplit,
    model_selection.TimeSeriesSplit,
    model_selection.LeaveOneOut,
    model_selection.LeaveOneGroupOut,
)


def get_stored_classes() -> dict[str, Any]:
    """Return the classes that are rebuilt from their parameters, by stored name.

    skops stores scikit-learn's other classes.
    """
    for name in mercer.__all__:
        getattr(mercer, name)  # imports its module
    for module in ("mercer.kernels.zero_padded", "mercer.tables"):
        import_module(module)  # whose classes declare their names
    return {cls.__name__: cls for cls in _SKLEARN_CLASSES} | STORED_CLASSES
