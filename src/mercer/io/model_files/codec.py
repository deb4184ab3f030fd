"""Encoding models as JSON plus raw arrays. Decoding builds only the classes in the registry."""

import datetime
import inspect
import itertools
import math
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import interpolate, sparse, stats
from sklearn.metrics import check_scoring
from sklearn.utils.metadata_routing import MetadataRequest

from mercer.backends.arrays import Array
from mercer.base.estimator import Estimator
from mercer.base.hooks import mark_fitted
from mercer.io.model_files import sklearn_objects
from mercer.io.model_files.registry import RECORD_TYPES, get_stored_classes
from mercer.kernels import Graph
from mercer.model_selection.search import KernelSearchCV
from mercer.scikit_learn import (
    STORED_SETTINGS,
    build_metadata_request,
    get_named_scorers,
    get_request_aliases,
)
from mercer.storage import Stored

#: A JSON object that encodes one value. Its "type" determines its other keys.
type Node = dict[str, Any]
#: An encoded value: a JSON scalar, a list of encoded values, or a node.
type Encoded = bool | int | float | str | list[Encoded] | Node | None
#: Returns the bytes of the raw array with a given index.
type ArrayReader = Callable[[int], bytes]

#: The dtypes of raw arrays: booleans, integers, floats, datetimes, durations and bytes.
_RAW_DTYPE = re.compile(r"\|[biu]1|<[iuf][248]|<[Mm]8\[\w+\]|\|S\d+")
#: Types that are stored as ISO 8601 text, each with its parser. A subclass precedes its base.
_ISO_TYPES: dict[str, tuple[type, Callable[[str], object]]] = {
    "timestamp": (pd.Timestamp, pd.Timestamp),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
}


class UnknownNameError(Exception):
    """A file names a class, a parameter or a type of value that this version lacks."""


class ModelEncoder:
    """Encodes values as JSON, and collects their raw arrays in `arrays`."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        # Each original array is kept with its index, so that its id is not reused.
        self._array_by_id: dict[int, tuple[Array, int]] = {}

    def encode_value(self, value: Any) -> Encoded:
        """Encode `value` and everything in it. Raise ValueError if it contains code."""
        if isinstance(value, np.datetime64):  # whose item() is an integer for nanoseconds
            value = pd.Timestamp(value)
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) is bool or type(value) is int or type(value) is str:
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"type": "float", "value": str(value)}
        if value is pd.NA or value is pd.NaT:
            return {"type": "NA" if value is pd.NA else "NaT"}
        if type(value) is list:
            return [self.encode_value(item) for item in value]
        if type(value) is tuple:
            return self._build_node("tuple", items=list(value))
        if type(value) is dict:
            return self._build_node("dict", items=[list(pair) for pair in value.items()])
        if isinstance(value, np.ndarray):
            return self._encode_array(value)
        return (
            _encode_time(value)
            or self._encode_library_value(value)
            or self._encode_record(value)
            or self._encode_object(value)
        )

    def _build_node(self, type_name: str, /, **fields: object) -> Node:
        """Return a node of type `type_name`, with the encoded values of `fields`."""
        return {"type": type_name} | {key: self.encode_value(item) for key, item in fields.items()}

    def _encode_library_value(self, value: Any) -> Node | None:
        """Encode a data type of pandas, SciPy, NumPy or scikit-learn; for others, return None."""
        if isinstance(value, pd.Series | pd.DataFrame):  # a time series among the samples
            return self._encode_array(value.to_numpy())
        if isinstance(value, pd.Index):
            return self._build_node("index", items=value.tolist(), untyped=value.dtype == object)
        if sparse.issparse(value):
            csr = sparse.csr_array(value)
            return self._build_node(
                "sparse",
                shape=list(csr.shape),
                parts=[csr.data, csr.indices, csr.indptr],
                matrix=isinstance(value, sparse.spmatrix),
            )
        if type(value) is interpolate.BSpline:
            arguments = [value.t, value.c, value.k, value.extrapolate]
            return self._build_node("spline", arguments=arguments, axis=value.axis)
        if isinstance(value, stats.distributions.rv_frozen):
            return self._encode_distribution(value)
        if type(value) is MetadataRequest:  # whose owner is the estimator that holds it
            owner = value.owner if isinstance(value.owner, str) else type(value.owner).__name__
            aliases = get_request_aliases(value)
            return self._build_node("metadata request", owner=owner, aliases=aliases)
        if isinstance(value, np.random.RandomState):
            return self._build_node("random state", state=value.get_state())
        return None

    def _encode_distribution(self, distribution: stats.distributions.rv_frozen) -> Node:
        """Encode a frozen `distribution` of ``scipy.stats`` by its name and arguments."""
        name = distribution.dist.name
        if type(_get_distribution_families().get(name)) is not type(distribution.dist):
            raise ValueError(
                f"Cannot save a {type(distribution.dist).__name__}: a model file holds no code, so "
                "it takes only the named distributions of scipy.stats. Use pickle for others."
            )
        return self._build_node(
            "distribution", name=name, args=distribution.args, kwargs=distribution.kwds
        )

    def _encode_array(self, array: Array) -> Node:
        """Encode `array`. A numeric one is appended to `arrays`, once however often it occurs."""
        shape = list(array.shape)
        if isinstance(array, np.ma.MaskedArray):
            mask = np.ma.getmaskarray(array)
            data = np.array(array.data)
            data[mask] = None if data.dtype == object else np.zeros((), data.dtype)
            return self._build_node("masked", data=data, mask=mask)
        if array.dtype.kind in "OUT":
            type_name = "strings" if array.dtype.kind == "U" else "objects"
            return self._build_node(type_name, shape=shape, items=array.ravel().tolist())
        dtype = array.dtype.newbyteorder("<")
        if not _RAW_DTYPE.fullmatch(dtype.str):
            raise ValueError(f"Cannot save an array of dtype {array.dtype}.")
        if id(array) not in self._array_by_id:
            self._array_by_id[id(array)] = array, len(self.arrays)
            self.arrays.append(np.asarray(array, dtype))
        _, index = self._array_by_id[id(array)]
        return {"type": "array", "dtype": dtype.str, "shape": shape, "entry": index}

    def _encode_record(self, value: object) -> Node | None:
        """Encode an instance of `RECORD_TYPES`, or a NetworkX graph; else return None."""
        if isinstance(value, getattr(sys.modules.get("networkx"), "Graph", ())):
            value = Graph.of(value)
        for type_name, (cls, stored_names) in RECORD_TYPES.items():
            if type(value) is cls:
                is_builtin = cls in (slice, range)  # which have no signature
                attributes = stored_names if is_builtin else inspect.signature(cls).parameters
                values = [getattr(value, attribute) for attribute in attributes]
                return self._build_node(type_name, **dict(zip(stored_names, values, strict=True)))
        return None

    def _encode_object(self, value: object) -> Node:
        """Encode a registered class by its parameters and fitted state, and any other by skops."""
        cls = type(value)
        class_name, stored_names = _get_stored_names(cls)
        if class_name is None or get_stored_classes().get(class_name) is not cls:
            return self._encode_with_skops(value)
        state = {
            stored_names.get(name, name): self.encode_value(item)
            for name, item in vars(value).items()
            if name in stored_names or (_is_fitted_attribute(name) and name != "scorer_")
        }
        parameters = {
            name: self.encode_value(getattr(value, name))
            for name in inspect.signature(cls).parameters
        }
        return {"type": "object", "class": class_name, "parameters": parameters, "state": state}

    def _encode_with_skops(self, value: object) -> Node:
        """Encode `value` as a skops archive. Raise ValueError if it contains an untrusted type."""
        try:
            if isinstance(value, Stored):  # a user's subclass, or a kernel that holds a function
                raise sklearn_objects.UntrustedTypeError(type(value).__name__)
            archive, extracted = sklearn_objects.dump_object(value)
        except sklearn_objects.UntrustedTypeError as cause:
            raise ValueError(
                f"Cannot save {value!r:.80} ({cause!s:.200}): a model file holds no code, so it "
                "takes only Mercer's and scikit-learn's own classes and functions, and no "
                "decision trees or neighbor trees (for neighbors, pass algorithm='brute'). Use "
                "pickle for others."
            ) from None
        return self._build_node("skops", archive=np.frombuffer(archive, np.uint8), parts=extracted)


def _encode_time(value: Any) -> Node | None:
    """Encode a date, a time, a period or a duration. For any other `value`, return None."""
    for type_name, (cls, _) in _ISO_TYPES.items():
        if isinstance(value, cls):
            return {"type": type_name, "value": value.isoformat()}  # type: ignore[attr-defined]
    if isinstance(value, pd.Period):
        return {"type": "period", "ordinal": value.ordinal, "frequency": value.freqstr}
    if isinstance(value, datetime.timedelta):
        return {"type": "duration", "seconds": value.total_seconds()}
    return None


def _get_distribution_families() -> dict[str, stats.rv_continuous | stats.rv_discrete]:
    """Return the univariate distributions of ``scipy.stats``, by name."""
    bases = stats.rv_continuous, stats.rv_discrete
    return {name: family for name, family in vars(stats).items() if isinstance(family, bases)}


def _get_stored_names(cls: type) -> tuple[str | None, Mapping[str, str]]:
    """Return the name of `cls` in a model file, and a map of its attributes to their stored names.

    The map has only the attributes that are saved other than by a trailing underscore. The class
    name is None for a subclass that declares none, which cannot be saved.
    """
    if issubclass(cls, Stored):
        return cls.stored_as, {**cls.stored_state, **STORED_SETTINGS}
    return cls.__name__, STORED_SETTINGS


def _is_fitted_attribute(name: str) -> bool:
    """Test whether `name` is public and ends in an underscore, by scikit-learn's convention."""
    return name[0] != "_" and name[-1] == "_"


def decode_value(node: Encoded, read_array: ArrayReader) -> Any:
    """Return the value that `ModelEncoder` encoded as `node`.

    ``read_array(index)`` returns the bytes of a raw array.
    """
    if isinstance(node, list):
        return [decode_value(item, read_array) for item in node]
    if not isinstance(node, dict):
        return node

    def decode_field(name: str) -> Any:
        return decode_value(node[name], read_array)

    match node["type"]:
        case "float":
            return float(node["value"])
        case "NA":
            return pd.NA
        case "NaT":
            return pd.NaT
        case type_name if type_name in _ISO_TYPES:
            _, parse_iso = _ISO_TYPES[type_name]
            return parse_iso(node["value"])
        case "period":
            return pd.Period(ordinal=node["ordinal"], freq=node["frequency"])
        case "duration":
            return datetime.timedelta(seconds=node["seconds"])
        case "tuple":
            return tuple(decode_field("items"))
        case "dict":
            return dict(decode_field("items"))
        case "array":
            if not _RAW_DTYPE.fullmatch(node["dtype"]):
                raise ValueError(f"{node['dtype']!r} is not a numeric dtype")
            flat = np.frombuffer(read_array(node["entry"]), node["dtype"])
            return flat.reshape(node["shape"]).copy()
        case "strings":
            return np.array(decode_field("items"), str).reshape(node["shape"])
        case "objects":
            return np.fromiter(decode_field("items"), object).reshape(node["shape"])
        case "masked":
            return np.ma.MaskedArray(decode_field("data"), decode_field("mask"))
        case "sparse":
            matrix = sparse.csr_array(tuple(decode_field("parts")), tuple(node["shape"]))
            matrix.check_format(full_check=True)
            return sparse.csr_matrix(matrix) if node.get("matrix") else matrix
        case "spline":
            knots, coefficients, degree, extrapolate = decode_field("arguments")
            coefficients = np.moveaxis(coefficients, 0, node["axis"])
            return interpolate.BSpline(knots, coefficients, degree, extrapolate, node["axis"])
        case "distribution":
            family = _get_distribution_families()[node["name"]]
            return family(*decode_field("args"), **decode_field("kwargs"))
        case "metadata request":
            return build_metadata_request(node["owner"], decode_field("aliases"))
        case "random state":
            random_state = np.random.RandomState()
            random_state.set_state(decode_field("state"))
            return random_state
        case "index":
            return pd.Index(decode_field("items"), object if node["untyped"] else None)
        case "skops":
            archive = decode_field("archive").tobytes()
            return sklearn_objects.load_object(archive, decode_field("parts"))
        case "object":
            return _decode_object(node, read_array)
    if node["type"] not in RECORD_TYPES:
        raise UnknownNameError(f"the type of value {node['type']!r:.60}")
    cls, stored_names = RECORD_TYPES[node["type"]]
    # A record may have gained fields at its end, which then have defaults.
    return cls(*map(decode_field, itertools.takewhile(node.__contains__, stored_names)))


def _decode_object(node: Node, read_array: ArrayReader) -> object:
    """Construct a registered class from the parameters in `node`, and restore its fitted state.

    ``read_array(index)`` returns the bytes of a raw array.
    """
    cls = get_stored_classes().get(node["class"])
    if cls is None:
        raise UnknownNameError(f"the class {node['class']!r:.60}")
    if unknown := node["parameters"].keys() - inspect.signature(cls).parameters.keys():
        raise UnknownNameError(f"the parameter {min(unknown)!r:.60} of {cls.__name__}")
    parameters = {name: decode_value(item, read_array) for name, item in node["parameters"].items()}
    instance = cls(**parameters)
    _, stored_names = _get_stored_names(cls)
    private_attributes = {stored_name: name for name, stored_name in stored_names.items()}
    for key, item in node["state"].items():
        if key not in private_attributes and not _is_fitted_attribute(key):
            raise ValueError(f"{key!r} is not a fitted attribute")
        instance.__dict__[private_attributes.get(key, key)] = decode_value(item, read_array)
    if isinstance(instance, KernelSearchCV) and node["state"]:
        instance.scorer_ = get_named_scorers(check_scoring(instance.estimator, instance.scoring))
    if isinstance(instance, Estimator):
        mark_fitted(instance)
    return instance
