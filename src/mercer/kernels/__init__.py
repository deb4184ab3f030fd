"""Kernels. ``k(X, Y=None)`` is the Gram matrix, and ``k.diag(X)`` its diagonal."""

from mercer.kernels.algebra import (
    Constant,
    Named,
    Normalized,
    OnColumns,
    Power,
    Product,
    Scaled,
    Sum,
)
from mercer.kernels.anova import ANOVA
from mercer.kernels.base import Kernel
from mercer.kernels.dot import ExponentialDot, Linear, Polynomial, Sigmoid
from mercer.kernels.fingerprints import MinMax, Tanimoto
from mercer.kernels.graphs import Graph, Propagation, RandomWalk, ShortestPath, WeisfeilerLehman
from mercer.kernels.histogram import AdditiveChiSquared, ChiSquared, Intersection
from mercer.kernels.objects import Counting, Pairwise
from mercer.kernels.radial import RBF, Laplacian, Matern, Periodic, RationalQuadratic
from mercer.kernels.series import GlobalAlignment
from mercer.kernels.strings import (
    BagOfWords,
    GappedKmer,
    Mismatch,
    Spectrum,
    Subsequence,
    WeightedDegree,
)
from mercer.kernels.user_defined import Function
from mercer.kernels.vector import DotProduct, Manhattan, Radial

__all__ = [
    "ANOVA",
    "RBF",
    "AdditiveChiSquared",
    "BagOfWords",
    "ChiSquared",
    "Constant",
    "Counting",
    "DotProduct",
    "ExponentialDot",
    "Function",
    "GappedKmer",
    "GlobalAlignment",
    "Graph",
    "Intersection",
    "Kernel",
    "Laplacian",
    "Linear",
    "Manhattan",
    "Matern",
    "MinMax",
    "Mismatch",
    "Named",
    "Normalized",
    "OnColumns",
    "Pairwise",
    "Periodic",
    "Polynomial",
    "Power",
    "Product",
    "Propagation",
    "Radial",
    "RandomWalk",
    "RationalQuadratic",
    "Scaled",
    "ShortestPath",
    "Sigmoid",
    "Spectrum",
    "Subsequence",
    "Sum",
    "Tanimoto",
    "WeightedDegree",
    "WeisfeilerLehman",
]
