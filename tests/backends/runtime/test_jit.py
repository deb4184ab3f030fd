"""The cache of compiled code, on a copy of the package that is then edited."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

import mercer
from mercer.backends.codegen import microkernels
from mercer.backends.runtime import jit
from mercer.backends.runtime.fingerprint import compute_fingerprint
from mercer.backends.tiles.dense_loop import evaluate_dense_tile

# Applies a compiled exponential to a panel of ones, and prints the number of cache hits.
SCRIPT = """
import ctypes, numpy as np
from mercer.backends.codegen import microkernels
{before}
routine, values = microkernels.compile_profile("input 0;exp 0", np.dtype(float)), np.ones(128)
pointer = values.ctypes.data_as(ctypes.POINTER(ctypes.c_double))
routine.ctypes(pointer, 1, pointer)
print(values[0], (values != 1).sum(), routine.cache_hits)
"""


def test_cache_is_invalidated_by_source_or_panel_width_changes(tmp_path):
    package = tmp_path / "mercer"
    shutil.copytree(mercer.__path__[0], package, ignore=shutil.ignore_patterns("__pycache__"))
    environment = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def run_script(panel_bytes=64):
        script = SCRIPT.format(before=f"microkernels.PANEL_BYTES = {panel_bytes}")
        output = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | environment
        )
        return pytest.approx([float(word) for word in output.split()])

    assert run_script() == [np.e, 8, 0]
    for file in (package / "svm").rglob("*.py"):
        file.write_bytes(file.read_bytes() + b"# an edit\n")
    assert run_script() == [np.e, 8, 1]
    assert run_script(panel_bytes=256) == [np.e, 32, 0]
    with Path(next(package.rglob("simd.py"))).open("a") as file:
        file.write("OPERATIONS['exp'] = lambda x: x + x\n")
    assert run_script() == [2, 8, 0]


def test_fingerprint_covers_callees_constants_and_intrinsics(monkeypatch):
    digests = [compute_fingerprint(evaluate_dense_tile)]
    monkeypatch.setitem(evaluate_dense_tile.__wrapped__.__globals__, "PANEL_BYTES", 32)
    digests.append(compute_fingerprint(evaluate_dense_tile))
    monkeypatch.setattr(microkernels, "_get_data_pointers", microkernels._emit_term)
    digests.append(compute_fingerprint(evaluate_dense_tile))
    monkeypatch.undo()
    assert len(set(digests)) == 3
    assert compute_fingerprint(evaluate_dense_tile) == digests[0]


def test_disabled_jit_raises_an_error_that_names_the_variable(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT"):
        jit.jit(lambda x: x)(np.ones(1))
