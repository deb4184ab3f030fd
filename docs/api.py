"""The API reference: a line ``<!-- api: MODULE -->`` becomes the entries for its ``__all__``."""

import inspect
import re
import typing
from importlib import import_module

from sphinx.util import logging

API_DIRECTIVE = re.compile(r"^<!-- api: ([\w.]+) -->$", re.MULTILINE)

# A kernel's other methods are its contract with the estimators.
KERNEL_METHODS = ("__call__", "diag", "matmul", "normalized", "on")
# The private methods that a subclass of these base classes calls or implements.
SUBCLASS_METHODS = {
    "Estimator": ["_fit", "_check_convergence", "_check_queries", "_compute_outputs"],
    "KernelEstimator": ["_build_space"],
    "Transformer": ["_transform"],
}
# Methods that only Mercer's own classes call.
INTERNAL = ("typed",)


def list_public_names(module):
    """Return the dotted names in ``__all__`` of the module named `module`, alphabetically."""
    names = import_module(module).__all__
    if module == "mercer.io":
        names = [name for name in names if name not in ("load", "save")]
    return [f"{module}.{name}" for name in sorted(set(names), key=str.lower)]


def _list_methods(cls):
    """Return the names of the methods of `cls` that Mercer defines for its users."""
    from mercer.kernels import Kernel

    if cls is Kernel:
        return KERNEL_METHODS
    if issubclass(cls, Kernel):
        return ["profile"] if "profile" in cls.__abstractmethods__ else []
    try:
        instance = cls()  # some methods exist only on instances that support them
    except TypeError:
        instance = cls
    public_methods = [
        name
        for name, method in inspect.getmembers(cls, inspect.isroutine)
        if not name.startswith("_") and name not in INTERNAL and hasattr(instance, name)
        if (method.__module__ or "").startswith("mercer.")
    ]
    return [*public_methods, *SUBCLASS_METHODS.get(cls.__name__, ())]


def _format_entries(module):
    """Return the Markdown that documents every public name of the module named `module`."""
    names = [name.rpartition(".")[2] for name in list_public_names(module)]
    lines = ["```{eval-rst}", f".. currentmodule:: {module}", ""]
    lines += [".. autosummary::", "   :nosignatures:", ""]
    lines += [f"   {name}" for name in names]
    lines += ["```"]
    for name in names:
        value = getattr(import_module(module), name)
        lines += ["", "```{eval-rst}"]
        if inspect.isclass(value):
            lines += [f".. autoclass:: {name}", ""]
            lines += [f"   .. automethod:: {method}" for method in _list_methods(value)]
        elif isinstance(value, typing.TypeAliasType):
            lines += [f".. py:type:: {name}"]
        else:
            lines += [f".. autofunction:: {name}"]
        lines += ["```"]
    return "\n".join(lines)


def expand_directives(text):
    """Return the Markdown `text`, with each directive replaced by its module's entries."""
    return API_DIRECTIVE.sub(lambda match: _format_entries(match[1]), text)


def _expand_page(app, page, source):
    """Expand the API directives in `source`, Sphinx's one-element list of a page's text."""
    source[0] = expand_directives(source[0])


def _list_api_pages(app, env, *changes):
    """Return the API pages, which depend on docstrings and so are always rebuilt."""
    return [page for page in env.found_docs if page.startswith("api/")]


def _escape_bars(app, what, name, value, options, lines):
    """Escape the bars in the docstring `lines`: |x| is an absolute value, not a substitution."""
    for i, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[i] = re.sub(r"(``.*?``)|(?<!\\)\|", lambda match: match[1] or r"\|", line)


def _check_coverage(app, env):
    """Warn of each public name that has no entry in the built reference."""
    documented = env.domains["py"].objects
    for page in (app.srcdir / "api").glob("*.md"):
        for module in API_DIRECTIVE.findall(page.read_text("utf-8")):
            for name in list_public_names(module):
                if name not in documented:
                    logging.getLogger(__name__).warning("%s has no entry in the reference", name)


def setup(app):
    """Connect the extension's handlers to the Sphinx application `app`."""
    app.connect("source-read", _expand_page)
    app.connect("env-get-outdated", _list_api_pages)
    app.connect("autodoc-process-docstring", _escape_bars, priority=400)
    app.connect("env-check-consistency", _check_coverage)
