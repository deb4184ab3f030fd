"""Sphinx settings. ``api.py`` and ``gallery.py`` generate the pages that come from the code."""

import re
import sys
from pathlib import Path

from mercer import __version__

sys.path.insert(0, str(Path(__file__).parent))

project = "Mercer"
author = "The Mercer developers"
release = __version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "numpydoc",
    "api",
    "gallery",
]
exclude_patterns = ["_build"]
default_role = "py:obj"
myst_heading_anchors = 3
smartquotes = False

autodoc_typehints = "none"
autosummary_generate = False
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"Mercer {release}"
html_copy_source = False
html_show_copyright = False


def _add_toctree(app, page, source):
    """Build the sidebar from the tables of links, so that the Markdown needs no directives."""
    if page in ("index", "api"):
        pages = re.findall(r"^\| \[.+?\]\((.+?)\.md\)", source[0], re.MULTILINE)
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", "", *pages, "```\n"])


def setup(app):
    """Register the hooks with the Sphinx `app`."""
    app.connect("source-read", _add_toctree)
