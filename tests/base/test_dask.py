"""Fits on Dask collections, against the same fits in one process."""

import os
import threading

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mercer
from mercer.backends.dask import DaskDataset
from mercer.kernels import RBF, Linear, Matern, Mismatch
from tests.oracles import adapt_target

N_SAMPLES = 9000
UNEVEN_CHUNKS = (0, 3000, 1, 0, 4499, 1500, 0)
rng = np.random.default_rng(0)
X = rng.normal(size=(N_SAMPLES, 4)) * [1, 2, 1, 0.5] + [0, 5, 1e3, 0]
Y = np.sin(X[:, 0]) + (X[:, 1] - 5) * X[:, 3] + 0.3 * rng.normal(size=N_SAMPLES)
LABELS = np.array(["low", "mid", "top"])[np.digitize(Y, [-0.5, 0.5])]
WEIGHTS = rng.integers(0, 3, N_SAMPLES).astype(float)
WEIGHTS[-1500:] = 0
NYSTROEM = {"approximation": mercer.Nystroem(n_components=40), "random_state": 0}
FOURIER = {"approximation": mercer.RandomFourierFeatures(40), "random_state": 0}


@pytest.fixture(autouse=True)
def _synchronous_scheduler(request):
    with dask.config.set({} if "client" in request.fixturenames else {"scheduler": "sync"}):
        yield


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


def to_dask(A, chunks=UNEVEN_CHUNKS):
    """Return `A` as a Dask array whose row chunks are `chunks`."""
    return da.from_array(A, (chunks, *A.shape[1:]))


def compute_output(model, X=X[:300]):
    """Return the first of decision_function, transform and predict that `model` has, on `X`."""
    name = next(n for n in ("decision_function", "transform", "predict") if hasattr(model, n))
    return getattr(model, name)(X)


def assert_same_output(model, reference, X=X[:300]):
    expected = compute_output(reference, X)
    np.testing.assert_allclose(
        compute_output(model, X), expected, rtol=0, atol=1e-6 * abs(expected).max()
    )


CASES = [
    (mercer.KernelRidge(0.1, **NYSTROEM), Y),
    (mercer.KernelRidge([0.1, 3], fit_intercept=True, **FOURIER), np.c_[Y, Y**2]),
    (mercer.KernelRidge(kernel="linear", fit_intercept=True, **NYSTROEM), Y),
    (mercer.KernelRidge(kernel=RBF().on([0, 1]) * Matern().on([1, 3]), **NYSTROEM), Y),
    (mercer.LSSVR(10, **NYSTROEM), Y),
    (mercer.LSSVC(10, class_weight="balanced", **NYSTROEM), LABELS),
    (mercer.LSSVC(**FOURIER), Y > 0),
    (mercer.SVC(10, loss="squared_hinge", **NYSTROEM), Y > 0),
    (mercer.SVC(loss="squared_hinge", class_weight={"mid": 2}, **NYSTROEM), LABELS),
    (mercer.SVC(loss="squared_hinge", multiclass="ovr", **FOURIER), LABELS),
    (mercer.KernelLogisticRegression(10, **NYSTROEM), Y > 0),
    (mercer.KernelLogisticRegression(**NYSTROEM), LABELS),
    (mercer.KernelLogisticRegression(class_weight={"top": 0}, **NYSTROEM), LABELS),
    (mercer.KernelTweedieRegressor(1.5, alpha=1e-3, tol=1e-7, **NYSTROEM), np.maximum(Y, 0)),
]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("model", "y"), CASES, ids=lambda value: type(value).__name__)
def test_uneven_and_empty_partitions_match_local_fit(model, y, weighted):
    w = WEIGHTS if weighted else None
    dask_model = clone(model).fit(to_dask(X), to_dask(y, 2500), w)
    local_model = clone(model).fit(X, y, w)
    assert_same_output(dask_model, local_model)
    np.testing.assert_allclose(dask_model.intercept_, local_model.intercept_, rtol=1e-4, atol=1e-6)
    assert (
        not is_classifier(model)
        or (dask_model.predict(X) == local_model.predict(X)).mean() > 0.9995
    )


@pytest.mark.parametrize("options", [NYSTROEM, FOURIER, NYSTROEM | {"kernel": Linear()}])
def test_kernel_pca_matches_local_fit(options):
    dask_model = mercer.KernelPCA(5, **options)
    local_model = mercer.KernelPCA(5, **options)
    Z = dask_model.fit_transform(to_dask(X))
    np.testing.assert_allclose(Z.compute(), local_model.fit_transform(X), atol=1e-6)
    np.testing.assert_allclose(
        dask_model.explained_variance_ratio_, local_model.explained_variance_ratio_
    )
    with pytest.raises(ValueError, match="training rows"):
        dask_model.inverse_transform(Z[:1].compute())


@pytest.mark.parametrize("options", [NYSTROEM, FOURIER])
def test_low_rank_gaussian_process_matches_local_fit(options, monkeypatch):
    monkeypatch.setattr("mercer.gaussian_process.regressor_fit._MAX_LOW_RANK_LEARNING_ROWS", 300)
    model = mercer.GaussianProcessRegressor(**options)
    dask_model = clone(model).fit(to_dask(X), to_dask(Y))
    local_model = model.fit(X, Y)
    lazy = dask_model.predict(to_dask(X), return_std=True)
    np.testing.assert_allclose(
        dask.compute(*lazy), local_model.predict(X, return_std=True), atol=1e-6
    )
    assert dask_model.log_marginal_likelihood_value_ == pytest.approx(
        local_model.log_marginal_likelihood_value_
    )
    with pytest.raises(ValueError, match="return_std"):
        dask_model.predict(to_dask(X), return_cov=True)


def test_nystroem_matches_local_fit():
    model = mercer.Nystroem(n_components=20, random_state=0)
    assert_same_output(clone(model).fit(to_dask(X)), model.fit(X))


def test_filtered_data_frames_keep_their_names():
    table = pd.DataFrame(X, columns=list("abcd")).assign(
        label=LABELS, w=WEIGHTS, row=range(N_SAMPLES)
    )
    frame = dd.from_pandas(table, npartitions=5)
    frame = frame[frame.row > 4000]
    table = table[table.row > 4000]
    model = mercer.LSSVC(kernel=RBF().on(["a", "d"]), **NYSTROEM)
    dask_model = clone(model).fit(frame[list("abcd")], frame["label"], frame["w"])
    model.fit(table[list("abcd")], table["label"], table["w"])
    assert_same_output(dask_model, model, table[list("abcd")])
    assert (
        dask_model.predict(frame[list("abcd")]).compute() == model.predict(table.iloc[:, :4])
    ).all()
    score = model.score(table[list("abcd")], table["label"])
    assert dask_model.score(frame[list("abcd")], frame["label"]) == pytest.approx(score)
    with pytest.raises(ValueError, match="feature names"):
        dask_model.predict(frame[list("dcba")])


def test_sparse_blocks_and_strings_match_local_fit():
    S = np.where(X - X.mean(axis=0) > 0.5, X - X.mean(axis=0), 0)
    model = mercer.KernelRidge(**NYSTROEM)
    lazy = to_dask(S, 2000).map_blocks(sparse.csr_matrix)
    assert_same_output(clone(model).fit(lazy, Y), model.fit(S, Y), S[:100])
    words = pd.DataFrame({"s": ["".join(w) for w in rng.choice(list("acgt"), (200, 9))] + ["nnnn"]})
    model = mercer.KernelRidge(kernel=Mismatch(3, 1), **NYSTROEM)
    dask_model = clone(model).fit(dd.from_pandas(words, npartitions=3), Y[:201])
    assert_same_output(dask_model, model.fit(words, Y[:201]), words)


def test_only_centers_reach_the_client(monkeypatch):
    original_take = DaskDataset.take
    row_counts = []

    def take_and_count(self, index):
        block = original_take(self, index)
        row_counts.append(len(block.w))
        return block

    monkeypatch.setattr(DaskDataset, "take", take_and_count)
    uniform = mercer.Nystroem(n_components=40, centres="uniform")
    model = mercer.KernelRidge(approximation=uniform).fit(X, Y).fit(to_dask(X), to_dask(Y))
    assert max(row_counts) == 40
    assert model.kernel_.gamma == pytest.approx(1 / X.var(axis=0).sum(), rel=1e-12)
    assert not hasattr(model, "dual_coef_")


def test_dask_fit_survives_save_and_load(tmp_path):
    model = mercer.SVC(loss="squared_hinge", **NYSTROEM).fit(to_dask(X), to_dask(LABELS))
    mercer.save(model, tmp_path / "m")
    np.testing.assert_array_equal(
        compute_output(mercer.load(tmp_path / "m")), compute_output(model)
    )


@pytest.mark.parametrize(
    "model",
    [
        mercer.KernelRidge(),
        mercer.SVC(**NYSTROEM),
        mercer.SVR(**NYSTROEM),
        mercer.LSSVR([1, 10], **NYSTROEM),
        mercer.KernelRidgeCV(**NYSTROEM),
        mercer.KernelRidge(approximation=mercer.IncompleteCholesky()),
        mercer.KernelPCA(),
        mercer.KernelKMeans(),
        mercer.SmoothingSpline(),
        mercer.KernelSearchCV(mercer.SVR()),
        mercer.MKLRegressor(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_unsupported_fit_error_names_alternatives(model):
    with pytest.raises(ValueError, match=r"approximation=Nystroem.*\.compute\(\)"):
        model.fit(to_dask(X), to_dask(Y))


def test_functions_and_kernels_reject_collections():
    with pytest.raises(ValueError, match=r"\.compute\(\)"):
        mercer.mmd_test(to_dask(X), to_dask(X))
    with pytest.raises(ValueError, match=r"\.compute\(\)"):
        RBF()(to_dask(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": to_dask(np.where(np.arange(N_SAMPLES)[:, None] == 5000, np.nan, X))}, "NaN"),
        ({"X": to_dask(X)[:0], "y": Y[:0]}, "0 samples"),
        ({"y": Y[1:]}, "inconsistent numbers"),
        ({"y": None}, "requires y"),
        ({"y": to_dask(LABELS)}, "must hold numbers"),
        ({"sample_weight": 0 * Y}, "non-zero"),
        ({"sample_weight": to_dask(Y)}, "Negative"),
    ],
)
def test_invalid_input_raises_and_preserves_last_fit(change, message):
    model = mercer.KernelRidge(**NYSTROEM).fit(X[:100], Y[:100])
    expected = model.predict(X[:9])
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": to_dask(X), "y": Y} | change)
    np.testing.assert_array_equal(model.predict(X[:9]), expected)


def test_every_estimator_predicts_lazily():
    def fail_on_compute(*_, **__):
        raise AssertionError("computed")

    for name in filter(lambda name: name[0].isupper() and name != "Vecchia", mercer.__all__):
        inner = [mercer.SVC()] if name in ("KernelSearchCV", "ReducedSet") else []
        model = getattr(mercer, name)(*inner)
        A = X[:90, : 1 if name == "SmoothingSpline" else 4]
        model.fit(A, Y[:90] > 0 if inner or is_classifier(model) else adapt_target(model, Y[:90]))
        for method in ("predict", "predict_proba", "decision_function", "transform"):
            if hasattr(model, method):
                with dask.config.set(scheduler=fail_on_compute):
                    lazy = getattr(model, method)(to_dask(A, (50, 0, 40)))
                assert lazy.shape[0] == 90
                expected = getattr(model, method)(A)
                np.testing.assert_allclose(lazy.compute(), expected, atol=1e-9, err_msg=name)


def test_lazy_result_is_unaffected_by_refit():
    model = mercer.KernelCCA().fit(X[:90], Y[:90])
    expected = model.transform(X, Y)
    lazy = model.transform(to_dask(X), to_dask(Y))
    model.fit(X[90:200], Y[90:200])
    np.testing.assert_allclose(dask.compute(*lazy), expected, atol=1e-9)


@pytest.mark.slow
def test_killed_worker_does_not_change_fit(client, monkeypatch):
    model = mercer.KernelLogisticRegression(**NYSTROEM)
    data = (to_dask(X, 1000), to_dask(Y > 0, 1000))
    reference = clone(model).fit(*data)
    original_reduce = DaskDataset.reduce
    calls = []
    worker_pids = client.run(os.getpid)
    worker_pid = min(worker_pids.values())

    def reduce_and_kill_worker(self, *arguments):
        calls.append(None)
        if len(calls) == 12:
            threading.Timer(0.01, os.kill, (worker_pid, 9)).start()
        return original_reduce(self, *arguments)

    monkeypatch.setattr(DaskDataset, "reduce", reduce_and_kill_worker)
    model.fit(*data)
    client.wait_for_workers(2)
    assert len(calls) > 13
    assert worker_pid not in client.run(os.getpid).values()
    np.testing.assert_array_equal(compute_output(model), compute_output(reference))
    assert_same_output(model, clone(model).fit(X, Y > 0))


def test_search_distributes_through_joblib(client):
    import joblib
    from distributed import get_task_stream

    search = mercer.KernelSearchCV(mercer.SVC(), {"C": [1, 10], "gamma": [0.1, 1]})
    with joblib.parallel_config("dask"), get_task_stream(client) as stream:
        dask_model = clone(search).fit(X[:300], LABELS[:300])
    assert stream.data
    scores = search.fit(X[:300], LABELS[:300]).cv_results_["mean_test_score"]
    np.testing.assert_allclose(dask_model.cv_results_["mean_test_score"], scores)


def make_frame():
    """Return a frame with the features a and b, a shuffle key k, and the target y."""
    table = pd.DataFrame(X[:4000, :2], columns=["a", "b"]).assign(k=np.arange(4000) * 7 % 500)
    return table.assign(y=np.sin(table.a) + table.b / 2)


REORDERINGS = {
    "shuffle": lambda frame: frame.shuffle("k"),
    "merge": lambda frame: frame.merge(
        dd.from_pandas(pd.DataFrame({"k": range(500)}), npartitions=2)
    ),
    "set_index": lambda frame: frame.set_index("k"),
    "sample": lambda frame: frame.map_partitions(lambda partition: partition.sample(frac=1)),
}


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [*((name, "threads") for name in REORDERINGS), ("shuffle", "client"), ("merge", "client")],
)
def test_reordered_rows_keep_their_targets(request, name, scheduler):
    table = make_frame()
    model = mercer.KernelRidge(0.01, approximation=mercer.Nystroem())
    scheduler = request.getfixturevalue("client") if scheduler == "client" else scheduler
    with dask.config.set(scheduler=scheduler):
        frame = REORDERINGS[name](dd.from_pandas(table, npartitions=3))
        score = model.fit(frame[["a", "b"]], frame.y).score(frame[["a", "b"]], frame.y)
    assert score == pytest.approx(model.score(table[["a", "b"]], table.y))
    assert score > 0.99


def test_unaligned_targets_are_rejected():
    frame = dd.from_pandas(make_frame(), npartitions=8).shuffle("k", shuffle_method="disk")
    for y in (frame.y.compute(), frame.y.to_dask_array()):
        with pytest.raises(ValueError, match="cannot be paired"):
            mercer.KernelRidge(**NYSTROEM).fit(frame[["a", "b"]], y)


def test_search_over_pipeline_predicts_lazily():
    pipeline = make_pipeline(StandardScaler(), mercer.SVC())
    search = mercer.KernelSearchCV(pipeline, {"svc__C": [1]}).fit(X[:200], LABELS[:200])
    labels = search.predict(to_dask(X))
    scores = search.decision_function(to_dask(X))
    np.testing.assert_array_equal(labels.compute(), search.predict(X))
    np.testing.assert_allclose(scores.compute(), search.decision_function(X))
    assert not hasattr(search, "predict_proba")
