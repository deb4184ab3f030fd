"""Limits on the structure of the source."""

import ast
import inspect
from collections import defaultdict
from pathlib import Path

import pytest
from sklearn.base import BaseEstimator

import mercer

MAX_MERCER_BASES = 5
ESTIMATORS = [
    value
    for value in (getattr(mercer, name) for name in mercer.__all__)
    if inspect.isclass(value) and issubclass(value, BaseEstimator)
]


@pytest.mark.parametrize("cls", ESTIMATORS, ids=lambda cls: cls.__name__)
def test_estimator_has_at_most_five_mercer_bases(cls):
    bases = [base for base in cls.__mro__[1:] if base.__module__.partition(".")[0] == "mercer"]
    assert len(bases) <= MAX_MERCER_BASES, bases


def test_class_names_are_unique():
    root = Path(mercer.__file__).parent
    paths_by_name = defaultdict(list)
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                paths_by_name[node.name].append(str(path.relative_to(root)))
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}
