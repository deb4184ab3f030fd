"""The PyTorch backend against the NumPy one: on its CPU build, and on a GPU if there is one."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
from sklearn.base import clone

import mercer
from mercer.backends.codegen.simd import OPERATIONS
from mercer.backends.dataset import Dataset
from mercer.backends.gpu import fused, tensor_cores
from mercer.backends.gpu import tiles as gpu_tiles
from mercer.backends.runtime.device import Device, to_device, to_numpy, use_device
from mercer.backends.runtime.threads import run_interruptibly
from mercer.kernels import (
    RBF,
    ChiSquared,
    Intersection,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    Polynomial,
    Radial,
    RationalQuadratic,
    Sigmoid,
)
from mercer.linalg import eigen
from mercer.linalg.cholesky import Cholesky
from tests.oracles import adapt_target

torch = pytest.importorskip("torch", reason="needs PyTorch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_triton = pytest.mark.skipif(not fused.has_triton(), reason="needs Triton")

rng = np.random.default_rng(0)
X = rng.random((700, 5))
Y = np.sin(5 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=700)


class CompactSupport(Radial):
    def profile(self, t):
        return np.where(t < 1, np.maximum(1 - t, 0) ** 2.5, 0) + (t >= 2) * np.log(1 + t)


BASIC_KERNELS = [
    RBF(0.7),
    RBF(np.arange(1.0, 6)),
    Laplacian(),
    Matern(1.5),
    Polynomial(),
    Linear(),
    CompactSupport(),
]
BASIC_KERNELS += [ChiSquared(), Intersection()]
KERNELS = [*BASIC_KERNELS, Sigmoid(), RationalQuadratic(), Periodic(), Matern(0.7)]
KERNELS += [(RBF() * Linear().on([0, 2]) + 2.0) ** 2, 3.0 * Polynomial().normalized() + Laplacian()]


@pytest.fixture(params=["torch:cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """A device name. As on a GPU, NumPy cannot read tensors, and the default device differs."""

    def reject_conversion(*_, **__):
        raise TypeError("a tensor was used as an array")

    monkeypatch.setattr(torch.Tensor, "__array__", reject_conversion)
    with torch.device("meta"):
        yield request.param


def assert_products_match(kernel, device, n=201):
    K = kernel(X[:150], X[:n])
    for shape in [(n,), (n, 3), (n, 40)]:
        V = rng.normal(size=shape)
        actual = kernel.matmul(X[:150], V, X[:n], device=device)
        np.testing.assert_allclose(actual, K @ V, rtol=0, atol=1e-10 * abs(K).max())
    with use_device(device):
        np.testing.assert_allclose(kernel(X[:150], X[:n]), K, rtol=0, atol=1e-12 * abs(K).max())


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_entries_and_products_match_the_cpu(kernel, device):
    assert_products_match(kernel, device)
    np.testing.assert_allclose(kernel.matmul(X, Y, device=device), kernel(X) @ Y, atol=1e-8)


def test_every_operation_has_an_expression():
    assert set(fused._EXPRESSIONS) == set(OPERATIONS)


def test_float32_error_bound_holds_under_tf32_and_autocast(device):
    clustered = X + np.where(np.arange(700) % 2, 30, 0)[:, None]
    rows = np.arange(700)
    exact = RBF(2.0)(clustered)
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with use_device(device), torch.autocast(device.removeprefix("torch:"), torch.bfloat16):
            float32_tiles = RBF(2.0).build_tiles(clustered, clustered).to_float32()
            assert isinstance(float32_tiles, gpu_tiles.DeviceTiles)
            assert (
                0
                < abs(float32_tiles.compute_block(rows, rows) - exact).max()
                < float32_tiles.error_bound
                < 1e-4
            )
            assert (
                abs(float32_tiles.matmul(np.eye(700), rows, rows) - exact).max()
                < float32_tiles.error_bound
            )
    finally:
        torch.set_float32_matmul_precision(previous_precision)


def compute_outputs(model):
    name = next(n for n in ("decision_function", "transform", "predict") if hasattr(model, n))
    return getattr(model, name)(X[:400] + 0.01)


ESTIMATOR_NAMES = [
    name
    for name in mercer.__all__
    if "device" in getattr(getattr(mercer, name), "__dataclass_fields__", ())
]


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
@pytest.mark.parametrize("mode", ["exact", "in_memory", "streamed"])
def test_estimator_outputs_match_the_cpu(name, mode, device):
    model = getattr(mercer, name)(**{} if "MKL" in name else {"random_state": 0})
    if "tol" in model.get_params() and name != "IncompleteCholesky":
        model.set_params(tol=1e-8)
    if mode != "exact":
        if "approximation" not in model.get_params() or name == "GaussianProcessClassifier":
            return pytest.skip("the estimator has no approximation parameter")
        model.set_params(approximation=mercer.Nystroem(n_components=30))
        model.set_params(cache_size=0.2 if mode == "streamed" else "auto")
    if name == "GaussianProcessClassifier":
        model.set_params(amplitude=4, fixed="all")
    if name == "KernelPCA":
        model.set_params(n_components=3)
    y = (
        np.digitize(Y, [0.3, 1])
        if hasattr(model, "class_weight") or "Fisher" in name
        else adapt_target(model, Y)
    )
    n_train = 500
    expected = compute_outputs(clone(model).fit(X[:n_train], y[:n_train]))
    actual = compute_outputs(model.set_params(device=device).fit(X[:n_train], y[:n_train]))
    assert type(actual) is np.ndarray
    is_learned = "GaussianProcess" in name  # L-BFGS ends within its own tolerance
    np.testing.assert_allclose(
        actual, expected, atol=(1e-3 if is_learned else 1e-6) * abs(expected).max()
    )


@pytest.mark.parametrize("n_centers", [None, 150])
def test_conjugate_gradients_match_a_dense_solve(n_centers, device):
    A = rng.normal(size=(2000 if n_centers is None else 8000, 3))
    y = np.sin(A).sum(axis=1)
    approximation = n_centers and mercer.Nystroem(n_components=n_centers)
    model = mercer.KernelRidge(
        0.1, gamma=0.5, cache_size=10, device=device, approximation=approximation
    )
    model.fit(A, y)
    Z = model.approximation_.transform(A) if n_centers else None
    if n_centers:
        expected = Z @ np.linalg.solve(Z.T @ Z + 0.1 * np.eye(n_centers), Z.T @ y)
    else:
        expected = (K := RBF(0.5)(A)) @ np.linalg.solve(K + 0.1 * np.eye(len(A)), y)
    assert model.n_iter_ > 1
    np.testing.assert_allclose(model.predict(A), expected, atol=1e-6)


def test_worker_threads_use_the_device(device, monkeypatch):
    monkeypatch.setattr("mercer.backends.tiles.dense.evaluate_dense_tile", None)
    labels = np.digitize(Y, [0, 0.5, 1])
    assert mercer.SVC(10, device=device).fit(X, labels).score(X, labels) > 0.85


def test_a_saved_model_predicts_without_pytorch(device, tmp_path, monkeypatch):
    model = mercer.GaussianProcessRegressor(device=device).fit(X[:100], Y[:100])
    expected = model.predict(X, return_std=True)
    mercer.save(model.set_params(device="cuda"), tmp_path / "model")
    monkeypatch.setitem(sys.modules, "torch", None)
    loaded = mercer.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict(X, return_std=True), expected, atol=1e-6)
    with pytest.raises(ValueError, match=r"needs PyTorch.*pip install torch"):
        loaded.fit(X, Y)


@pytest.mark.parametrize(("name", "message"), [("cuda:99", "CUDA build"), ("gpu", "'cuda:N'")])
def test_an_unavailable_device_raises_value_error(name, message):
    with pytest.raises(ValueError, match=message):
        mercer.SVR(device=name).fit(X, Y)


@pytest.mark.parametrize("cause", ["driver on your system is too old", "forked subprocess"])
def test_a_gpu_that_only_nvml_reports_is_unavailable(monkeypatch, cause):
    model = mercer.KernelRidge().fit(X, Y)
    expected = model.predict(X)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", Mock(side_effect=RuntimeError(cause)))
    np.testing.assert_array_equal(model.set_params(device="cuda").predict(X), expected)
    with pytest.raises(ValueError, match=cause):
        model.fit(X, Y)


def test_cuda_resolves_to_the_callers_gpu_in_every_thread(monkeypatch):
    caller = threading.get_ident()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: int(threading.get_ident() == caller))
    assert Device("cuda").torch_device.index == 1
    assert Device("cuda:0").torch_device.index == 0
    assert run_interruptibly(lambda: Device("cuda").torch_device.index, 1e9) == 1


@pytest.mark.parametrize(("capability", "supported"), [((6, 1), False), ((7, 0), True)])
def test_triton_needs_compute_capability_7(monkeypatch, capability, supported):
    monkeypatch.setattr(fused, "has_triton", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert fused.supports_triton.__wrapped__("cuda:0") == supported


@pytest.fixture
def triton_launch(monkeypatch):
    """A mock that replaces each launch of a Triton kernel."""
    kernel = MagicMock()
    monkeypatch.setattr(gpu_tiles.DeviceTiles, "_is_fused", lambda self: True)
    monkeypatch.setattr(fused, "build_direct_kernel", lambda *_: kernel)
    monkeypatch.setattr(tensor_cores, "build_kernel", lambda *_: kernel)
    monkeypatch.setattr(fused, "_is_variant_usable", {})
    return kernel.__getitem__.return_value


def test_a_triton_failure_falls_back_to_pytorch(triton_launch):
    triton_launch.side_effect = RuntimeError("Failed to find C compiler.")
    with pytest.warns(UserWarning, match="C compiler"):
        assert_products_match(RBF(0.7), "torch:cpu")
    n_launches = triton_launch.call_count
    np.testing.assert_allclose(RBF().matmul(X, Y, device="torch:cpu"), RBF()(X) @ Y)
    assert triton_launch.call_count == n_launches


@pytest.fixture
def skipped_checks(monkeypatch):
    """A mocked launch writes no values, so it would fail its first-use check."""
    monkeypatch.setattr(gpu_tiles.DeviceTiles, "_compare_with_float64", lambda *_: True)


@pytest.mark.usefixtures("skipped_checks")
def test_a_symmetric_product_is_one_launch(triton_launch):
    RBF().matmul(rng.random((5000, 16)), np.ones(5000), device="torch:cpu")
    triton_launch.assert_called_once()
    assert triton_launch.call_args.kwargs["enable_fp_fusion"]


def test_a_symmetric_product_over_several_tiles_is_correct(device, monkeypatch):
    monkeypatch.setattr(Device, "max_tile_entries", 10_000)
    np.testing.assert_allclose(RBF().matmul(X, X, device=device), RBF()(X) @ X)


@pytest.mark.usefixtures("skipped_checks")
def test_triton_launches_are_serialized(triton_launch):
    compile_lock = threading.Lock()
    lock_results = []

    def simulate_compilation(*_, **__):
        lock_results.append(compile_lock.acquire(blocking=False))
        time.sleep(0.05)
        compile_lock.release()

    triton_launch.side_effect = simulate_compilation
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: RBF().matmul(X, Y, device="torch:cpu"), range(3)))
    assert lock_results == [True] * 3


def test_large_decompositions_fall_back_to_lapack(device, monkeypatch):
    monkeypatch.setattr(eigen, "_MAX_DEVICE_ENTRIES", 3)
    monkeypatch.setattr(torch, "linalg", None)
    with use_device(device):
        A = to_device(np.array([[2.0, 1], [1, 2]]))
        np.testing.assert_allclose(to_numpy(eigen.eigh(A)[0]), [1, 3])
        np.testing.assert_allclose(to_numpy(eigen.svd(A)[1]), [3, 1])


def test_memory_budget_respects_the_gpu(monkeypatch):
    monkeypatch.setattr("mercer.backends.runtime.device.Device.get_free_memory", lambda self: 2**26)
    with pytest.raises(MemoryError, match="16 MB are available"):
        mercer.IncompleteCholesky(2000, device="torch:cpu").fit(rng.random((4000, 2)))
    with pytest.raises(MemoryError, match="GPU is out of memory"), use_device("torch:cpu"):
        raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
    ids=["PyTorch", "cuBLAS", "Triton"],
)
def test_gpu_out_of_memory_preserves_the_fitted_model(error, triton_launch):
    model = mercer.SVR().fit(X[:100], Y[:100])
    expected = model.predict(X)
    triton_launch.side_effect = error
    with pytest.raises(MemoryError, match=r"GPU is out of memory.*cache_size.*device='cpu'"):
        model.set_params(device="torch:cpu").fit(X[:, :3], Y)
    assert not fused._is_variant_usable  # the kernel is tried again once there is memory
    np.testing.assert_array_equal(model.set_params(device="cpu").predict(X), expected)


def test_a_large_factor_is_inverted_in_blocks(device):
    A = RBF(5.0)(rng.random((1100, 3))) + np.eye(1100)
    with use_device(device):
        root = Cholesky(A.copy()).compute_inverse_factor()
        inverse = Cholesky(A.copy()).compute_inverse()
    np.testing.assert_allclose(root @ np.linalg.cholesky(A), np.eye(1100), atol=1e-12)
    np.testing.assert_allclose(inverse, np.tril(np.linalg.inv(A)), atol=1e-12)


@needs_triton
@pytest.mark.slow
def test_fused_kernels_are_correct_in_the_triton_interpreter():
    code = (
        "from tests.backends.gpu.test_device import *\n"
        "gpu_tiles.DeviceTiles._is_fused = lambda self: True\n"
        "for kernel in BASIC_KERNELS: assert_products_match(kernel, 'torch:cpu', 27)\n"
        "assert set(fused._is_variant_usable.values()) == {True}"
    )
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


@needs_triton
@pytest.mark.parametrize(("float_type", "n_vectors"), [("fp32", 1), ("fp64", 0), ("fp64", 16)])
@pytest.mark.parametrize(
    "kernel", [RBF(), Sigmoid(), RationalQuadratic(), ChiSquared(), CompactSupport()], ids=repr
)
def test_fused_kernels_compile_for_a_gpu(kernel, float_type, n_vectors):
    import triton
    from triton.backends.compiler import GPUTarget

    spec = kernel.resolve_params(Dataset(X)).build_spec()
    function = fused.build_direct_kernel(spec.term.split("|")[0], spec.formula.steps, n_vectors)
    argument_types = (
        [f"*{float_type}"] * 6 + ["*fp64" if n_vectors else f"*{float_type}"] + ["i32"] * 4
    )
    source = triton.compiler.ASTSource(
        function, dict(zip(function.arg_names, argument_types, strict=True))
    )
    code = triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": True}).asm
    assert code["cubin"]
    assert "shfl" not in code["ptx"]  # no sum crosses the lanes
