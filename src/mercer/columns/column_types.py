"""The column types, which the public interface calls kinds. `inference` assigns them."""

from collections.abc import Mapping

#: Types that are parsed to floats: dates in days since 1970, and times in hours.
QUANTITY_TYPES = ("number", "date", "time")
#: Types that stay strings, for a string kernel.
STRING_TYPES = ("sequence", "text")
#: The types that a model uses. A column of any other type is dropped.
FEATURE_TYPES = (*QUANTITY_TYPES, "category", *STRING_TYPES, "vector", "sparse")


def select_features[Name](column_types: Mapping[Name, str]) -> dict[Name, str]:
    """Return the entries of `column_types` whose type a model uses."""
    return {
        name: column_type
        for name, column_type in column_types.items()
        if column_type in FEATURE_TYPES
    }
