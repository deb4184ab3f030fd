"""An active set whose gradient stays on the device.

A round uploads the working set's changes, and downloads its gradient and its matrix. Nothing of
length n_variables is transferred. There is no shrinking: a GPU updates all variables in about the
time of a kernel launch.
"""

import itertools

import numpy as np

from mercer.backends.arrays import Array, Index, Indexer, Tensor
from mercer.backends.runtime.device import Device, to_numpy
from mercer.gram.base import Gram
from mercer.solvers.dual.active_set import SmoActiveSet, WorkingSet
from mercer.solvers.dual.problem import DualProblem, DualProgress
from mercer.solvers.dual.selection import MAX_RETAINED_FRACTION, SHRINKING_MARGIN, get_base_weight
from mercer.solvers.dual.smo import MAX_WORKING_SET_SIZE

_N_WINDOWS = 2**14  # offsets into the table of random numbers, of which each round takes one


class DeviceActiveSet(SmoActiveSet):
    """The gradient and the selection on `device`, which is the tensor device of `gram`.

    Violators are drawn with the weights of `choose_working_set`, by priority sampling: those with
    the largest weight divided by a uniform number. The result then has a fixed size.
    """

    def __init__(
        self,
        gram: Gram,
        problem: DualProblem,
        beta: Array,
        gradient: Array,
        progress: DualProgress,
        device: Device,
    ) -> None:
        """Upload to `device` the `gradient` at the dual variables `beta`, and their bound flags.

        `progress` holds the limits, and counts the steps and the work.
        """
        super().__init__(gram, problem, beta, gradient, progress)
        self._device = device
        self._rng = np.random.default_rng(0)
        self._all_indices = device.torch.arange(gram.size, device=device.torch_device)
        self._gradient = device.to_tensor(gradient).clone()
        status = self._compute_status(slice(None))
        self._status = device.to_tensor(status)
        self._n_free_by_group = problem.sum_by_group(status[2])
        self._signs = device.to_tensor(np.array([[1.0], [-1.0]]))
        self._inverse_uniforms = device.to_tensor(
            1 / (1 - self._rng.random(gram.size + _N_WINDOWS))
        )
        # The free variables that the next working set takes over from the previous one.
        self._retained = self._all_indices[:0]
        self._block_buffer = np.empty(0)

    def _compute_status(self, rows: Indexer) -> Array:
        """Return three rows of flags for the variables `rows`.

        The first is 0 where a variable can increase and −∞ elsewhere, the second is the same for
        decreasing, and the third is 1 where it is free and 0 elsewhere.
        """
        can_increase = self._beta[rows] < self._problem.high[rows]
        can_decrease = self._beta[rows] > self._problem.low[rows]
        penalties = np.where([can_increase, can_decrease], 0.0, -np.inf)
        return np.vstack([penalties, can_increase & can_decrease])

    def measure_gap(self) -> tuple[float, int]:
        """Return the largest KKT violation, and the number of variables strictly inside the bounds.

        The same transfer from the device gets the candidates for the next working set.
        """
        n_free = int(self._n_free_by_group.sum())
        base_weight = get_base_weight(n_free / max(self._n_support, 1))
        n_new = self._working_size - len(self._retained)
        self._n_per_direction = max(1, n_new // (2 * self._problem.n_groups))
        indices = [self._retained]
        stats = []
        for group, (start, stop) in enumerate(
            itertools.pairwise(self._problem.group_indptr.tolist())
        ):
            drawn, group_stats = self._draw_violators(group, slice(start, stop), base_weight)
            indices.append(drawn + start if start else drawn)
            stats += group_stats
        torch = self._device.torch
        candidates = torch.cat(indices)
        n_candidates = len(candidates)
        message = to_numpy(torch.cat([candidates, self._gradient[candidates], *stats]))
        self._candidates = message[:n_candidates].astype(np.intp)
        self._candidate_gradient = message[n_candidates : 2 * n_candidates]
        self._group_stats = message[2 * n_candidates :].reshape(-1, 3)
        return float(np.maximum(self._group_stats[:, 1:].sum(axis=1).max(), 0)), n_free

    def _draw_violators(
        self, group: int, variables: slice, base_weight: float
    ) -> tuple[Tensor, list[Tensor]]:
        """Sample KKT violators from the `variables` of `group`, with weights by their violations.

        `base_weight` is added to each weight, as a fraction of the largest violation.

        Returns
        -------
        indices : tensor
            Indices within the group: the maximal violating pair, then the draws in each direction.
        stats : list of tensors
            The group's offset; then its largest gradient that can increase and the negative of its
            smallest that can decrease.
        """
        torch = self._device.torch
        gradient = self._gradient[variables]
        signed_gradient = torch.addcmul(self._status[:2, variables], self._signs, gradient)
        extremes, worst_pair = signed_gradient.max(1)
        if self._n_free_by_group[group]:
            offset = gradient.dot(self._status[2, variables]) / self._n_free_by_group[group]
        else:
            offset = ((extremes[0] - extremes[1]) / 2).nan_to_num(0.0, 0.0, 0.0)
        excess = torch.addcmul(signed_gradient, self._signs, offset, value=-1)
        window = int(self._rng.integers(_N_WINDOWS))
        weights = torch.add(excess, extremes.sum().clamp(min=0), alpha=base_weight)
        priorities = weights * self._inverse_uniforms[window : window + len(gradient)]
        # The variables that come closest to violating fill any remaining capacity.
        keys = torch.where(excess >= 0, priorities, excess)
        drawn = keys.topk(min(self._n_per_direction, len(gradient)), sorted=False).indices
        return torch.cat([worst_pair, drawn.ravel()]), [offset[None], extremes]

    def _find_groups(self, rows: Index) -> Index:
        """Return the group index of each of the variables `rows`."""
        return np.searchsorted(self._problem.group_indptr, rows, "right") - 1

    def _select_working_set(self) -> WorkingSet:
        """Return the candidates of the last `measure_gap` that violate, or nearly violate, KKT."""
        rows, positions = np.unique(self._candidates, return_index=True)
        gradient = self._candidate_gradient[positions]
        groups = self._find_groups(rows)
        offset, max_up, negative_min_down = self._group_stats[groups].T
        margin = SHRINKING_MARGIN * np.maximum(max_up + negative_min_down, 0)
        can_increase, can_decrease = self._compute_status(rows)[:2] == 0
        may_increase = can_increase & (gradient >= -negative_min_down - margin)
        may_decrease = can_decrease & (gradient <= max_up + margin)
        max_count = max(np.bincount(groups, mask).max() for mask in (may_increase, may_decrease))
        chosen = np.flatnonzero(may_increase | may_decrease)[:MAX_WORKING_SET_SIZE]
        # For the count of work: about what shrinking would leave on the host.
        self._n_active = min(self._gram.size, max(self._n_support, self._working_size))
        is_complete = bool(max_count < self._n_per_direction)
        return WorkingSet(rows[chosen], (gradient - offset)[chosen], is_complete)

    def _compute_kernel_block(self, rows: Index) -> Array:
        """Return K[rows][:, rows], in a host buffer that the next call overwrites."""
        n_entries = len(rows) ** 2
        if len(self._block_buffer) < n_entries:
            dtype = np.float32 if self._gram.is_low_precision else np.float64
            self._block_buffer = self._device.allocate_host_buffer(2 * n_entries, dtype)
        return self._gram.compute_block(
            rows, rows, self._block_buffer[:n_entries].reshape(len(rows), -1)
        )

    def store_gradient(self) -> None:
        """Copy the gradient from the device to the caller's array."""
        self._output_gradient[:] = to_numpy(self._gradient)

    def _update_gradient(self, rows: Index, previous: Array, delta: Array) -> None:
        """Update the device's gradient and bound flags, after β[rows] = `previous` + `delta`.

        Also choose the free variables that stay in the next working set.
        """
        problem = self._problem
        status = self._compute_status(rows)
        was_free = (problem.low[rows] < previous) & (previous < problem.high[rows])
        groups = self._find_groups(rows)
        self._n_free_by_group += np.bincount(groups, status[2] - was_free, problem.n_groups)
        retained = rows[:0]
        if not self._has_ridge:
            free_rows = self._rng.permutation(rows[status[2] > 0])
            retained = free_rows[: int(MAX_RETAINED_FRACTION * self._working_size)]
        # One upload for all the indices, and one for all the values.
        moved = np.flatnonzero(delta)
        indices = self._device.to_tensor(np.concatenate([rows[moved], retained]), np.int64)
        values = self._device.to_tensor(
            np.vstack([status, delta, problem.ridge[rows] * delta])[:, moved]
        )
        moved_rows = indices[: len(moved)]
        self._retained = indices[len(moved) :]
        self._status.index_copy_(1, moved_rows, values[:3])
        if self._has_ridge:
            self._gradient[moved_rows] -= values[4]
        self._gradient -= self._gram.matmul(values[3], self._all_indices, moved_rows)
