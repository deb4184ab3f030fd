"""The names from lower layers that `mercer.base` exports, as it can name only its own modules."""

from mercer.backends.dataset import Dataset
from mercer.base.parameters import declare_parameters
from mercer.gram.examples import Examples
from mercer.scikit_learn import Interval
from mercer.solvers.ridge import solve_ridge

__all__ = ["Dataset", "Examples", "Interval", "declare_parameters", "solve_ridge"]
