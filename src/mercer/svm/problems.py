"""The dual problem of each support vector machine.

Variables are signed: β = yα for classification. In regression, the n variables of the tube's upper
boundary come first and the n of its lower boundary follow; a sample's coefficient is their sum.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.solvers.dual import DualProblem


def build_one_sided_problem(
    target: Array, signs: Array, penalty: Array, squared: bool, splits: Iterable[int] = ()
) -> DualProblem:
    """Build a dual in which each variable has a fixed sign.

    Parameters
    ----------
    target : ndarray of shape (n_variables,)
        The linear term of the objective.
    signs : ndarray of shape (n_variables,)
        ±1.
    penalty : ndarray of shape (n_variables,)
        C times the sample weight. Under a linear loss it bounds the variable.
    squared : bool
        Whether the loss is squared, which replaces the bound with a ridge term.
    splits : iterable of int
        The indices at which a new group of variables, with its own sum constraint, starts.
    """
    bound = signs * (np.inf if squared else penalty)
    ridge = 0.5 / penalty if squared else 0.0
    return DualProblem.from_vectors(
        target, np.minimum(bound, 0), np.maximum(bound, 0), 0.0, ridge, splits
    )


def build_nearest_hulls_problem(signs: Array, bounds: Array, class_sums: Array) -> DualProblem:
    """Build the dual for the nearest points of two classes' reduced convex hulls.

    With the bounds w and the class sum νΣw/2 it is ν-SVC (Schölkopf, Smola, Williamson and Bartlett
    2000). With infinite bounds it is the hard margin. The offsets are b − ρ and b + ρ, for a margin
    ρ. Several problems may be concatenated.

    Parameters
    ----------
    signs : ndarray of shape (n_variables,)
        ±1. In each problem, the positive rows come first.
    bounds : ndarray of shape (n_variables,)
        The upper bound on each |β|.
    class_sums : ndarray of shape (n_problems,)
        Σ |β| over either class of each problem.
    """
    splits = 1 + np.flatnonzero(np.diff(signs))
    problem = build_one_sided_problem(0 * signs, signs, bounds, False, splits)
    sums = np.outer(class_sums, [1, -1]).ravel()
    if len(class_sums) == 1:
        return problem.project_start(problem.start, sums)
    # Start with the first variables of each group at their bounds, until they reach its sum.
    preceding = np.cumsum(bounds) - bounds
    remaining = (
        problem.broadcast_groups(np.abs(sums) + preceding[problem.group_indptr[:-1]]) - preceding
    )
    start = signs * np.where(remaining > 1e-9 * bounds, np.fmin(remaining, bounds), 0)
    return replace(problem, start=start)


def build_tube_problem(
    y: Array, penalty: Array, epsilon: float, squared: bool = False
) -> DualProblem:
    """Build the dual of ε-SVR (Vapnik 1995).

    The primal is min ½‖f‖² + Σᵢ penaltyᵢ ξᵢ, or ξᵢ² if `squared`, with |yᵢ − f(xᵢ) − b| ≤ ε + ξᵢ.
    """
    signs = np.repeat([1.0, -1.0], len(y))
    target = np.tile(y, 2) - epsilon * signs
    return build_one_sided_problem(target, signs, np.tile(penalty, 2), squared)


def build_nu_tube_problem(y: Array, penalty: Array, nu: float) -> DualProblem:
    """Build the dual of ν-SVR for the targets `y`: ε-SVR with ε a variable of cost ε ν Σ penalty.

    `penalty` is C times the sample weights. The solution's two offsets are b + ε and b − ε.
    """
    tube = build_tube_problem(y, penalty, 0.0)
    upper = DualProblem.from_vectors(y, 0.0, penalty)
    start = upper.project_start(upper.start, np.array([nu * penalty.sum() / 2])).start
    # The two halves of this start cancel, so its gradient needs no kernel values.
    return DualProblem.from_vectors(
        tube.target, tube.low, tube.high, np.r_[start, -start], group_splits=[len(y)]
    )


def build_one_class_problem(w: Array, nu: float, diagonal: Array | float = 0.0) -> DualProblem:
    """Build the dual min ½βᵀKβ − (s/2) diagonalᵀβ, with 0 ≤ β ≤ w and Σβ = s = νΣw.

    With no `diagonal` it is the one-class SVM (Schölkopf et al. 2001). With that of K it is the
    smallest enclosing ball (Tax and Duin 2004), whose center is Σβᵢφ(xᵢ) / s.
    """
    beta_sum = nu * w.sum()
    problem = DualProblem.from_vectors(beta_sum / 2 * diagonal + 0 * w, 0.0, w)
    return problem.project_start(problem.start, np.array([beta_sum]))


def build_multiclass_problem(
    codes: Index, n_classes: int, penalty: Array, max_violation_only: bool
) -> DualProblem:
    """Build the dual of min ½ Σₖ‖fₖ‖² + Σᵢ penaltyᵢ lossᵢ, for the class `codes` y.

    The violations are ξᵢₖ = max(0, 1 + fₖ(xᵢ) − f_yᵢ(xᵢ)). The loss is the largest of them if
    `max_violation_only` (Crammer and Singer 2001), and otherwise their sum (Weston and Watkins
    1999). Each sample has a variable for each class, and those sum to zero.
    """
    is_true_class = codes[:, None] == np.arange(n_classes)
    penalty = penalty[:, None]
    if max_violation_only:
        lower = np.full(is_true_class.shape, -np.inf)
        upper = is_true_class * penalty
    else:
        lower = np.where(is_true_class, -np.inf, -penalty)
        upper = np.where(is_true_class, np.inf, 0.0)
    splits = range(n_classes, is_true_class.size, n_classes)
    return DualProblem.from_vectors(
        is_true_class.ravel(), lower.ravel(), upper.ravel(), group_splits=splits
    )
