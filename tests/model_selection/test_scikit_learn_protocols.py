"""Metadata routing, callbacks, default parameters and column names behave as in scikit-learn."""

from collections import Counter

import numpy as np
import pytest
import sklearn
from sklearn import svm
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mercer as m
from tests.oracles import assert_close

SEARCH_CLASSES = m.KernelSearchCV, GridSearchCV


@pytest.fixture
def samples(rng):
    X = rng.normal(size=(60, 3))
    return X, (X[:, 0] + rng.normal(size=60) > 0) * 1


@pytest.mark.parametrize("names", [[], ["sample_weight"], ["groups"], ["groups", "sample_weight"]])
def test_routed_metadata_gives_the_scores_of_grid_search(names, samples, rng):
    metadata = {"sample_weight": rng.uniform(0.1, 5, 60), "groups": np.arange(60) % 6}
    metadata = {name: metadata[name] for name in names}
    cv = GroupKFold(3) if "groups" in names else 3
    with sklearn.config_context(enable_metadata_routing=True):
        model = m.SVR(tol=1e-9).set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=True)
        searches = [search(model, {"C": [0.1, 1]}, cv=cv) for search in SEARCH_CLASSES]
        scores = [cross_validate(s, *samples, cv=2, params=metadata) for s in searches]
        results = [search.fit(*samples, **metadata).cv_results_ for search in searches]
    assert_close(results[0]["mean_test_score"], results[1]["mean_test_score"], 1e-6)
    assert_close(scores[0]["test_score"], scores[1]["test_score"], 1e-6)


def test_a_pipeline_is_scored_with_the_weights_of_its_fit(samples, rng):
    weights = rng.uniform(0.1, 5, 60)
    model = m.SVR(tol=1e-9)
    expected = GridSearchCV(model, {"C": [1]}).fit(*samples, sample_weight=weights).best_score_
    search = m.KernelSearchCV(make_pipeline(model), {"svr__C": [1]})
    assert_close(search.fit(*samples, sample_weight=weights).best_score_, expected, 1e-6)


def test_a_scorer_that_drops_the_weights_warns(samples):
    scorer = make_scorer(lambda y_true, y_pred: accuracy_score(y_true, y_pred))
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        m.KernelSearchCV(m.SVC(), {"C": [1]}, scoring=scorer).fit(*samples, sample_weight=[2] * 60)


def test_an_overridden_score_method_is_used(samples):
    class ScoredByPenalty(m.SVC):
        def score(self, X, y):
            return self.C

    assert m.KernelSearchCV(ScoredByPenalty(), {"C": [1, 7]}).fit(*samples).best_score_ == 7


def create_recorder(events):
    callback = pytest.importorskip("sklearn.callback")

    class Recorder(callback.FitCallback):
        def setup(self, estimator, context):
            events.append(("setup",))

        def teardown(self, estimator, context):
            events.append(("teardown",))

        def on_fit_task_begin(self, estimator, context, *, X=None):
            n_rows = None if context.task_name == "search" else len(X)
            events.append((context.task_name, context.task_id, context.max_subtasks, n_rows))

        def on_fit_task_end(self, estimator, context):
            events.append(("end", context.task_name, context.task_id))

    return Recorder()


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("on_pipeline", [False, True])
def test_callbacks_get_the_events_of_grid_search(on_pipeline, routing, samples):
    counts = []
    for search_class in SEARCH_CLASSES:
        events = []
        recorder = create_recorder(events)
        pipeline = make_pipeline(StandardScaler(), m.SVC())
        search = search_class(pipeline, {"svc__C": [1, 2]}, cv=3)
        (pipeline if on_pipeline else search).set_callbacks(recorder)
        with sklearn.config_context(enable_metadata_routing=routing):
            search.fit(*samples)
        counts.append(Counter(events))
    if on_pipeline:  # compare task names: GridSearchCV renumbers the pipeline's root task
        counts = [Counter(event[:1] for event in count.elements()) for count in counts]
    assert counts[0] == counts[1]
    assert counts[0].total() >= 20


@pytest.mark.filterwarnings("ignore:The auto-propagated callbacks")
@pytest.mark.parametrize("grid", [None, {"svc__C": [1, 2]}])
def test_a_progress_bar_reaches_100_percent(grid, samples, capsys):
    callback = pytest.importorskip("sklearn.callback")
    pytest.importorskip("rich")
    search = m.KernelSearchCV(make_pipeline(StandardScaler(), m.SVC()), grid, cv=2)
    search.set_callbacks(callback.ProgressBar()).fit(*samples)
    first_line = capsys.readouterr().out.strip().splitlines()[0]
    assert "KernelSearchCV" in first_line
    assert "100%" in first_line


@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
def test_the_default_parameters_of_scikit_learn_are_accepted(name, samples):
    sklearn_model = getattr(svm, name)(gamma=0.3, tol=1e-8)
    model = getattr(m, name)(**sklearn_model.get_params()).fit(*samples)
    assert not hasattr(model, "predict_proba")
    X = samples[0]
    assert_close(model.decision_function(X), sklearn_model.fit(*samples).decision_function(X), 1e-4)


def test_column_names_are_checked_in_any_frame(frame_class, samples):
    X, y = samples
    model = m.SVR().fit(frame_class({"a": X[:, 0], "b": X[:, 1]}), y)
    assert model.feature_names_in_.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame_class({"b": X[:, 1], "a": X[:, 0]}))
