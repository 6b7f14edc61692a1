import pickle

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from icon_core import IconError
from icon_pipeline import IconClassifier
from samples import blobs, small_settings

DATA = blobs(4)
X, Y, X_TEST, Y_TEST = (DATA[f"{split}/{name}"] for split in ("train", "test") for name in ("features", "labels"))
EXCUSED = {
    "check_estimators_dtypes": "it has a row of zeros, which has no direction",
    "check_methods_sample_order_invariance": "it asks for 1e-7, and float32 rounds by a row's place in the batch",
    "check_methods_subset_invariance": "likewise",
}
LABELS = st.one_of(
    st.lists(kind, min_size=4, max_size=4, unique=True)
    for kind in (st.integers(-(10**9), 10**9), st.text("aé<=\n 1", min_size=1), st.integers(-9, 9).map(float))
)


@given(LABELS)
def test_model_round_trip_keeps_the_labels_and_their_type(labels):
    labels, model = np.array(labels), IconClassifier("lda")
    for rows in (Y >= 2, Y < 2):
        model.partial_fit(X[rows], labels[Y[rows]])
    model.save("model.icon")
    loaded = IconClassifier.load("model.icon")
    assert loaded.classes_.tolist() == sorted(labels)
    assert loaded.classes_.dtype.kind == labels.dtype.kind
    assert np.array_equal(loaded.predict_proba(X_TEST), model.predict_proba(X_TEST))
    assert loaded.predict(X_TEST).tolist() == labels[Y_TEST].tolist()
    assert np.array_equal(loaded.classes_[loaded.predict_proba(X_TEST).argmax(1)], loaded.predict(X_TEST))


def test_tensors_and_scikit_learns_tools():
    model = IconClassifier(settings=small_settings("icon"))
    assert cross_val_score(model, X, Y, cv=2).min() > 0.95
    with pytest.raises(NotFittedError):
        model.predict(X)
    model.partial_fit(torch.tensor(X, requires_grad=True), torch.tensor(Y))
    assert model.score(torch.tensor(X_TEST).half(), Y_TEST) > 0.95
    assert model.fit(X[Y < 2], Y[Y < 2]).classes_.tolist() == [0, 1]


@parametrize_with_checks(
    [IconClassifier(settings=small_settings("icon"))],
    expected_failed_checks=lambda _: EXCUSED,
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_columns_must_stay_in_their_order_also_in_a_file():
    frame = pandas.DataFrame(X, columns=[f"f{index}" for index in range(16)])
    model = IconClassifier("lda").fit(frame, Y)
    model.save("model.icon")
    for one in (model, IconClassifier.load("model.icon"), pickle.loads(pickle.dumps(model))):
        assert one.score(frame, Y) > 0.95
        for call in (one.predict, one.predict_proba, lambda rows, one=one: one.partial_fit(rows, Y)):
            with pytest.raises(IconError, match="same order"):
                call(frame.iloc[:, ::-1])
    assert not hasattr(model.fit(X, Y), "feature_names_in_")


def test_any_kind_of_random_state():
    def fitted(random_state):
        return IconClassifier(settings=small_settings("icon"), random_state=random_state).fit(X, Y).predict_proba(X)

    for make in (np.int64, np.random.default_rng, np.random.RandomState, torch.Generator().manual_seed):
        assert np.array_equal(fitted(make(1)), fitted(make(1)))
    assert np.array_equal(fitted(np.int64(1)), fitted(1))
    assert not np.array_equal(fitted(None), fitted(None))
    with pytest.raises(IconError, match="random_state"):
        fitted(-1)


@pytest.mark.parametrize("method", ["icon", "replay"])
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_torch_mode_changes_nothing(method, mode):
    def probabilities():
        model = IconClassifier(method, settings=small_settings(method))
        for rows in (Y < 2, Y >= 2):
            model.partial_fit(torch.tensor(X[rows]), torch.tensor(Y[rows]))
        return model.predict_proba(torch.tensor(X_TEST))

    with mode():
        found = probabilities()
    assert np.array_equal(found, probabilities())


def test_set_params_takes_effect():
    model = IconClassifier("lda", settings={"shrinkage": 0.1}).partial_fit(X[Y < 2], Y[Y < 2])
    model.set_params(settings__shrinkage=0.9).partial_fit(X[Y >= 2], Y[Y >= 2])
    expected = IconClassifier("lda", settings={"shrinkage": 0.9}).fit(X, Y)
    np.testing.assert_allclose(model.predict_proba(X_TEST), expected.predict_proba(X_TEST), atol=1e-4)
    with pytest.raises(IconError, match="call fit"):
        model.set_params(method="ncm", settings=None).partial_fit(X, Y)
    model = IconClassifier(settings=small_settings("icon")).fit(X, Y)
    with pytest.raises(IconError, match="another clusters"):
        model.set_params(settings__clusters=2).partial_fit(X, Y)
    search = GridSearchCV(IconClassifier("lda"), {"settings__shrinkage": [0.01, 1]}, cv=2, scoring="neg_log_loss")
    assert len(set(search.fit(X, Y).cv_results_["mean_test_score"])) == 2


def test_integer_labels_of_an_import_stay_integers_until_a_class_has_a_name(icon, make_cache):
    icon("train", "--cache", make_cache(DATA), "--method", "lda", "--out", "run")
    assert IconClassifier.load("run").partial_fit(-X[:3], [-7] * 3).classes_.tolist() == [-7, 0, 1, 2, 3]
    IconClassifier("lda").fit(X, Y).save("own.icon")
    named = make_cache({"train/features": -X[:3], "train/labels": np.array(["owl"] * 3)}, "named")
    for start in ("run", "own.icon"):
        icon("learn", start, "--cache", named, "--out", "model.icon")
        assert IconClassifier.load("model.icon").classes_.tolist() == [*"0123", "owl"]


@pytest.mark.parametrize(
    "labels", [np.array([-(2**63), 1, 10**18, 2**63 - 1]), np.array([0, 1, 2**63, 2**64 - 1], "u8")]
)
def test_labels_of_nineteen_digits_stay_integers(labels):
    IconClassifier("ncm").fit(X, labels[Y]).save("model.icon")
    assert IconClassifier.load("model.icon").predict(X_TEST).tolist() == labels[Y_TEST].tolist()


def test_classes_that_have_not_come_have_no_probability():
    model = IconClassifier("lda").partial_fit(X[Y == 2], Y[Y == 2], classes=range(4)).partial_fit(X[:9], Y[:9])
    assert model.classes_.tolist() == [0, 1, 2, 3] and not model.predict_proba(X_TEST)[:, [1, 3]].any()
    assert model.fit(X[Y < 2], Y[Y < 2]).classes_.tolist() == [0, 1]
    each = OneVsRestClassifier(IconClassifier("lda")).partial_fit(X[Y < 2], Y[Y < 2], classes=[0, 1, 2, 3])
    assert each.score(X_TEST[Y_TEST < 2], Y_TEST[Y_TEST < 2]) > 0.95
    assert each.partial_fit(X[Y >= 2], Y[Y >= 2]).score(X_TEST, Y_TEST) > 0.95


def test_a_pickle_loads_where_its_device_is_missing():
    model = IconClassifier("lda").fit(X, Y)
    model.device = "cuda:99"  # as if it had been fitted there
    with pytest.warns(UserWarning, match="runs on the CPU"):
        loaded = pickle.loads(pickle.dumps(model))
    assert loaded.partial_fit(X, Y).score(X_TEST, Y_TEST) > 0.95


@pytest.mark.cuda
def test_a_pickle_holds_no_tensor_on_a_gpu():
    assert b"cuda:0" not in pickle.dumps(IconClassifier("lda", device="cuda").fit(X, Y))


def test_novelty():
    model = IconClassifier(settings=small_settings("icon")).fit(X[Y < 3], Y[Y < 3])
    novelty = model.novelty(X_TEST)
    assert novelty[Y_TEST == 3].mean() > 0.95 > 0.7 > novelty[Y_TEST < 3].mean()
    with pytest.raises(IconError, match="lda gives no novelty"):
        IconClassifier("lda").fit(X, Y).novelty(X)
    with pytest.raises(IconError, match="no held-out image"):
        model.fit(X[::40], Y[::40]).novelty(X)


def test_texts():
    texts = dict(enumerate(DATA["text_embeddings"]))
    model = IconClassifier("zero-shot").partial_fit(X[Y < 2], Y[Y < 2], texts=texts)
    with pytest.raises(IconError, match="none for 2, 3"):
        model.partial_fit(X, Y)
    assert model.partial_fit(X, Y, texts=texts).score(X_TEST, Y_TEST) > 0.95


@pytest.mark.parametrize(
    ("features", "labels", "cause"),
    [
        (X * np.nan, Y, "NaN"),
        (X[:, :5], Y, "expecting 16"),
        (X, Y[:3], "y has 3"),
        (X, Y.astype(str), "type"),
        (X[0], Y, "Expected 2D"),
        ([["a", "b"]], [0], "Cannot read X"),
        ({"a": 1}, [0], "Cannot read X"),
        (X, Y + 0.5, "Cannot read y"),
        (X, X, "Cannot read y"),
    ],
)
def test_bad_input_changes_nothing(features, labels, cause):
    model = IconClassifier("lda").fit(X, Y)
    before = model.predict_proba(X_TEST)
    with pytest.raises(IconError, match=cause):
        model.partial_fit(features, labels)
    assert np.array_equal(model.predict_proba(X_TEST), before)
