"""Memory limits, and the memory that fits and predictions use."""

import numpy as np
import pytest

from mercer import SVC, KernelPCA, KernelRidge
from mercer.backends.runtime.memory import _read_cgroup_free_bytes
from mercer.kernels import RBF
from tests.oracles import measure_peak_megabytes


@pytest.mark.parametrize(
    ("membership", "directory", "limit_name", "usage_name"),
    [
        ("0::/jobs/one", "jobs", "max", "current"),
        ("4:memory:/elsewhere", "memory", "limit_in_bytes", "usage_in_bytes"),
    ],
)
def test_free_memory_respects_cgroup_limits(
    tmp_path, membership, directory, limit_name, usage_name
):
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{membership}\n")
    (tmp_path / directory).mkdir()
    for name, text in {
        limit_name: "1000",
        usage_name: "400",
        "stat": "anon 350\ninactive_file 50",
    }.items():
        (tmp_path / directory / f"memory.{name}").write_text(text)
    assert _read_cgroup_free_bytes(tmp_path, tmp_path / "cgroup") == 650


@pytest.mark.parametrize("model", [SVC(), KernelRidge(), KernelPCA(3)])
@pytest.mark.parametrize("n_features", [3, 200])
def test_fit_stays_within_cache_size(rng, model, n_features):
    X = rng.normal(size=(5000, 3)) @ rng.normal(size=(3, n_features))  # its Gram matrix is 190 MB
    model.set_params(cache_size=20).fit(X[:2000], X[:2000, 0] > 0)
    assert measure_peak_megabytes(lambda: model.fit(X, X[:, 0] > 0)) < 40 + 2 * X.nbytes / 2**20


@pytest.mark.parametrize("model", [SVC(), KernelRidge(), KernelPCA(1)])
def test_prediction_needs_constant_memory(rng, model):
    X = rng.normal(size=(500, 8))
    queries = rng.random((10**6, 8), np.float32)
    model.fit(X, X[:, 0] > 0)
    predict = getattr(model, "predict", None) or model.transform
    predict(X)
    assert measure_peak_megabytes(lambda: predict(queries)) < 8 + 16


def test_oversized_jobs_raise_memory_error(rng):
    X = rng.normal(size=(10**6, 1))
    with pytest.raises(MemoryError, match=r"needs [\d,]+ MB.*n_components"):
        KernelPCA().fit(X)
    with pytest.raises(MemoryError, match="7,629,395 MB"):
        RBF()(X)
