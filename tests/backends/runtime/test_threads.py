"""The thread pool, BLAS limits, forking and interruption."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

from mercer import SVC, KernelPCA, KernelRidge
from mercer.backends.runtime import threads
from mercer.backends.runtime.threads import parallel_map
from mercer.kernels import ShortestPath, Subsequence
from mercer.manifold.neighbors import _select_smallest


def compute_outputs(_=None):
    X = np.random.default_rng(0).normal(size=(2500, 4))
    y = np.sin(3 * X[:, 0]) + X[:, 1] > 0
    svc = SVC().fit(X, y).decision_function(X)
    ridge = KernelRidge().fit(X, y).predict(X)
    return np.c_[svc, ridge, KernelPCA(2).fit_transform(X)]


@pytest.mark.parametrize("n_threads", [1, 2])
def test_pool_size_equals_the_blas_limit(n_threads):
    def get_thread_id(_):
        time.sleep(0.01)
        return threading.get_ident()

    with threadpool_limits(n_threads):
        assert len(set(parallel_map(get_thread_id, range(20)))) == n_threads


def test_a_serial_blas_does_not_limit_the_thread_count(monkeypatch):
    controller = ThreadpoolController()
    serial_info = {"user_api": "blas", "filepath": "other", "threading_layer": "disabled"}
    controller.lib_controllers.append(
        SimpleNamespace(**serial_info, num_threads=1, info=lambda **_: serial_info)
    )
    monkeypatch.setattr(threads, "ThreadpoolController", lambda: controller)
    monkeypatch.setattr(threads, "_get_blas_controller", threads._get_blas_controller.__wrapped__)
    with threadpool_limits(2):
        assert threads.get_thread_count() == 2


def test_a_fit_in_a_worker_thread_releases_the_blas_limit():
    with ThreadPoolExecutor(1) as worker:
        worker.submit(KernelRidge().fit, np.eye(3), np.arange(3)).result()
        with threadpool_limits(1):
            assert {library["num_threads"] for library in threadpool_info()} == {1}


class PerThreadLibrary(threading.local):
    """A mock of MKL, in which a limit applies only to the thread that sets it."""

    user_api = "blas"
    internal_api = "mkl"
    prefix = "mkl"
    filepath = "mkl"
    num_threads = 8

    def set_num_threads(self, count):
        self.num_threads = count

    def info(self, **_):
        names = "user_api", "internal_api", "prefix", "filepath", "num_threads"
        return {name: getattr(self, name) for name in names}


def patch_blas_libraries(monkeypatch, *libraries):
    controller = ThreadpoolController()
    controller.lib_controllers = list(libraries)
    monkeypatch.setattr(threads, "_get_blas_controller", lambda: controller)
    return controller


def test_thread_local_limits_propagate_to_workers(monkeypatch):
    controller = patch_blas_libraries(monkeypatch, mkl := PerThreadLibrary())
    with controller.limit(limits=3):
        assert threads.run_interruptibly(lambda: mkl.num_threads, 1e9) == 3
        with threads.use_serial_blas(), ThreadPoolExecutor(1) as executor:
            assert threads.run_interruptibly(lambda: mkl.num_threads, 1e9) == 1
            assert parallel_map(lambda _: threads.get_thread_count(), range(9)) == [3] * 9
            assert executor.submit(threads.get_thread_count).result() == 8


@pytest.mark.parametrize(
    ("veclib", "omp", "expected"), [("3", "", 3), ("3", "5,2", 3), ("", "5", 5)]
)
def test_thread_count_uses_environment_variables_under_accelerate(
    monkeypatch, veclib, omp, expected
):
    patch_blas_libraries(monkeypatch)
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", veclib)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    assert threads.get_thread_count() == expected
    assert threads.run_interruptibly(lambda: 1, 1e9) == 1


def test_thread_count_does_not_change_results():
    with threadpool_limits(1):
        expected = compute_outputs()
    with threadpool_limits(2):
        np.testing.assert_allclose(compute_outputs(), expected, atol=1e-9)


def test_concurrent_fits_agree_and_restore_blas_limits():
    expected = compute_outputs()
    before = threadpool_info()
    with ThreadPoolExecutor(3) as executor:
        for result in executor.map(compute_outputs, range(3)):
            np.testing.assert_allclose(result, expected, atol=5e-7)  # KernelPCA's tol
    assert threadpool_info() == before


def test_a_forked_child_can_fit():
    expected = compute_outputs()
    with multiprocessing.get_context("fork").Pool(1) as processes:
        np.testing.assert_allclose(
            processes.apply_async(compute_outputs).get(60), expected, atol=1e-9
        )


def test_a_canceled_task_releases_its_arrays():
    workers = threads._WorkerPool(1)
    unblock = threading.Event()
    array = np.ones(3)
    workers._executor.submit(unblock.wait)
    reference = weakref.ref(array)
    workers.run_on_idle_workers(array.sort, 1)
    del array
    is_freed = reference() is None
    unblock.set()
    assert is_freed


def test_a_failed_task_cancels_the_remaining_tasks():
    completed = []

    def fail_at_three(i):
        time.sleep(0.002)
        completed.append(1 / (i - 3))

    with pytest.raises(ZeroDivisionError):
        parallel_map(fail_at_three, range(1000))
    assert len(completed) < 500


@pytest.mark.parametrize(
    "fit",
    [
        "SVC(C=1e4).fit(X, y)",
        "SVC(C=1e4).fit(X, np.arange(len(X)) % 3)",
        "KernelRidge(1e-6).fit(X, y)",
        "KernelPCA().fit(X[:4000])",
        "SpectralClustering(2).fit(X)",
        "LPSVC(C=100).fit(X[:8000], y[:8000])",
    ],
)
def test_sigint_stops_a_fit_within_a_second(fit):
    script = f"""
import numpy as np, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits 'ignore'
from mercer import *
def run(n):
    X = np.random.default_rng(0).normal(size=(n, 8))
    y = np.arange(n) % 2
    {fit}
run(400)
try:
    print(flush=True)
    run(40000)
except KeyboardInterrupt:
    print("interrupted", flush=True)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            child.stdout.readline()
            time.sleep(1)
            signal_time = time.monotonic()
            child.send_signal(signal.SIGINT)
            assert child.stdout.readline() == "interrupted\n"
            assert time.monotonic() - signal_time < 1
        finally:
            child.kill()


@contextmanager
def interrupt_after(seconds):
    """Raise KeyboardInterrupt in the main thread after `seconds`. Yield the time of the signal."""
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield time.monotonic() + seconds
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def make_band_matrix(n, bandwidth):
    return sparse.diags_array(
        [1.0] * 2 * bandwidth, offsets=np.r_[-bandwidth:0, 1 : bandwidth + 1], shape=(n, n)
    )


@pytest.mark.parametrize(
    ("call", "size"),
    [
        (lambda n: Subsequence()(["acgt" * n]), 10_000),
        (lambda n: Subsequence().diag(["acgt" * n] * 2), 10_000),
        (lambda n: Subsequence()(["a"] * 500 + ["acgt" * n]), 10_000),
        (lambda n: ShortestPath()([make_band_matrix(n, n // 10)]), 3000),
    ],
)
def test_interrupt_stops_a_compiled_loop(call, size):
    call(10)
    existing_threads = set(threading.enumerate())
    with interrupt_after(0.6) as signal_time, pytest.raises(KeyboardInterrupt):
        call(size)
    assert time.monotonic() - signal_time < 1
    for thread in set(threading.enumerate()) - existing_threads:
        if thread.daemon:
            thread.join(3)
            assert not thread.is_alive()


def test_interrupt_while_compiled_code_returns_raises_keyboard_interrupt():
    D = np.zeros((3000, 3000))
    _select_smallest(D, 1)
    for _ in range(5):
        with interrupt_after(0.002), pytest.raises(KeyboardInterrupt):
            [_select_smallest(D, 1) for _ in range(100)]
