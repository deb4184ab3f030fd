"""scikit-learn's objects in a model file. skops stores them, and builds only trusted types.

Mercer's objects inside them are extracted first and stored as usual, so that migrations reach them.
"""

import contextvars
import datetime
import inspect
import io
import json
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from numbers import Integral
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from scipy import interpolate, sparse, stats
from sklearn import feature_selection, metrics, model_selection
from sklearn.gaussian_process import kernels
from sklearn.utils.metadata_routing import MetadataRequest

from mercer.io.model_files.sklearn_versions import (
    IncompatibleVersionError,
    adapt_to_installed_version,
    is_installed_release,
)
from mercer.scikit_learn import PLAIN_PRIVATE_CLASSES
from mercer.storage import Stored

#: One JSON object of a skops archive's schema.
type SchemaNode = dict[str, Any]

_SCHEMA_ENTRY = "schema.json"
_MAX_EXPANSION_RATIO = 64  # of an archive that refers to one entry many times
_MIN_VOCABULARY_SIZE = 100  # from which a dict of integers is extracted
#: Types that Mercer's own codec stores, because skops does not, or not with their constructors.
_EXTRACTED_TYPES = (
    Stored,
    MetadataRequest,
    datetime.date,
    interpolate.BSpline,
    pd.Index,
    pd.api.typing.NAType,
    sparse.spmatrix,
    stats.distributions.rv_frozen,
)
#: The extracted objects of the archive that is being loaded.
_EXTRACTED_OBJECTS = contextvars.ContextVar[Sequence[object]]("extracted_objects")


class UntrustedTypeError(Exception):
    """An object contains, or a file names, a type or a function that could run code."""


class Placeholder:
    """A reference to an extracted object, by its `index`. Constructing one returns that object."""

    index: int

    def __new__(cls, index: int) -> Any:
        """Return the extracted object with this `index`."""
        return _EXTRACTED_OBJECTS.get()[index]

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Placeholder, (self.index,)


_PLACEHOLDER_NAME = f"{Placeholder.__module__}.{Placeholder.__name__}"
#: The name of `Placeholder` in a file. It is part of the format, and names no existing module.
_STORED_PLACEHOLDER_NAME = "mercer.io.foreign.Part"


class _ExtractingPickler(pickle.Pickler):
    """Pickles an object in memory, and collects the objects in it that Mercer's codec stores."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.extracted: list[object] = []
        self._index_by_id: dict[int, int] = {}

    def persistent_id(self, value: object) -> int | None:
        """Return the index of `value` in `extracted` if Mercer's codec stores it, or else None."""
        is_object_array = isinstance(value, np.ndarray) and value.dtype == object
        if not (_is_vocabulary(value) or is_object_array or isinstance(value, _EXTRACTED_TYPES)):
            return None
        if id(value) not in self._index_by_id:
            self._index_by_id[id(value)] = len(self.extracted)
            self.extracted.append(value)
        return self._index_by_id[id(value)]


def _is_vocabulary(value: object) -> bool:
    """Test for a large dict of integers, for each of which skops would add an archive entry."""
    if type(value) is not dict or len(value) < _MIN_VOCABULARY_SIZE:
        return False
    return all(isinstance(index, Integral) for index in value.values())


class _PlaceholderUnpickler(pickle.Unpickler):
    """Reads the output of `_ExtractingPickler`, with a `Placeholder` for each extracted object."""

    def persistent_load(self, index: int) -> Placeholder:
        """Return a placeholder for the extracted object at `index`, without looking it up."""
        placeholder = object.__new__(Placeholder)
        placeholder.index = index
        return placeholder


def _list_public_objects(module: ModuleType) -> list[Any]:
    return [vars(module).get(name) for name in module.__all__]


def _list_trusted_names() -> set[str]:
    """Return the qualified names that are safe to load, beyond those that skops trusts."""
    from sklearn.compose import make_column_selector

    metric_suffixes = ("_score", "_error", "_loss", "_deviance", "_corrcoef")
    trusted = [
        *(cls for cls in _list_public_objects(model_selection) if hasattr(cls, "get_n_splits")),
        *filter(inspect.isfunction, _list_public_objects(feature_selection)),
        *(f for f in _list_public_objects(metrics) if f.__name__.endswith(metric_suffixes)),
        *(Placeholder, make_column_selector, frozenset, object, range, np.dtype, np.number),
        *(np.max, np.mean, np.median, np.min, np.sum),  # for FeatureAgglomeration
    ]
    trusted += [
        cls
        for cls in vars(kernels).values()
        if isinstance(cls, type) and issubclass(cls, kernels.Kernel)
    ]
    return {f"{value.__module__}.{value.__name__}" for value in trusted} | PLAIN_PRIVATE_CLASSES


def _check_types(archive: bytes) -> list[str]:
    """Return the names in `archive` that skops must be told to trust.

    Raise UntrustedTypeError if one of them is not in `_list_trusted_names`.
    """
    from skops.io import get_untrusted_types

    names = get_untrusted_types(data=archive)
    if untrusted := set(names) - _list_trusted_names():
        raise UntrustedTypeError(min(untrusted))
    return list(names)


def _rename_types(archive: bytes, new_names: Mapping[str, str]) -> bytes:
    """Return a copy of the skops `archive`, with qualified type names replaced by `new_names`."""

    def rename_node(node: SchemaNode) -> SchemaNode:
        if new_name := new_names.get(_get_type_name(node)):
            node["__module__"], _, node["__class__"] = new_name.rpartition(".")
        return node

    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name == _SCHEMA_ENTRY:
                content = json.dumps(json.loads(content, object_hook=rename_node)).encode()
            target.writestr(name, content)
    return buffer.getvalue()


def _get_type_name(node: SchemaNode) -> str:
    """Return the qualified name of the type that a skops schema `node` refers to."""
    return f"{node.get('__module__')}.{node.get('__class__')}"


def dump_object(value: object) -> tuple[bytes, list[object]]:
    """Return a skops archive of `value`, and the objects that were extracted from it.

    Raise UntrustedTypeError if `load_object` would not accept the archive.
    """
    from skops.io import dumps
    from skops.io.exceptions import UnsupportedTypeException

    buffer = io.BytesIO()
    pickler = _ExtractingPickler(buffer)
    try:
        pickler.dump(value)
        archive = dumps(_PlaceholderUnpickler(io.BytesIO(buffer.getvalue())).load())
    except RecursionError:
        raise UntrustedTypeError("it refers to itself") from None
    except (pickle.PicklingError, AttributeError, TypeError, UnsupportedTypeException) as error:
        raise UntrustedTypeError(str(error)) from None
    _check_types(archive)
    if pickler.extracted:
        archive = _rename_types(archive, {_PLACEHOLDER_NAME: _STORED_PLACEHOLDER_NAME})
    return archive, pickler.extracted


def load_object(archive: bytes, extracted: Sequence[object]) -> object:
    """Return the object for which `dump_object` returned `archive` and `extracted`.

    Raise IncompatibleVersionError if another scikit-learn release wrote it, and the installed one
    cannot run it.
    """
    nodes = _read_schema_nodes(archive)
    versions = {
        json.loads(node["_sklearn_version"]["content"])
        for node in nodes
        if "_sklearn_version" in node
    }
    saved_version = min((v for v in versions if not is_installed_release(v)), default=None)
    new_names = {_STORED_PLACEHOLDER_NAME: _PLACEHOLDER_NAME} if extracted else {}
    if saved_version is None:
        return _construct_object(archive, extracted, new_names)

    from skops.io import get_untrusted_types

    # In scikit-learn 1.7, the compiled loss functions report their module without its package.
    for name in get_untrusted_types(data=archive):
        if name.startswith("_loss.Cy"):
            new_names[name] = f"sklearn._loss.{name}"
    try:
        value = _construct_object(archive, extracted, new_names)
    except UntrustedTypeError as error:
        if not str(error).startswith("sklearn."):
            raise
        raise IncompatibleVersionError(saved_version, f"{error} is not a known type") from None
    except (ImportError, AttributeError) as error:  # a trusted private class was removed
        raise IncompatibleVersionError(saved_version, str(error)) from None
    adapt_to_installed_version(value, saved_version)
    return value


def _read_schema_nodes(archive: bytes) -> list[SchemaNode]:
    """Return every node in the schema of `archive`. Raise ValueError if it would expand too far."""
    nodes: list[SchemaNode] = []

    def collect_node(node: SchemaNode) -> SchemaNode:
        nodes.append(node)
        return node

    with zipfile.ZipFile(io.BytesIO(archive)) as zip_file:
        # Sizes are summed by entry, since `_rename_types` reads even a repeated name.
        entries = zip_file.infolist()
        sizes = {entry.filename: entry.file_size for entry in entries}
        if sum(sizes[entry.filename] for entry in entries) <= len(archive):  # never compressed
            json.loads(zip_file.read(_SCHEMA_ENTRY), object_hook=collect_node)
    referenced = [node["file"] for node in nodes if isinstance(node.get("file"), str)]
    n_referenced_bytes = sum(sizes.get(name, 0) for name in referenced)
    if not nodes or n_referenced_bytes > _MAX_EXPANSION_RATIO * len(archive):
        raise ValueError("a scikit-learn object declares more data than it contains")
    return nodes


def _construct_object(
    archive: bytes, extracted: Sequence[object], new_names: Mapping[str, str]
) -> object:
    """Load the skops `archive` with its types renamed by `new_names`, if all are then trusted.

    `extracted` has the objects that the archive's placeholders refer to.
    """
    from skops.io import loads

    if new_names:
        archive = _rename_types(archive, new_names)
    token = _EXTRACTED_OBJECTS.set(extracted)
    try:
        return loads(archive, trusted=_check_types(archive))
    finally:
        _EXTRACTED_OBJECTS.reset(token)
