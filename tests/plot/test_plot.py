import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from mercer import SVC, SVR, AutoKernelRegressor, OneClassSVM, SmoothingSpline, plot


@pytest.fixture
def ax():
    return Figure().subplots()


def get_collection(ax, label):
    return next(collection for collection in ax.collections if collection.get_label() == label)


def test_decision_boundary_draws_margins_and_support_vectors(ax):
    X = pd.DataFrame({"$a^$": [-2.0, -1, 1, 2], "b": [1.0, 0, 0, -1]})
    y = ["_no", "_no", "$x_$", "$x_$"]
    plot.decision_boundary(SVC(100, kernel="linear").fit(X, y), X, y, ax=ax)
    lines = [
        path.vertices[:, 0] for collection in ax.collections[1:3] for path in collection.get_paths()
    ]
    np.testing.assert_allclose(sorted(np.median(x) for x in lines), [-1, 0, 1], atol=1e-6)
    assert sorted(get_collection(ax, "support vectors").get_offsets()[:, 0]) == [-1, 1]
    ax.figure.draw_without_rendering()  # the labels are not valid mathtext
    assert len(ax.get_legend().texts) == 3


def test_decision_boundary_draws_the_epsilon_tube(ax, rng):
    X = rng.normal(size=(40, 1))
    plot.decision_boundary(SVR(epsilon=0.3).fit(X, X[:, 0]), X, X[:, 0], ax=ax)
    x, y = get_collection(ax, "ε-tube").get_paths()[0].vertices.T
    assert np.ptp(y[x == x[9]]) == pytest.approx(0.6)


def test_decision_boundary_accepts_any_class_count_but_only_two_features(ax, wine):
    X, y = wine
    plot.decision_boundary(SVC().fit(X[:, :2], y), X[:, :2], y, ax=ax)
    assert [text.get_text() for text in ax.get_legend().texts] == [*"012", "support vectors"]
    assert plot.decision_boundary(OneClassSVM().fit(X[:, :2]), X[:, :2], ax=ax) is ax
    with pytest.raises(ValueError, match="X has 13"):
        plot.decision_boundary(SVC().fit(X, y), X, ax=ax)


def test_curve_draws_the_uncertainty_band(ax, rng):
    x = np.linspace(0, 1, 30)
    y = rng.normal(size=30)
    spline = SmoothingSpline(df=4).fit(x, y)
    plot.curve(spline, x, y, ax=ax)
    band_x, band_y = get_collection(ax, "95% band").get_paths()[0].vertices.T
    assert np.ptp(band_y[band_x == 1]) == pytest.approx(
        3.92 * spline.predict([1], True)[1][0], rel=1e-3
    )


def test_gram_spectrum_and_embedding_show_their_input(ax):
    plot.gram(np.diag([1.0, 2, 3]), ["b", "a", "b"], ax=ax)
    assert list(ax.images[0].get_array().diagonal()) == [2, 1, 3]
    assert plot.spectrum([1e3, 1], ax=Figure().subplots()).get_yscale() == "log"
    annotated_ax = plot.embedding(np.eye(2), names=["Ohio", "Iowa"], ax=Figure().subplots())
    assert [(text.get_text(), text.xy) for text in annotated_ax.texts] == [
        ("Ohio", (1, 0)),
        ("Iowa", (0, 1)),
    ]


def test_importances_and_effects_recover_the_true_function(ax, rng):
    X = pd.DataFrame(
        {"noise": rng.random(90), "$x_$": rng.random(90), "c": rng.choice(["$a_$", "b"], 90)}
    )
    model = AutoKernelRegressor().fit(X, 6 * X["$x_$"] + (X.c == "b"))
    plot.importances(model, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()][1:] == ["c", "noise"]
    figure = Figure()
    line, levels = (panel.lines[0] for panel in plot.effects(model, figure=figure))
    assert np.polyfit(*line.get_data(), 1)[0] == pytest.approx(6, abs=0.1)
    assert np.diff(levels.get_ydata())[0] == pytest.approx(1, abs=0.1)
    figure.draw_without_rendering()  # the labels are not valid mathtext
    with pytest.raises(ValueError, match="but got a SVC"):
        plot.importances(SVC())


def test_reliability_plots_observed_frequencies(ax):
    plot.reliability([0.1] * 10 + [0.8] * 4, [True] + [False] * 9 + [True, False] * 2, ax=ax)
    assert np.allclose(ax.lines[1].get_xydata(), [[0.1, 0.1], [0.8, 0.5]])
