import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from icon_core import IconError
from icon_pipeline import IconClassifier
from samples import blobs, small_settings

DATA = blobs(4)
X, Y, X_TEST, Y_TEST = (DATA[f"{split}/{name}"] for split in ("train", "test") for name in ("features", "labels"))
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
        (X[:, :5], Y, "takes 16"),
        (X, Y[:3], "y has 3"),
        (X, Y.astype(str), "type"),
        (X[0], Y, "shape"),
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
