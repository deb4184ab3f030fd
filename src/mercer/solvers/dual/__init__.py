"""The quadratic program behind every support vector machine."""

from mercer.solvers.dual.problem import DualProblem, DualSolution
from mercer.solvers.dual.relative import solve_to_relative_gap
from mercer.solvers.dual.solve import solve_dual

__all__ = ["DualProblem", "DualSolution", "solve_dual", "solve_to_relative_gap"]
