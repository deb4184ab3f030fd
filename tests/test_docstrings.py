"""The docstrings of the public names, as an editor shows them from the source."""

import ast
import doctest
import inspect
import re

import pytest
from numpydoc.docscrape import NumpyDocString

import mercer

PUBLIC = {
    name: getattr(module, name)
    for module in (mercer, mercer.kernels, mercer.io, mercer.tables, mercer.testing)
    for name in module.__all__
}
CLASSES = [name for name, value in PUBLIC.items() if inspect.isclass(value)]


@pytest.mark.parametrize("name", CLASSES)
def test_class_docstring_has_all_parameters_and_examples(name):
    docstring = ast.get_docstring(ast.parse(inspect.getsource(PUBLIC[name])).body[0])
    assert docstring == inspect.getdoc(PUBLIC[name]), "nothing is filled in at run time"
    sections = NumpyDocString(docstring)
    signature = inspect.signature(PUBLIC[name]).parameters
    described = {n: entry for entry in sections["Parameters"] for n in entry.name.split(", ")}
    assert {n for n, entry in described.items() if entry.desc} == set(signature)
    for parameter, entry in described.items():
        if match := re.search("default=(.+)$", entry.type):
            default = signature[parameter].default
            assert match[1] == repr(default) or ast.literal_eval(match[1]) == default, parameter
    assert any(example.want for example in doctest.DocTestParser().get_examples(docstring))


@pytest.mark.parametrize("name", ["cache_size", "device", "verbose", "gamma", "degree"])
def test_shared_parameters_have_identical_descriptions(name):
    classes = [
        PUBLIC[class_name]
        for class_name in CLASSES
        if "device" in inspect.signature(PUBLIC[class_name]).parameters
    ]
    entries = [entry for cls in classes for entry in NumpyDocString(cls.__doc__)["Parameters"]]
    assert len({(entry.type, *entry.desc) for entry in entries if entry.name == name}) == 1


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in PUBLIC[name].__doc__])
def test_doctest_examples_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, 0)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(examples, out=report.append)
    assert not result.failed, "".join(report)
