"""The manual's code, links and coverage. The site's build runs the examples."""

import re
import runpy
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from matplotlib import pyplot

import mercer
from mercer import base

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *(p for p in DOCS.rglob("*.md") if "_build" not in p.parts)])


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_page_code_runs_and_links_resolve(page, tmp_path, monkeypatch):
    if page.name == "mlflow.md" and not find_spec("mlflow"):
        pytest.skip("needs MLflow, which `make test-lowest` installs")
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    assert not re.search(r"^( +```py|```(py|python3|pycon)$)", text, re.MULTILINE), "would not run"
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, {"__name__": "manual"})
    pyplot.close("all")
    links = re.findall(r"\]\(([\w./-]+\.(?:md|py))", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_exported_example_estimator_passes_shared_tests(tmp_path):
    page = (DOCS / "add-an-estimator.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(code.splitlines()) < 80
    (tmp_path / "expectile.py").write_text(code, "utf-8")
    script = (
        "import sys, pytest, mercer as public\n"
        f"sys.path.append({str(tmp_path)!r})\n"
        "from expectile import KernelExpectileRegressor\n"
        "public.KernelExpectileRegressor = KernelExpectileRegressor\n"
        "public.__all__.append('KernelExpectileRegressor')\n"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    files = [f"tests/base/test_{name}.py" for name in ("common", "any_kernel", "invariance")]
    files += ["tests/io/model_files/test_archive.py"]
    options = ["-v", "-p", "no:cacheprovider", "-k", "Expectile"]
    process = subprocess.run(
        [sys.executable, "-c", script, *options, *files], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout
    for test in [*files, "test_search_tunes_declared_penalty"]:
        assert re.search(f"{test}.*Expectile.* PASSED", process.stdout), test


def test_every_public_name_is_in_the_reference():
    expand_directives = runpy.run_path(str(DOCS / "api.py"))["expand_directives"]
    text = "\n".join(expand_directives(page.read_text("utf-8")) for page in DOCS.glob("api/*.md"))
    documented = []
    for directive, name in re.findall(
        r"\.\. (currentmodule|autoclass|autofunction|py:type):: (\S+)", text
    ):
        if directive == "currentmodule":
            module = import_module(name)
        else:
            documented.append(getattr(module, name))

    public = {name: getattr(mercer, name) for name in dir(mercer) if not name.startswith("_")}
    for prefix in [name for name, value in public.items() if isinstance(value, type(mercer))]:
        module = public.pop(prefix)
        public |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    public |= {f"base.{name}": getattr(base, name) for name in base.__all__}
    assert {"SVC", "save", "kernels.RBF", "testing.check_kernel"} <= set(public)
    assert [name for name, value in public.items() if value not in documented] == []


def test_every_example_is_in_the_gallery_once():
    item_pattern = runpy.run_path(str(DOCS / "gallery.py"))["ITEM"]
    gallery_names = [
        name for _, name in item_pattern.findall((DOCS / "gallery.md").read_text("utf-8"))
    ]
    assert sorted(gallery_names) == sorted(path.stem for path in ROOT.glob("examples/*.py"))
