"""Frozen files of the estimators, kernels and state that only format version 2 can hold."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mercer
from tests.base.test_common import compute_output
from tests.oracles import assert_close

FILE_DIRECTORY = Path(__file__).parent / "version-2" / "more"
CASES = json.loads((FILE_DIRECTORY / "outputs.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_frozen_file_gives_recorded_outputs(name):
    case = CASES[name]
    model = mercer.load(FILE_DIRECTORY / f"{name}.mercer")
    X = pd.DataFrame(case["X"]) if isinstance(case["X"], dict) else case["X"]
    assert_close(compute_output(model, X), case["output"], 1e-9)
    if "probabilities" in case:
        assert_close(model.predict_proba(X), case["probabilities"], 1e-9)
    if "deviations" in case:
        assert_close(model.predict(X, return_std=True)[1], case["deviations"], 1e-9)


def test_partial_fit_resumes_from_frozen_file():
    """A row that lies on the fitted function does not move it, unless earlier rows were lost."""
    case = CASES["KernelRidge-stream"]
    model = mercer.load(FILE_DIRECTORY / "KernelRidge-stream.mercer")
    model.partial_fit(np.array(case["X"]), np.array(case["output"]))
    assert_close(model.predict(case["X"]), case["output"], 1e-9)
