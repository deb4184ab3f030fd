"""The gallery: each list item in ``gallery.md`` becomes its example's text, figure and source.

Every build runs the examples, and that is their test: one that fails, warns of a numerical problem
or draws nothing fails the build.
"""

import ast
import contextlib
import os
import re
import runpy
import traceback
import warnings
from pathlib import Path

from matplotlib import pyplot
from sklearn.exceptions import ConvergenceWarning
from sphinx.util import logging

ITEM = re.compile(r"^- \[(.+)\]\(\.\./examples/(\w+)\.py\)$", re.MULTILINE)
DOCS_DIRECTORY = Path(__file__).resolve().parent
FIGURE_DIRECTORY = DOCS_DIRECTORY / "_build" / "pictures"

# Examples that read a file from the directory MERCER_DATA. Without it they get no figure.
DATA_FILES = {"us_arrests": "usarrests.csv"}
MIN_PIXEL_STD = 0.03  # of RGB values in [0, 1]; a figure with less is considered blank


def run_example(script, directory):
    """Run `script` in `directory`, and check that the figure that it saves is not blank."""
    directory.mkdir(parents=True, exist_ok=True)
    figure_path = directory / f"{script.stem}.png"
    figure_path.unlink(missing_ok=True)
    pyplot.switch_backend("agg")
    with contextlib.chdir(directory), warnings.catch_warnings():
        warnings.simplefilter("error", ConvergenceWarning)
        warnings.simplefilter("error", RuntimeWarning)
        try:
            runpy.run_path(str(script), run_name="__main__")
        finally:
            pyplot.close("all")
    if pyplot.imread(figure_path)[..., :3].std() < MIN_PIXEL_STD:
        raise ValueError(f"{figure_path.name} is blank.")


def _has_data(name):
    """Return whether the example `name` needs no data file, or its file is available."""
    directory = os.environ.get("MERCER_DATA")
    return name not in DATA_FILES or bool(directory and Path(directory, DATA_FILES[name]).exists())


def _build_section(match):
    """Run the example that a `match` of `ITEM` links to, and return its section as Markdown."""
    title, name = match.groups()
    script = DOCS_DIRECTORY.parent / "examples" / f"{name}.py"
    tree = ast.parse(script.read_text("utf-8"))
    blocks = [f"### {title}", ast.get_docstring(tree)]
    if _has_data(name):
        try:
            run_example(script, FIGURE_DIRECTORY)
            blocks.append(f"![{title}](_build/pictures/{name}.png)")
        except Exception:
            logging.getLogger(__name__).warning("%s failed:\n%s", script, traceback.format_exc())
    blocks.append(
        f"```{{literalinclude}} ../examples/{name}.py\n"
        f":caption: examples/{name}.py\n:lines: {tree.body[1].lineno}-\n```\n"
    )
    return "\n\n".join(blocks)


def _expand_gallery(app, page, source):
    if page == "gallery":
        if directory := os.environ.get("MERCER_DATA"):  # the examples run in another directory
            os.environ["MERCER_DATA"] = os.path.abspath(directory)
        source[0] = ITEM.sub(_build_section, source[0])


def setup(app):
    """Register the extension with the Sphinx `app`."""
    app.connect("source-read", _expand_gallery)
    app.connect("env-get-outdated", lambda *_: ["gallery"])
