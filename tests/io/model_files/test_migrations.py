"""Upgrading the manifests of older model files."""

import json
import zipfile

import pandas as pd

import mercer
from mercer.io.model_files import migrations
from mercer.kernels import RBF, Linear
from mercer.tables import Reading, TableModel
from tests.oracles import assert_close

#: The parameters and attributes of each class that format version 1 lacks.
ADDED_SINCE_VERSION_1 = {
    "TableEncoder": ["schema_", "caseless_", "vectors_", "features_"],
    "TableModel": [
        *("kinds", "group", "time", "notes_", "leaks_", "missing_cells_"),
        *("schema_", "conventions_", "n_duplicates_", "linear_", "claims_"),
    ],
}


def test_migrations_run_in_order_from_the_files_version(tmp_path, monkeypatch):
    def make_migration(update_gamma):
        def migrate_gamma(manifest):
            for record in migrations.find_objects(manifest["model"], "RBF"):
                record["parameters"]["gamma"] = update_gamma(record["parameters"]["gamma"])

        return migrate_gamma

    model = mercer.SVC(kernel=Linear() + RBF(gamma=1.0))
    first_version = migrations.get_current_version()
    for index, update_gamma in enumerate([lambda gamma: gamma + 1, lambda gamma: gamma * 10]):
        mercer.save(model, tmp_path / str(index))
        extended = [*migrations.MIGRATIONS, make_migration(update_gamma)]
        monkeypatch.setattr(migrations, "MIGRATIONS", extended)
    mercer.save(model, tmp_path / "2")
    for index, gamma in enumerate([20.0, 10.0, 1.0]):
        with zipfile.ZipFile(tmp_path / str(index)) as archive:
            assert json.loads(archive.read("manifest.json"))["version"] == first_version + index
        assert repr(mercer.load(tmp_path / str(index)).kernel) == repr(Linear() + RBF(gamma=gamma))


def downgrade_to_version_1(source_path, target_path):
    """Copy the file of a `TableModel`, without what later versions have added."""
    with zipfile.ZipFile(source_path) as source, zipfile.ZipFile(target_path, "w") as target:
        manifest = json.loads(source.read("manifest.json")) | {"version": 1}
        for class_name, added_names in ADDED_SINCE_VERSION_1.items():
            for record in migrations.find_objects(manifest, class_name):
                for name in added_names:
                    record["state"].pop(name, None)
                    record["parameters"].pop(name, None)
        for name in source.namelist():
            data = json.dumps(manifest) if name == "manifest.json" else source.read(name)
            target.writestr(name, data)


def test_table_model_of_version_1_keeps_its_matching_rules(tmp_path, rng):
    dna = ["".join(rng.choice(list("acgt"), 20)) + "1" for _ in range(30)]
    table = pd.DataFrame(
        {"dna": dna, "c": ["", "3", "b"] * 10, "x": rng.normal(size=30).astype(str)}
    )
    model = TableModel("y", kinds={"dna": "sequence"}, parameters={"alpha": 1, "gamma": 1})
    model.fit(table.assign(y=rng.normal(size=30)), Reading(missing=["-99"]))
    mercer.save(model, tmp_path / "current")
    downgrade_to_version_1(tmp_path / "current", tmp_path / "old")
    migrated = mercer.load(tmp_path / "old")
    assert vars(migrated).keys() == vars(model).keys()
    mercer.save(migrated, tmp_path / "resaved")
    values = {"dna": [dna[0].upper()] * 3, "c": ["n/a", "3.0", "3"], "x": ["-99", "-99.0", "1"]}
    equivalents = {
        "dna": [dna[0]] * 3,
        "c": ["unseen", "unseen", "3"],
        "x": ["", "-99.00000000001", "1"],
    }
    expected = model.predict(pd.DataFrame(equivalents))
    for loaded in (migrated, mercer.load(tmp_path / "resaved")):
        assert_close(loaded.predict(pd.DataFrame(values)), expected, 1e-9)
