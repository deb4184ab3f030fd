"""How a class declares its name, and those of its attributes, in model files."""

from abc import ABCMeta
from collections.abc import Mapping
from typing import Any, ClassVar

#: The classes that a model file may name.
STORED_CLASSES: dict[str, Any] = {}


def declare_stored_names(cls: Any, stored_as: str | None) -> None:
    """Register `cls` under `stored_as`, its name in model files, unless that is None.

    Also merge its bases' ``stored_state``, the map from attribute names to their names in a file.
    Raise TypeError if a class of another module has the same `stored_as`.
    """
    mappings = (vars(base).get("stored_state", {}) for base in reversed(cls.__mro__))
    cls.stored_as = stored_as
    cls.stored_state = {name: stored for mapping in mappings for name, stored in mapping.items()}
    if stored_as is not None:
        if STORED_CLASSES.get(stored_as, cls).__module__ != cls.__module__:
            raise TypeError(f"{STORED_CLASSES[stored_as]} is already stored as {stored_as!r}.")
        STORED_CLASSES[stored_as] = cls


class Stored(metaclass=ABCMeta):  # noqa: B024, the metaclass is for `Stored.register`
    """A class that is saved as its constructor's parameters and its fitted attributes.

    ``class Ridge(Stored, stored_as="Ridge")`` makes it known to `save` and `load`. That name is
    part of the file format, and stays if the class is renamed. A subclass does not inherit it.
    `Estimator` has the same interface, and is registered as a virtual subclass.
    """

    stored_as: ClassVar[str | None] = None
    #: Attributes that are stored under other names. Those that end in an underscore need no entry.
    stored_state: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls, stored_as: str | None = None, **options: Any) -> None:
        """Register the subclass under `stored_as`, its name in model files, unless that is None."""
        super().__init_subclass__(**options)
        declare_stored_names(cls, stored_as)
