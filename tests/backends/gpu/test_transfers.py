"""The data that one round of a solver copies to or from the device must not grow with n_rows."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from mercer import KernelRidge, Nystroem
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.device import use_device
from mercer.base.space import build_exact_gram
from mercer.gaussian_process.evidence import Evidence
from mercer.gaussian_process.prior import Prior
from mercer.gram.repeated import double_gram
from mercer.kernels import RBF, Linear, Matern
from mercer.linalg.pivoted_cholesky import PivotedCholesky
from mercer.solvers.dual.descent import optimize_working_sets
from mercer.solvers.dual.problem import DualProblem, DualProgress
from mercer.solvers.limits import Limits
from mercer.solvers.linear.shifted import solve_shifted

torch = pytest.importorskip("torch", reason="needs PyTorch")
pytestmark = pytest.mark.usefixtures("single_torch_thread")

UPLOADS = {"as_tensor", "tensor"}
DOWNLOADS = {"cpu", "item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
DOWNLOADS |= {"nonzero", "unique", "masked_select"}  # their results have no fixed size


class Traffic(NamedTuple):
    n_bytes: int
    n_synchronizations: int


@pytest.fixture
def single_torch_thread():
    with threadpool_limits(1):  # a TorchFunctionMode sees only its own thread
        yield


class TransferCounter(torch.overrides.TorchFunctionMode):
    """Counts the calls that would cross the bus on a GPU, each of which also synchronizes."""

    def __init__(self):
        super().__init__()
        self.sizes = []
        self.round_starts = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in DOWNLOADS or (name in UPLOADS and isinstance(args[0], np.ndarray)):
            self.sizes.append(args[0].nbytes)
        elif name == "copy_" and not args[0].untyped_storage().resizable():  # into a NumPy array
            self.sizes.append(args[1].nbytes)
        elif name in ("__getitem__", "__setitem__"):
            keys = args[1] if isinstance(args[1], tuple) else args[1:2]
            self.sizes += [key.nbytes for key in keys if isinstance(key, np.ndarray)]
        return function(*args, **(kwargs or {}))

    def mark_round(self, *_):
        self.round_starts.append(len(self.sizes))

    def get_largest_round(self):
        """Return the maximum traffic of a round, except the first, which uploads the samples."""
        rounds = [
            self.sizes[start:stop] for start, stop in itertools.pairwise(self.round_starts[1:])
        ]
        assert len(rounds) >= 2
        return Traffic(max(map(sum, rounds)), max(map(len, rounds)))


def generate_data(n_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 3))
    return X, np.sin(2 * X).sum(axis=1) + rng.normal(size=n_rows)


def count_dual_traffic(n_rows, is_regression):
    X, y = generate_data(n_rows)
    gram = build_exact_gram(RBF(1.0), X).to_float32().take(np.arange(1, n_rows))
    signs = np.sign(y[1:])
    target = signs
    if is_regression:
        gram = double_gram(gram)
        signs = np.repeat([1.0, -1.0], n_rows - 1)
        target = np.tile(y[1:], 2) - 0.1 * signs
    problem = DualProblem.from_vectors(target, np.minimum(signs, 0), np.maximum(signs, 0))
    with TransferCounter() as counter:
        progress = DualProgress(Limits(1e-3, memory=8 * 64**2, report=counter.mark_round))
        beta = problem.start.copy()
        gradient = target.copy()
        optimize_working_sets(
            gram, problem, beta, gradient, 1e-3, progress, lambda _: len(counter.round_starts) < 8
        )
    coef = beta.reshape(-1, n_rows - 1).sum(axis=0)
    support = np.flatnonzero(coef)
    scores = np.exp(-((X[1:, None] - X[1:][support]) ** 2).sum(axis=2)) @ coef[support]
    np.testing.assert_allclose(gradient, target - np.resize(scores, len(target)), atol=1e-4)
    return counter.get_largest_round()


@pytest.mark.parametrize("is_regression", [False, True])
def test_a_dual_round_copies_only_its_working_set(is_regression):
    with use_device("torch:cpu"):
        small = count_dual_traffic(1000, is_regression)
        large = count_dual_traffic(16_000, is_regression)
    max_size = 64 + 2  # a working set, and the pair that violates most
    for traffic in (small, large):
        assert 4 * 32**2 < traffic.n_bytes <= 4 * max_size**2 + 12 * 8 * max_size
    assert large.n_synchronizations == small.n_synchronizations <= 5


def count_linear_traffic(n_rows):
    X, y = generate_data(n_rows)
    with TransferCounter() as counter:
        limits = Limits(1e-12, memory=14 * 8 * n_rows, max_iter=5, report=counter.mark_round)
        solve_shifted(build_exact_gram(RBF(1.0), X), np.ones(n_rows), y[:, None], limits)
    return counter.get_largest_round()


def test_a_conjugate_gradient_step_copies_only_scalars():
    with use_device("torch:cpu"):
        small = count_linear_traffic(400)
        assert count_linear_traffic(1200) == small
    assert 0 < small.n_bytes < 100


def count_pivoting_traffic(n_rows):
    X, _ = generate_data(n_rows)
    factor = PivotedCholesky(
        build_exact_gram(RBF(20.0), X), np.ones(n_rows), np.random.default_rng(0)
    )
    draw = factor._draw_candidates
    with TransferCounter() as counter:
        factor._draw_candidates = lambda count: counter.mark_round() or draw(min(count, 8))
        factor.increase_rank(48)
    return counter.get_largest_round()


def test_a_pivot_block_copies_only_its_submatrix():
    with use_device("torch:cpu"):
        small = count_pivoting_traffic(1000)
        assert count_pivoting_traffic(16_000) == small
    assert 0 < small.n_bytes < 3000


def test_the_gaussian_process_gradient_copies_no_matrix():
    X, y = generate_data(400)
    kernel = 2.0 * RBF(np.array([1.0, 2, 3])) * Matern(1.5, 2.0) + Linear()
    prior = Prior(kernel.resolve_params(Dataset(X)), 1.0, 0.5, intercept=True)
    data = Dataset(X, y, np.ones(len(y)))
    expected = Evidence(prior, data).compute_gradient(prior.get_parameters())
    with use_device("torch:cpu"), TransferCounter() as counter:
        gradient = Evidence(prior, data).compute_gradient(prior.get_parameters())
    assert max(counter.sizes) == X.nbytes
    for name, value in expected.items():
        np.testing.assert_allclose(gradient[name], value, rtol=1e-8)


@pytest.mark.parametrize(("cache_size", "is_retained"), [(3, True), (1, False)])
def test_streamed_samples_are_uploaded_once_if_they_fit(cache_size, is_retained):
    X, y = generate_data(6000)
    model = KernelRidge(approximation=Nystroem(n_components=40), random_state=0)
    expected = model.fit(X, y).predict(X[:50])
    with TransferCounter() as counter:
        model.set_params(device="torch:cpu", cache_size=cache_size).fit(X, y)
    assert (counter.sizes.count(X.nbytes) == 1) == is_retained
    np.testing.assert_allclose(model.predict(X[:50]), expected, atol=1e-6)
