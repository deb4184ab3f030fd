"""Upgrading the manifest of an older model file, before any object is built from it.

A migration is a plain function that changes the manifest's JSON in place, from one format version
to the next. To change what is stored, append one to `MIGRATIONS`: that raises the version.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mercer.columns.levels import list_equivalent_spellings, normalize_spelling

#: A JSON object of the manifest: the manifest itself, or a stored value.
type Record = dict[str, Any]
Manifest = dict[str, Any]


def _walk_records(node: object) -> Iterator[Record]:
    """Yield every JSON object in `node`, inner ones first."""
    if isinstance(node, list | dict):
        for item in list(node.values() if isinstance(node, dict) else node):
            yield from _walk_records(item)
    if isinstance(node, dict):
        yield node


def find_records(node: object, record_type: str) -> Iterator[Record]:
    """Yield the stored values of `record_type` at any depth in `node`, inner ones first."""
    return (record for record in _walk_records(node) if record.get("type") == record_type)


def find_objects(node: object, class_name: str) -> Iterator[Record]:
    """Yield the stored instances of `class_name` at any depth in `node`, inner ones first."""
    return (record for record in find_records(node, "object") if record.get("class") == class_name)


def _find_fitted(manifest: Manifest, class_name: str) -> Iterator[Record]:
    """Yield the stored instances of `class_name` in `manifest` that have fitted state."""
    return (record for record in find_objects(manifest["model"], class_name) if record["state"])


def _encode_dict(items: Iterable[tuple[object, object]] = ()) -> Record:
    """Return the stored form of a dict with the already encoded `items`."""
    return {"type": "dict", "items": [list(item) for item in items]}


def _encode_levels(levels: list[str], aliases: Iterable[tuple[str, str]] = ()) -> Record:
    """Return the JSON form of a category's `levels` and its (spelling, level) `aliases`."""
    return {"type": "tuple", "items": [levels, _encode_dict(aliases)]}


def _migrate_to_version_2(manifest: Manifest) -> None:
    """Upgrade `manifest` from format version 1 to 2, in place, preserving its predictions.

    Version 1 matched categories and missing values as written, and sequences in any case.
    """
    for encoder in _find_fitted(manifest, "TableEncoder"):
        column_types = encoder["parameters"]["kinds"]["items"]
        encoder["state"].update(
            caseless_=[name for name, column_type in column_types if column_type == "sequence"],
            merges_levels_=False,
            vectors_=_encode_dict(),
            features_=_encode_dict(),
        )
    for model in _find_fitted(manifest, "TableModel"):
        state = model["state"]
        state.update(missing_text_=state["missing_"], missing_=[])
        state.update(notes_=[], leaks_=[], missing_cells_=_encode_dict())


def _upgrade_schemas(manifest: Manifest) -> None:
    """Add `levels` and `profiles` (column statistics) to each version 2 schema in `manifest`.

    Version 2 had neither aliases for levels nor statistics. It also split text only at spaces, and
    read 20200130 in a column of dates as days. Those are rules for unboundedly many values, which
    no stored table can express. So `Schema` keeps both, and applies them when its profiles are
    None.
    """
    for schema in find_records(manifest["model"], "schema"):
        labels = schema["names"] or map(str, range(schema["width"]))
        schema["levels"] = _encode_dict(
            (label, _encode_levels([]))
            for label, column_type in zip(labels, schema["kinds"], strict=False)
            if column_type == "category"
        )
        schema["profiles"] = None


def _add_encoder_schemas(manifest: Manifest) -> None:
    """Add a schema to each version 2 `TableEncoder` in `manifest`, in place.

    It replaces the flag for version 1's matching of levels, in which "3.0" was not the level "3",
    nor "n/a" the level "". Each such spelling becomes its own alias, which exempts it from
    normalization.
    """
    for encoder in _find_fitted(manifest, "TableEncoder"):
        state = encoder["state"]
        column_types = {str(name): value for name, value in encoder["parameters"]["kinds"]["items"]}
        labels = [label for label, column_type in column_types.items() if column_type == "category"]
        is_normalized = state.pop("merges_levels_")
        encoded_levels = []
        for label, levels in zip(labels, state["levels_"], strict=True):
            spellings = [] if is_normalized else list_equivalent_spellings(levels)
            aliases = {name: name for name in spellings if normalize_spelling(name) != name}
            encoded_levels.append((label, _encode_levels(levels, aliases.items())))
        state["schema_"] = {
            "type": "schema",
            "width": len(column_types),
            "names": list(column_types),
            "kinds": list(column_types.values()),
            "shown": _encode_dict(),
            "levels": _encode_dict(encoded_levels),
            "profiles": None,
        }


def _add_table_conventions(manifest: Manifest) -> None:
    """Add `conventions_` and other new attributes to each version 2 `TableModel` in `manifest`.

    Version 2 read two-digit years last, and checked no column. Its `missing_text_` held version 1's
    missing values, which match only as written. They cannot join `missing_`, where "-99" also
    matches "-99.0" and a category's level, without changing the predictions. So they become a
    parsing setting of each column, which `RawColumn` applies.
    """
    for model in _find_fitted(manifest, "TableModel"):
        state = model["state"]
        names = [name for name, _ in state["kinds_"]["items"]]
        conventions = {"yearfirst": _encode_dict((name, False) for name in names)}
        if literals := state.pop("missing_text_"):
            conventions["missing literals"] = _encode_dict((name, literals) for name in names)
        state.update(conventions_=_encode_dict(conventions.items()), schema_=None, n_duplicates_=0)
        state.setdefault("linear_", None)
        state.setdefault("claims_", None)


def _restructure_learned_models(manifest: Manifest) -> None:
    """Convert each learned-kernel model in `manifest` from version 2's layout, in place.

    Version 2 had one sum of terms, an identity link for numbers, and symmetric intervals.
    """
    for model in find_records(manifest["model"], "learned model"):
        n_outputs = model["mean"]["shape"][0]
        has_classes = model["link"] is not None
        model["likelihood"] = {
            "type": "likelihood",
            "name": "log_loss" if has_classes else "squared_error",
            "power": 0.0,
            "n_classes": max(n_outputs, 2) if has_classes else 0,
            "mean": model.pop("mean"),
            "scale": model.pop("scale"),
        }
        model["components"] = [{"type": "component", "terms": model.pop("terms"), "slope": 1.0}]
        intervals = model.pop("intervals")
        for target in intervals:
            table = {
                "type": "residual table",
                "residuals": target.pop("scores"),
                "probabilities": target.pop("shares"),
                "is_symmetric": True,
            }
            target.update(type="residual model", min_root=target.pop("least"), tables=[table])
        if intervals:
            model["uncertainty"] = {"type": "uncertainty", "new_rows": intervals}
    for regressor in _find_fitted(manifest, "AutoKernelRegressor"):
        regressor["state"]["outliers_"] = {"type": "objects", "shape": [0], "items": []}


#: The changes between versions 2 and 3. Existing schemas are upgraded before new ones are added.
_VERSION_3_STEPS: list[Callable[[Manifest], None]] = [
    _upgrade_schemas,
    _add_encoder_schemas,
    _add_table_conventions,
    _restructure_learned_models,
]


def _migrate_to_version_3(manifest: Manifest) -> None:
    """Upgrade `manifest` from format version 2 to 3, in place."""
    for step in _VERSION_3_STEPS:
        step(manifest)


#: The first leads from version 1 to version 2, and so on.
MIGRATIONS: list[Callable[[Manifest], None]] = [_migrate_to_version_2, _migrate_to_version_3]


def get_current_version() -> int:
    """Return the format version that `save` writes."""
    return len(MIGRATIONS) + 1


def migrate_manifest(manifest: Manifest) -> None:
    """Upgrade a `manifest` of any earlier version to the current version, in place."""
    for migration in MIGRATIONS[manifest["version"] - 1 :]:
        migration(manifest)
        manifest["version"] += 1
