"""The same values give the same predictions in any dtype, container or column order."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mercer
from mercer import tables
from mercer.tables import Reading, TableModel

N_ROWS = 60
RIDGE_PARAMETERS = {"alpha": 1e-3, "gamma": 0.05}


def make_table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "flag": np.array(rng.random(N_ROWS) < 0.5, object),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(90, size=N_ROWS), "D"),
            "zone": rng.choice(["007", "012", "130"], N_ROWS),
            "size": rng.integers(1, 400, N_ROWS) / 8,
            "town": rng.choice(["Ayr", "Ely", "Rye"], N_ROWS),
        }
    )
    y = 3 * X["flag"].astype(float) + X["day"].dt.day_of_year / 20 + X["size"] / 10
    y += 2 * (X["zone"] == "007") - 2 * (X["town"] == "Ely")
    return X.assign(day=X["day"].dt.strftime("%Y%m%d")), y


X, y = make_table()
DATES = pd.to_datetime(X["day"])
COLUMN_VARIANTS = {
    "flag": [
        X["flag"].astype(dtype) for dtype in (object, bool, "boolean", int, float, str, "category")
    ]
    + [X["flag"].astype(int).astype(str)],
    "day": [X["day"].astype(dtype) for dtype in (str, int, "Int64", float, "category")]
    + [DATES, DATES.dt.date, DATES.dt.tz_localize("UTC"), DATES.dt.strftime("%Y-%m-%d")],
    "zone": [X["zone"].astype(dtype) for dtype in (str, object, int, float, "category")],
    "size": [
        X["size"].astype(dtype) for dtype in (float, "float32", "Float64", object, str, "category")
    ],
    "town": [X["town"].astype(dtype) for dtype in (str, object, "category")]
    + [X["town"].str.upper()],
}


def convert_to_polars(frame):
    return pytest.importorskip("polars").from_arrow(pa.table(frame))


LABELED_CONTAINERS = [pd.DataFrame, pa.table]
UNLABELED_CONTAINERS = [
    lambda frame: frame.to_numpy(object),
    lambda frame: frame.to_numpy(object).tolist(),
]


@pytest.fixture(scope="module")
def models():
    fitted = {
        "learned": mercer.AutoKernelRegressor().fit(X, y),
        "table": TableModel("y", parameters=RIDGE_PARAMETERS).fit(X.assign(y=y)),
    }
    return {name: (model, np.ravel(model.predict(X))) for name, model in fitted.items()}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("model_name", ["learned", "table"])
@given(
    variant_indices=st.tuples(
        *(st.integers(0, len(variants) - 1) for variants in COLUMN_VARIANTS.values())
    ),
    order=st.permutations(list(COLUMN_VARIANTS)),
    container=st.sampled_from([*LABELED_CONTAINERS, convert_to_polars, *UNLABELED_CONTAINERS]),
    start=st.integers(0, N_ROWS - 1),
)
def test_same_values_give_same_predictions(
    models, model_name, variant_indices, order, container, start
):
    model, expected = models[model_name]
    columns = zip(COLUMN_VARIANTS.items(), variant_indices, strict=True)
    frame = pd.DataFrame({name: variants[index] for (name, variants), index in columns})[start:]
    frame = frame.reset_index(drop=True)
    if model_name == "table":
        container = pd.DataFrame
    converted = container(frame if container in UNLABELED_CONTAINERS else frame[order])
    np.testing.assert_allclose(np.ravel(model.predict(converted)), expected[start:], rtol=1e-9)


@pytest.mark.parametrize("model_name", ["learned", "table"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("town", X["town"].astype("category").cat.codes),
        ("town", None),
        ("size", np.nan),
        ("size", "n/a"),
        ("size", X["town"]),
        ("day", DATES.astype("int64")),
        ("day", 43860 + np.arange(N_ROWS)),
        ("flag", X["flag"].map({True: "on", False: "off"})),
    ],
)
def test_mismatched_values_raise_with_column_name(models, model_name, name, values):
    with pytest.raises(ValueError, match=f"Column '{name}'"):
        models[model_name][0].predict(X.assign(**{name: values}))


@pytest.mark.parametrize("model_name", ["learned", "table"])
def test_new_levels_and_missing_values_can_be_predicted(models, model_name):
    model = models[model_name][0]
    with pytest.warns(UserWarning, match="Column 'town' has only levels"):
        new_town = np.ravel(model.predict(X.assign(town="York")))
    np.testing.assert_allclose(np.ravel(model.predict(X[:3].assign(town="Hull"))), new_town[:3])
    with tables.skip_column_checks():
        without_size = np.ravel(model.predict(X.assign(size=np.nan)))
    last_has_size = X.assign(size=X["size"].where(X.index == N_ROWS - 1))
    np.testing.assert_allclose(np.ravel(model.predict(last_has_size))[:-1], without_size[:-1])


@pytest.mark.parametrize("model_type", [mercer.AutoKernelRegressor, mercer.KernelRidge])
def test_integer_column_labels_are_matched(model_type, rng, tmp_path):
    frame = pd.DataFrame(rng.normal(size=(30, 3)), columns=[10, 20, 30])
    mercer.save(model_type().fit(frame, frame[10]), tmp_path / "model")
    model = mercer.load(tmp_path / "model")
    expected = model.predict(frame.to_numpy())
    np.testing.assert_array_equal(model.predict(frame[[30, 10, 20]]), expected)
    if model_type is mercer.AutoKernelRegressor:
        with pytest.raises(ValueError, match=r"lacks the columns \['30'\].*\['40'\]"):
            model.predict(frame.rename(columns={30: 40}))


def test_one_row_with_a_number_for_a_date_raises(models):
    with pytest.raises(ValueError, match="Column 'day' held dates"):
        models["learned"][0].predict(X[:1].assign(day=43860))


def test_conventions_of_the_fit_apply_to_a_row_that_shows_none():
    days = pd.date_range("2024-01-01", periods=30, freq="2D")
    masses = 1000 + 12.5 * np.arange(30) ** 2
    mass_strings = [f"{mass:_.1f}".replace(".", ",").replace("_", ".") + " kg" for mass in masses]
    table = pd.DataFrame(
        {"day": days.strftime("%d/%m/%Y"), "mass": mass_strings, "y": np.sin(masses)}
    )
    model = TableModel("y", parameters=RIDGE_PARAMETERS).fit(table)
    typed = model.typed(pd.DataFrame({"day": ["03/01/1970"], "mass": ["1.200 kg"]}))
    assert typed.to_numpy().tolist() == [[2, 1200]]
    with pytest.raises(ValueError, match="'mass' has the unit 'lb', but had 'kg'"):
        model.predict(pd.DataFrame({"day": ["03/01/1970"], "mass": ["12 lb"]}))


def read_dates(strings, **options):
    days = Reading(**options).typed(pd.DataFrame({"at": strings}), {"at": "date"})["at"]
    return pd.to_datetime(days, unit="D").tolist()


@pytest.mark.parametrize(
    "timestamps",
    [
        pd.date_range("2024-07-20", periods=196, freq="6h"),
        pd.date_range("2024-07-01", periods=31),
        pd.date_range("2021-01-01", periods=48, freq="MS"),
        pd.date_range("1999-12-01", periods=60),
    ],
)
def test_year_first_dates_name_the_option(timestamps):
    strings = timestamps.strftime("%y/%m/%d %H:%M")
    with pytest.raises(ValueError, match="in row 0 may have the year first") as exc_info:
        read_dates(strings)
    assert "--yearfirst" in exc_info.value.command_line_message
    assert read_dates(strings, yearfirst=True) == timestamps.tolist()


@pytest.mark.parametrize("frequency", ["6h", "W", "ME"])
def test_day_first_dates_with_short_years_need_no_option(frequency):
    timestamps = pd.date_range("2018-07-20", periods=100, freq=frequency)
    assert read_dates(timestamps.strftime("%d/%m/%y %H:%M")) == timestamps.tolist()


@pytest.mark.parametrize("model_type", [mercer.SVC, mercer.AutoKernelClassifier])
@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(["a", "b", pd.NA] * 4, dtype="string"),
        pd.Series([True, False, pd.NA] * 4, dtype="boolean"),
        pd.Series(["a", "b", None] * 4, dtype="category"),
        ["a", "b", pd.NA] * 4,
        ["a", "b", np.nan] * 4,
    ],
)
def test_missing_labels_raise_the_same_error_in_any_dtype(model_type, labels, rng):
    with pytest.raises(ValueError, match="y has missing labels"):
        model_type().fit(rng.normal(size=(12, 2)), labels)
