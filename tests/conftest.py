import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["MPLBACKEND"] = "agg"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Idle threads of BLAS and PyTorch would spin, on the core that the other test process needs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Handle SIGINT even if the parent process ignores it, as a shell does for a background job."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark scikit-learn's checks of the learned models as slow: each learns many kernels."""
    for item in items:
        if item.name.startswith("test_estimator_passes_scikit_learn_check[AutoKernel"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Spare the garbage collector its walks over the libraries and the thousands of tests."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def rng():
    import numpy as np

    return np.random.default_rng(0)


@pytest.fixture
def data_directory():
    """The directory of public data sets and reference values that MERCER_DATA names."""
    if "MERCER_DATA" not in os.environ:
        pytest.skip("MERCER_DATA names no data directory")
    return Path(os.environ["MERCER_DATA"])


@pytest.fixture
def wine():
    from sklearn.datasets import load_wine

    X, y = load_wine(return_X_y=True)
    return (X - X.mean(0)) / X.std(0), y


@pytest.fixture(scope="module")
def cluster():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


@pytest.fixture(params=["pandas", "polars"])
def frame_class(request):
    """A class of data frames."""
    return pytest.importorskip(request.param).DataFrame
