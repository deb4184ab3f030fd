"""The round loop of the working-set method, for large problems."""

from collections.abc import Callable

from mercer.backends.arrays import Array
from mercer.gram.base import Gram
from mercer.gram.repeated import PerClassGram
from mercer.solvers.dual.active_set import ActiveSet, ShrinkingActiveSet
from mercer.solvers.dual.device_active_set import DeviceActiveSet
from mercer.solvers.dual.multiclass import MulticlassActiveSet
from mercer.solvers.dual.problem import DualProblem, DualProgress


def optimize_working_sets(
    gram: Gram,
    problem: DualProblem,
    beta: Array,
    gradient: Array,
    tol: float,
    progress: DualProgress,
    should_continue: Callable[[int], bool],
) -> bool:
    """Optimize working sets until the active variables' largest KKT violation is below `tol`.

    Parameters
    ----------
    gram : Gram
        The matrix, usually in float32.
    problem : DualProblem
    beta, gradient : ndarray of shape (n_variables,)
        The start and its gradient, which are updated in place. The gradient of a variable that
        shrinking has dropped is stale.
    tol : float
    progress : DualProgress
        The iteration limit, and the counters that are updated.
    should_continue : callable
        Called before each round with the number of free variables. False stops the descent.

    Returns
    -------
    bool
        Whether the violation fell below `tol`, or below the accumulated float32 error, where only
        a float64 gradient allows further progress.
    """
    active_set: ActiveSet
    if isinstance(gram, PerClassGram):
        active_set = MulticlassActiveSet(gram, problem, beta, gradient, progress)
    elif device := gram.get_tensor_device():
        active_set = DeviceActiveSet(gram, problem, beta, gradient, progress, device)
    else:
        active_set = ShrinkingActiveSet(gram, problem, beta, gradient, progress)
    while True:
        gap, n_free = active_set.measure_gap()
        progress.report_gap(gap)
        is_converged = not gap >= max(tol, active_set.rounding_error)
        if is_converged or not progress.remaining_iterations or not should_continue(n_free):
            active_set.store_gradient()
            return is_converged
        active_set.run_round(gap, tol)
