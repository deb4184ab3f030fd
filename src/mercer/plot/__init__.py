"""Plots of fitted models. Each function draws on Matplotlib axes, and returns them."""

from mercer.plot.boundaries import decision_boundary
from mercer.plot.columns import effects, importances
from mercer.plot.curves import curve
from mercer.plot.embeddings import embedding
from mercer.plot.errors import confusion, reliability, residuals
from mercer.plot.matrices import gram, spectrum
from mercer.plot.tuning import search_scores

__all__ = [
    "confusion",
    "curve",
    "decision_boundary",
    "effects",
    "embedding",
    "gram",
    "importances",
    "reliability",
    "residuals",
    "search_scores",
    "spectrum",
]
