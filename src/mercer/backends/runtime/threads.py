"""A pool of Python threads for compiled code, with as many threads as BLAS is allowed.

Numba's own threading layers abort on concurrent entry or break on ``fork``.
"""

import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, ClassVar

import numpy as np
import scipy.linalg  # noqa: F401  Loads SciPy's own BLAS, so that threadpoolctl finds it.
from threadpoolctl import ThreadpoolController

from mercer.backends.arrays import Array
from mercer.backends.runtime.device import pin_current_gpu

_MIN_INTERRUPTIBLE_WORK = 1e8  # multiplications; a shorter call ends before Ctrl-C would matter
_POLL_SECONDS = 0.2  # between two checks for cancellation while a thread waits


class _ProcessLimits:
    """The BLAS thread counts from before each process-wide limit that is now in force."""

    lock = threading.Lock()
    saved_counts: ClassVar[list[int]] = []


class _ThreadState(threading.local):
    """The cancellation state of one thread."""

    # The errors of each enclosing `parallel_map` that this thread runs a task of.
    failures: tuple[list[BaseException], ...] = ()
    stop = np.zeros(1, np.uint8)  # see get_stop_flag


_thread_state = _ThreadState()
#: How many threads BLAS was allowed when the running job began.
_job_thread_count = contextvars.ContextVar[int | None]("threads", default=None)


def _copy_context() -> contextvars.Context:
    """Return a copy of the calling thread's context variables, for a worker to run in."""
    context = contextvars.copy_context()
    context.run(pin_current_gpu)
    return context


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    """Return a controller for the multithreaded BLAS libraries that are loaded."""
    controller = ThreadpoolController().select(user_api="blas")
    # Some packages bundle a BLAS built without threads. Its count of 1 is not a user's limit.
    serial_layers = "disabled", "sequential"
    paths = [
        library["filepath"]
        for library in controller.info()
        if library.get("threading_layer") not in serial_layers
    ]
    return controller.select(filepath=paths)


class _WorkerPool:
    """Workers that receive a task only when idle. A queue would keep the tasks' arrays alive."""

    def __init__(self, n_workers: int) -> None:
        self._executor = ThreadPoolExecutor(max(n_workers, 1), thread_name_prefix="mercer")
        self._idle_tokens = [
            None
        ] * n_workers  # one for each idle worker; append and pop are atomic

    @property
    def n_idle(self) -> int:
        """The number of worker threads that have no task."""
        return len(self._idle_tokens)

    def run_on_idle_workers(self, function: Callable[[], None], max_workers: int) -> None:
        """Call `function` in this thread and concurrently in up to `max_workers` idle workers."""
        # A canceled task stays in the executor's queue, so it refers to `function` indirectly.
        function_holder = [function]
        futures = list[Future[None]]()

        def run_task() -> None:
            """Call the function, and then mark this worker as idle."""
            try:
                function_holder[0]()
            finally:
                self._idle_tokens.append(None)

        with suppress(IndexError):
            while len(futures) < max_workers:
                self._idle_tokens.pop()
                futures.append(self._executor.submit(_copy_context().run, run_task))
        function()
        for future in futures:
            if future.cancel():  # the worker never started it
                self._idle_tokens.append(None)
            else:
                future.result()
        function_holder.clear()


_get_pool = functools.cache(_WorkerPool)


def _reset_after_fork() -> None:
    """In a forked child, discard the pool and the BLAS limits of the parent's threads."""
    _get_pool.cache_clear()
    if _ProcessLimits.saved_counts:  # the threads that would have lifted the limits are gone
        # Leaving it gives up control of OpenBLAS.
        with _get_blas_controller().select(filepath=[]).limit():
            _get_blas_controller().limit(limits=_ProcessLimits.saved_counts[0])
    _ProcessLimits.lock = threading.Lock()
    _ProcessLimits.saved_counts = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def _get_blas_thread_counts() -> list[int]:
    """Return the current thread limit of each multithreaded BLAS library that is loaded."""
    return [library.num_threads for library in _get_blas_controller().lib_controllers]


def _list_thread_local_libraries() -> list[str]:
    """Return the paths of the libraries whose limit applies only to the thread that sets it."""
    return [
        library.filepath
        for library in _get_blas_controller().lib_controllers
        if library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"
    ]


def get_thread_count() -> int:
    """Return the number of threads to use: BLAS's limit before `use_serial_blas` lowered it."""
    if allowed := _job_thread_count.get():
        return allowed
    with _ProcessLimits.lock:
        counts = _ProcessLimits.saved_counts[:1] or _get_blas_thread_counts()
    if counts:
        return min(counts)
    # Apple's Accelerate reports no limit.
    variables = "VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"
    settings = [os.environ.get(variable, "").split(",")[0].strip() for variable in variables]
    return min((int(n) for n in settings if n.isdecimal() and int(n)), default=os.cpu_count() or 1)


@contextmanager
def use_serial_blas() -> Iterator[None]:
    """Limit BLAS to one thread, so that its spinning workers leave the cores to the pool.

    The limit applies to the process in some builds and to one thread in others, so each thread sets
    it unless it is already set. threadpoolctl lets one thread at a time control a process-wide
    limit, until that thread leaves its ``with`` block.
    """
    token = _job_thread_count.set(get_thread_count())
    limit = None
    try:
        with _ProcessLimits.lock:
            if max(counts := _get_blas_thread_counts(), default=1) > 1:
                limit = ExitStack()
                limit.enter_context(_get_blas_controller().limit(limits=1))
                if _get_blas_thread_counts() == counts:  # another thread has control
                    limit.close()
                elif len(_list_thread_local_libraries()) < len(counts):
                    _ProcessLimits.saved_counts.append(min(counts))
                    limit.callback(_ProcessLimits.saved_counts.pop)
        yield
    finally:
        _job_thread_count.reset(token)
        if limit:
            with _ProcessLimits.lock:
                limit.close()


def count_available_threads() -> int:
    """Return the number of threads available now: the calling thread and the idle workers."""
    return (
        1 + _get_pool(get_thread_count() - 1).n_idle
        if _thread_state.failures
        else get_thread_count()
    )


def raise_if_canceled() -> None:
    """Raise CancelledError if a sibling task has failed or the user has pressed Ctrl-C."""
    if any(_thread_state.failures):
        raise CancelledError


def get_stop_flag() -> Array:
    """Return a one-byte array that `run_interruptibly` sets once its caller has stopped waiting.

    Long compiled loops poll it with `is_flag_set`.
    """
    return _thread_state.stop


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return ``[function(item) for item in items]``, computed by this thread and idle workers."""
    raise_if_canceled()
    if len(items) < 2:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    pending = iter(range(len(items)))
    failures = list[BaseException]()
    failure_lists = (*_thread_state.failures, failures)

    def process_items() -> None:
        """Process pending items until none remain or a task fails, and record any exception."""
        outer_failures = _thread_state.failures
        _thread_state.failures = failure_lists
        try:
            with use_serial_blas():
                for index in pending:
                    raise_if_canceled()
                    results[index] = function(items[index])
        except BaseException as error:
            failures.append(error)
        finally:
            _thread_state.failures = outer_failures

    with use_serial_blas():
        pool = _get_pool(get_thread_count() - 1)
        try:
            pool.run_on_idle_workers(process_items, len(items) - 1)
        except BaseException as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return results


def run_interruptibly[R](function: Callable[[], R], n_multiplications: float) -> R:
    """Return ``function()``, computed in another thread if it is long, so that Ctrl-C acts.

    `function` must release the GIL. `n_multiplications` is an estimate of its work.
    """
    if n_multiplications < _MIN_INTERRUPTIBLE_WORK:
        return function()
    future = Future[R]()
    stop = np.zeros(1, np.uint8)
    counts = _get_blas_thread_counts()

    def run_task() -> None:
        """Call `function` under the caller's BLAS limit, and store its outcome in `future`."""
        _thread_state.stop = stop
        try:
            # Under MKL or OpenMP, a new thread does not start with its caller's limit.
            with (
                _get_blas_controller()
                .select(filepath=_list_thread_local_libraries())
                .limit(limits=min(counts, default=1))
            ):
                result = function()
            future.set_result(result)
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=_copy_context().run, args=[run_task], daemon=True).start()
        while not wait([future], timeout=_POLL_SECONDS).done:
            raise_if_canceled()
    finally:
        stop[0] = 1
    return future.result()


def run_on_blas_threads[R](function: Callable[[], R], n_multiplications: float) -> R:
    """Run `function` as `run_interruptibly` does, with BLAS allowed all of the job's threads.

    This is for a LAPACK call that cannot be split into tasks. Inside a `parallel_map` the cores are
    in use, so BLAS stays serial.
    """
    with ExitStack() as limit:
        if n_multiplications > _MIN_INTERRUPTIBLE_WORK and not _thread_state.failures:
            limit.enter_context(_get_blas_controller().limit(limits=get_thread_count()))
        return run_interruptibly(function, n_multiplications)
