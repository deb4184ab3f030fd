"""Multiclass schemes: one-vs-rest and one-vs-one of a binary formulation, and joint problems."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.dataset import Dataset
from mercer.backends.runtime import costs
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.threads import get_thread_count, parallel_map
from mercer.gram.base import FactoredGram, Gram
from mercer.gram.cached import CachedGram, add_row_cache
from mercer.gram.examples import Examples
from mercer.gram.pairs import PairGram
from mercer.gram.repeated import PerClassGram
from mercer.gram.wrappers import BiasedGram
from mercer.solvers.dual.solve import solve_dual
from mercer.solvers.limits import Limits
from mercer.svm.formulations import BinaryTask, Formulation, Machine, WarmStarts, get_warm_start
from mercer.svm.pairs import PairBatch, build_pair_table, generate_pair_batches
from mercer.svm.problems import build_multiclass_problem

_BATCHES_PER_THREAD = 16  # that are laid out at once, which bounds their memory
_MIN_PAIRS_PER_CLASS = 1.5  # a class's block is then used three times, and pays to be shared


class MachineSet(NamedTuple):
    """The machines of one fit.

    Attributes
    ----------
    machines : sequence of Machine
    coef : ndarray of shape (n_samples, n_machines_per_row) or None
        The coefficient of each row in each machine that it takes part in. None for a primal fit.
    outputs : ndarray of shape (n_classes, n_machines_per_row) or None
        The indices of the machines that each class takes part in. None if it takes part in all.
    """

    machines: Sequence[Machine]
    coef: Array | None
    outputs: Index | None = None


def _binarize_labels(positive: int, negative: int | None, data: Dataset) -> tuple[Array, Array]:
    """Return targets ±1 and weights for class `positive` of `data` against class `negative`.

    Other classes get the weight zero. If `negative` is None, they are all negative instead.
    """
    is_positive = data.y == positive
    w = data.w if negative is None else data.w * (is_positive | (data.y == negative))
    return np.where(is_positive, 1.0, -1.0), w


def solve_one_vs_rest(
    formulation: Formulation,
    examples: Examples,
    n_classes: int,
    limits: Limits,
    warm_starts: WarmStarts,
) -> MachineSet:
    """Fit a binary SVM for each class against the rest; of two classes, only for the second.

    `formulation` is the binary problem, and `examples` holds the Gram matrix, class codes below
    `n_classes`, and weights. `limits` holds the solver's tolerance and resource limits, and
    `warm_starts` any previous solution of each SVM.
    """
    classes = range(n_classes == 2, n_classes)
    scheduler = _MachineScheduler(limits, len(classes))
    gram_float32 = None
    if n_classes > 2 and formulation.is_dual:
        gram_float32 = add_row_cache(examples.gram.to_float32(), limits.memory)

    def solve_class(index: int) -> Machine:
        """Fit the binary SVM of ``classes[index]`` against the rest."""
        binary = examples.map(functools.partial(_binarize_labels, classes[index], None))
        return scheduler.solve_machine(formulation, index, binary, warm_starts, gram_float32)

    # A cache serves one solver at a time, whose tiles then use the cores.
    is_serial = isinstance(gram_float32, CachedGram) or not examples.data.in_memory
    machines = list((map if is_serial else parallel_map)(solve_class, range(len(classes))))
    coef = np.column_stack([machine.coef for machine in machines]) if formulation.is_dual else None
    return MachineSet(machines, coef)


def solve_one_vs_one(
    formulation: Formulation,
    examples: Examples,
    n_classes: int,
    limits: Limits,
    warm_starts: WarmStarts,
    use_batches: bool,
) -> MachineSet:
    """Solve `formulation` for each pair of classes. Each SVM is positive for the lower code.

    Parameters
    ----------
    formulation : Formulation
        The binary problem.
    examples : Examples
        The Gram matrix, the class codes and the weights of the rows.
    n_classes : int
        At least 3.
    limits : Limits
        The solver's tolerance and resource limits.
    warm_starts : sequence of DualSolution or None
        A previous solution for each pair, in the order of ``itertools.combinations``.
    use_batches : bool
        Whether pairs of small classes are solved many at once. Those retain no solutions.
    """
    data = examples.data
    pairs = list(itertools.combinations(range(n_classes), 2))
    pair_table = build_pair_table(n_classes)
    class_rows = [np.flatnonzero(data.y == c) for c in range(n_classes)] if data.in_memory else []
    coef = np.zeros((data.size if formulation.is_dual else 0, n_classes - 1))
    scheduler = _MachineScheduler(limits, len(pairs))
    machines = dict[int, Machine]()

    def solve_batch(batch: PairBatch) -> None:
        """Solve the pairs of classes in `batch`; store their coefficients, and converged SVMs."""
        rows = batch.rows[batch.row_indices]
        solutions = formulation.solve_pairs(examples.gram, batch, data.w[rows], limits)
        if solutions is None:
            return
        is_lower_class = batch.opposing_classes > data.y[rows]
        sizes = np.diff(batch.pair_offsets)
        signs = np.where(is_lower_class[batch.pair_offsets[:-1]], 1.0, -1.0)
        coef[rows, batch.opposing_classes - is_lower_class] = solutions.coef * signs.repeat(sizes)
        columns = batch.pair_indices, solutions.intercepts * signs, solutions.gaps, solutions.n_iter
        for index, intercept, gap, n_iter in zip(*(c.tolist() for c in columns), strict=True):
            if gap < limits.tol:
                machines[index] = Machine(None, intercept, gap, n_iter)
                scheduler.report_progress(index, 1.0)

    def solve_pair(index: int) -> None:
        """Fit the binary SVM of the classes ``pairs[index]``; store it and its coefficients."""
        a, b = pairs[index]
        subset = data
        if class_rows:  # finding the two classes' rows needs no pass over all the others
            first, second = (a, b) if class_rows[a][0] < class_rows[b][0] else (b, a)
            rows = np.concatenate([class_rows[first], class_rows[second]])
            rows = rows if blocks else np.sort(rows)
            subset = data.take(rows)
            if blocks:
                subset = subset.replace(X=PairGram(subset.X, (blocks[first], blocks[second])))
        binary = Examples(subset.map(functools.partial(_binarize_labels, a, b)))
        machine = scheduler.solve_machine(formulation, index, binary, warm_starts)
        if formulation.is_dual:
            coef[rows, np.where(subset.y == a, b - 1, a)] = machine.coef
        # The vectors of thousands of pairs would otherwise be held at once.
        solution = None if warm_starts is None else machine.solution
        machines[index] = machine._replace(coef=None, solution=solution)

    if use_batches and not examples.streamed:
        batches = generate_pair_batches(class_rows, pair_table, examples.gram, scheduler.memory)
        while chunk := list(itertools.islice(batches, _BATCHES_PER_THREAD * get_thread_count())):
            parallel_map(solve_batch, chunk)
    remaining = [index for index in range(len(pairs)) if index not in machines]
    log_route("%d pairs of classes in batches, and %d alone", len(machines), len(remaining))
    remaining_pairs = [pairs[index] for index in remaining]
    blocks = _compute_class_blocks(examples.gram, class_rows, remaining_pairs, limits.memory // 2)
    scheduler.memory -= sum(K.nbytes for K in blocks.values()) // get_thread_count()
    list((parallel_map if data.in_memory else map)(solve_pair, remaining))
    outputs = pair_table[~np.eye(n_classes, dtype=bool)].reshape(n_classes, n_classes - 1)
    return MachineSet(
        [machines[i] for i in range(len(pairs))], coef if len(coef) else None, outputs
    )


def _compute_class_blocks(
    gram: Gram, class_rows: list[Index], pairs: list[tuple[int, int]], memory: int
) -> dict[int, Array]:
    """Return the diagonal block of `gram` for each class in `pairs`, by class code.

    `class_rows` holds the rows of each class. The result is empty if sharing the blocks saves no
    time, or if they take more than `memory` bytes.
    """
    n = gram.size
    classes = sorted({code for pair in pairs for code in pair})
    if not class_rows or len(pairs) < _MIN_PAIRS_PER_CLASS * len(classes) or gram.is_on_device():
        return {}
    if isinstance(gram, FactoredGram) or gram.get_sparse_features():
        return {}
    if gram.estimate_product_cost(n, n) < costs.CLASS_BLOCKS_MIN_COST * n * n:
        return {}
    if sum(8 * len(class_rows[code]) ** 2 for code in classes) > memory:
        return {}
    log_route("the pairs share the blocks of %d classes", len(classes))
    return {code: gram.compute_block(class_rows[code], class_rows[code]) for code in classes}


def solve_joint(
    C: float,
    is_weston_watkins: bool,
    examples: Examples,
    n_classes: int,
    limits: Limits,
    warm_starts: WarmStarts,
) -> MachineSet:
    """Solve one multiclass SVM problem, with the penalty `C`, for all `n_classes` classes.

    It is that of Weston and Watkins, which has intercepts, if `is_weston_watkins`, or else that of
    Crammer and Singer. `examples` holds the Gram matrix, the class codes and the weights; `limits`,
    the solver's tolerance and resource limits; and `warm_starts`, any previous solution.
    """
    data = examples.data
    problem = build_multiclass_problem(data.y, n_classes, C * data.w, not is_weston_watkins)
    gram = PerClassGram(
        BiasedGram(examples.gram) if is_weston_watkins else examples.gram, n_classes
    )
    solution = solve_dual(gram, problem.apply_warm_start(get_warm_start(warm_starts)), limits)
    coef = solution.beta.reshape(-1, n_classes)
    coef = coef if n_classes > 2 else coef[:, 1:] - coef[:, :1]
    machines = [
        Machine(column, is_weston_watkins * column.sum(), solution.gap, solution.n_iter, solution)
        for column in coef.T
    ]
    return MachineSet(machines, coef)


class _MachineScheduler:
    """Divides the memory and the progress bar of `limits` among machines that run in parallel."""

    def __init__(self, limits: Limits, n_machines: int) -> None:
        """Divide the memory in the solver's `limits` among `n_machines` concurrent binary SVMs."""
        self._limits = limits
        self._progress = [0.0] * n_machines
        self._total_progress = 0.0
        self.memory = limits.memory // (
            min(n_machines, get_thread_count()) if n_machines > 1 else 1
        )

    def report_progress(self, index: int, fraction: float) -> None:
        """Record that the SVM `index` has done `fraction` of its work; update the progress bar."""
        self._total_progress += (fraction - self._progress[index]) / len(self._progress)
        self._progress[index] = fraction
        self._limits.report(self._total_progress)

    def solve_machine(
        self,
        formulation: Formulation,
        index: int,
        examples: Examples,
        warm_starts: WarmStarts,
        gram_float32: Gram | None = None,
    ) -> Machine:
        """Solve the binary problem `formulation` on `examples`, whose targets are ±1.

        `index` selects this SVM's share of the progress bar, and its previous solution in
        `warm_starts`. `gram_float32` is a cached float32 Gram matrix that the SVMs share.
        """
        report = functools.partial(self.report_progress, index)
        limits = dataclasses.replace(self._limits, memory=self.memory, report=report)
        task = BinaryTask(examples, limits, get_warm_start(warm_starts, index), gram_float32)
        machine = formulation.solve_task(task)
        report(1.0)
        return machine
