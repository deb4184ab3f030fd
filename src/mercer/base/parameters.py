"""How an estimator declares its parameters, their constraints, and its capabilities."""

import typing
from dataclasses import dataclass, fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from mercer.scikit_learn import Interval, StrOptions

# The types of parameters. `Annotated` adds scikit-learn's constraints, of which one must hold.
type Finite = Annotated[float, Interval(Real, None, None, closed="neither")]
type Positive = Annotated[float, Interval(Real, 0, None, closed="neither")]
type PositiveOrInfinite = Annotated[float, Interval(Real, 0, np.inf, closed="right")]
type NonNegative = Annotated[float, Interval(Real, 0, None, closed="left")]
type PositiveFraction = Annotated[float, Interval(Real, 0, 1, closed="right")]
type Integer = Annotated[int, Integral]
type Count = Annotated[int, Interval(Integral, 1, None, closed="left")]
type NumericArray = Annotated[ArrayLike, "array-like"]
type Verbose = Annotated[bool, "verbose"]
type Seed = Annotated[int | np.random.RandomState | None, "random_state"]
type ClassWeight = dict[Any, float] | Literal["balanced"] | None

#: The content of y: nothing, class labels, one or several numeric targets, or a second view.
type TargetType = Literal["none", "classes", "number", "numbers", "samples"]
#: The parameters that a search with no grid fixes, and the initial value of its penalty, by name.
type SearchStart = tuple[dict[str, float], dict[str, float]]


@dataclass(frozen=True)
class Capabilities:
    """The properties of an estimator that validation, searches and the command line depend on.

    Attributes
    ----------
    target : {"none", "classes", "number", "numbers", "samples"}
        The content of y. Classes reach ``_fit`` as the codes 0, 1 and so on. Samples are not
        validated.
    min_samples : int
        The minimum number of training samples.
    on_dask : bool
        Whether ``_fit`` accepts a `DaskDataset`, given an approximation.
    penalty : {"C", "alpha", "nu"}, optional
        The parameter that a search with no grid tunes.
    learns_kernel : bool
        Whether the estimator learns its own smoothness, so that there is nothing to search.
    predicts_std : bool
        Whether ``predict`` accepts ``return_std``.
    takes_tables : bool
        Whether X may hold missing values and columns of any type. A data frame then reaches
        ``_fit`` as a pandas frame.
    max_exact_rows : int
        The number of rows above which the command line approximates, because an exact fit would
        take minutes.
    command_name : str, optional
        The estimator's name for ``mercer fit --model``.
    """

    target: TargetType = "none"
    min_samples: int = 1
    on_dask: bool = False
    penalty: Literal["C", "alpha", "nu"] | None = None
    learns_kernel: bool = False
    predicts_std: bool = False
    takes_tables: bool = False
    max_exact_rows: int = 50_000
    command_name: str | None = None


def _derive_constraints(annotation: object) -> list[object]:
    """Translate a type `annotation` to a list of scikit-learn's parameter constraints."""
    if isinstance(annotation, typing.TypeAliasType):
        return _derive_constraints(annotation.__value__)
    origin: object = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is UnionType:
        return [constraint for member in arguments for constraint in _derive_constraints(member)]
    if origin is Annotated:
        return list(arguments[1:])
    if origin is Literal:
        return [StrOptions(set(arguments))]
    by_type: dict[object, object] = {bool: "boolean", NoneType: None, dict: dict}
    return [by_type.get(origin or annotation, object)]


@typing.dataclass_transform(eq_default=False)
def declare_parameters[T](cls: type[T]) -> type[T]:
    """Make the annotated fields of `cls` its parameters, which ``fit`` checks against their types.

    ``bool``, ``dict``, ``Literal`` and ``Annotated`` are checked. Any other type accepts any value.
    """
    decorated: Any = dataclass(repr=False, eq=False)(cls)
    derived = {field.name: _derive_constraints(field.type) for field in fields(decorated)}
    declared = vars(decorated).get("_parameter_constraints", {})
    decorated._parameter_constraints = derived | declared  # noqa: SLF001
    # Without their constraints, the annotations are readable in help().
    decorated.__init__.__annotations__ = typing.get_type_hints(decorated.__init__)
    return cls
