"""The tensor-core kernels: on a GPU or in Triton's interpreter, and through its compiler."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from mercer.backends.dataset import Dataset
from mercer.backends.gpu import fused, tensor_cores
from mercer.backends.gpu.tiles import DeviceTiles
from mercer.backends.runtime.device import use_device
from mercer.kernels import RBF, Matern, Polynomial, Sigmoid

torch = pytest.importorskip("torch", reason="needs PyTorch")
triton = pytest.importorskip("triton", reason="needs Triton")
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_kernels = pytest.mark.skipif(
    not (IS_INTERPRETED or torch.cuda.is_available()), reason="needs a GPU or Triton's interpreter"
)
pytestmark = pytest.mark.filterwarnings("error:A Triton kernel")


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(DeviceTiles, "_is_fused", lambda self: True)
    with use_device("torch:cpu" if IS_INTERPRETED else "cuda"):
        yield


def generate_samples(n_features, layout):
    rng = np.random.default_rng(0)
    X = rng.random((150, n_features))
    X[100:110] = X[:10] + 1e-7
    if layout == "clusters":
        X[::2] += 30
    elif layout == "outliers":
        X[[3, 103]] += 1000
    elif layout == "distant clusters":
        X[::2] += 1e9
    return X


@needs_kernels
@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("layout", ["plain", "clusters", "outliers", "distant clusters"])
@pytest.mark.parametrize(("n_features", "is_smooth"), [(3, True), (3, False), (70, True)])
def test_distances_stay_within_their_error_bounds(n_features, is_smooth, layout):
    X = generate_samples(n_features, layout)
    scales = np.sqrt(n_features) * np.linspace(0.3, 0.6, n_features)
    distances = cdist(X, X, "seuclidean", V=scales**2)
    expected = np.exp(-(distances**2) / 2 if is_smooth else -distances)
    kernel = RBF(length_scale=scales) if is_smooth else Matern(0.5, scales)
    exact = kernel.build_tiles(X, X)
    rows = np.random.default_rng(1).permutation(len(X))[:131]
    cols = np.arange(len(X))
    V = np.random.default_rng(2).normal(size=(len(X), 3)) / len(X)
    assert exact.to_float32().is_low_precision == (layout != "distant clusters")
    for tiles in (exact, exact.to_float32()):
        tolerance = tiles.error_bound or 1e-12
        assert tolerance < 1e-3
        assert tiles._operands.is_guarded == (layout != "plain" or not is_smooth)
        assert np.abs(tiles.compute_block(rows, cols) - expected[rows]).max() <= tolerance
        assert np.abs(tiles.matmul(V, rows, cols) - expected[rows] @ V).max() <= tolerance


@needs_kernels
@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("unit", [1e-4, 1e4])
@pytest.mark.parametrize("n_features", [20, 70])
def test_dot_products_do_not_depend_on_the_unit(n_features, unit):
    X = generate_samples(n_features, "plain")
    expected = (X[:40] @ X.T / n_features + 1) ** 3
    exact = Polynomial(degree=3, gamma=1 / n_features / unit**2, coef0=1).build_tiles(
        unit * X[:40], unit * X
    )
    rows = np.arange(40)
    cols = np.arange(len(X))
    for tiles, tolerance in ((exact, 1e-13), (exact.to_float32(), 3e-6)):
        assert tiles._operands is not None
        np.testing.assert_allclose(tiles.compute_block(rows, cols), expected, rtol=tolerance)
        sums = tiles.transpose().matmul(np.ones(40), cols, rows)
        np.testing.assert_allclose(sums, expected.sum(axis=0), rtol=tolerance)


@needs_kernels
@pytest.mark.usefixtures("device")
def test_a_wrong_variant_falls_back_to_direct_differences(monkeypatch):
    run = DeviceTiles._run_tensor_cores
    monkeypatch.setattr(DeviceTiles, "_run_tensor_cores", lambda *args: run(*args) * (1 + 1e-7))
    monkeypatch.setattr(fused, "_is_variant_usable", {})
    X = generate_samples(3, "plain")
    with pytest.warns(UserWarning, match="differs from float64"):
        K = RBF(1.0)(X[:20])
    np.testing.assert_allclose(K, np.exp(-cdist(X[:20], X[:20], "sqeuclidean")), rtol=1e-13)
    assert sorted(fused._is_variant_usable.values()) == [False, True]


@pytest.mark.slow
@pytest.mark.skipif(IS_INTERPRETED, reason="already running in the interpreter")
def test_kernels_are_correct_in_the_triton_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not compile"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize(
    ("kernel", "n_features", "n_vectors"), [(RBF(), 16, 1), (Sigmoid(), 768, 0)]
)
def test_kernels_compile_to_tensor_core_instructions(
    kernel, n_features, n_vectors, is_split, capability
):
    from triton.backends.compiler import GPUTarget

    spec = kernel.resolve_params(Dataset(np.eye(2))).build_spec()
    shape = tensor_cores.BLOCK_SHAPES[4 if is_split else 8, n_features > 64]
    shape = shape._replace(depth=min(n_features, shape.depth))
    is_distance = bool(spec.pairing.power)
    function = tensor_cores.build_kernel(
        tensor_cores.Variant(
            spec.formula.steps, is_distance, is_distance, is_split, n_features, n_vectors, shape
        )
    )
    float_pointer = "*fp32" if is_split else "*fp64"
    argument_types = (
        ["*fp16" if is_split else float_pointer] * 2 + [float_pointer] * 7 + ["*i64"] * 2
    )
    argument_types += [float_pointer, "*fp64" if n_vectors else float_pointer] + ["i32"] * 4
    source = triton.compiler.ASTSource(
        function, dict(zip(function.arg_names, argument_types, strict=True))
    )
    options = {"enable_fp_fusion": True, "num_warps": shape.n_warps, "num_stages": shape.n_stages}
    code = triton.compile(source, GPUTarget("cuda", capability, 32), options).asm
    instruction = "wgmma.mma_async" if is_split and capability == 90 else "mma.sync"
    operands = "f32.f16.f16" if is_split else "f64.f64.f64"
    assert re.search(rf"{instruction}\S*{operands}", code["ptx"])
