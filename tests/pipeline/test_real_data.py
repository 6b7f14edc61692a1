from pathlib import Path

import h5py
import numpy as np
import pytest
from sklearn.preprocessing import normalize

from icon_pipeline import IconClassifier, run_scenario
from icon_pipeline.cache.importing import import_features


@pytest.fixture
def imported(real_data, tmp_path):
    return lambda name: import_features(real_data / "features" / f"{name}.h5", tmp_path / "cache")


def test_cifar100(imported):
    cache = imported("cifar100-dinov2s")
    assert run_scenario(cache, method="ncm")["last_accuracy"] == pytest.approx(60.6, abs=0.1)
    assert run_scenario(cache, method="lda", shrinkage=0.03)["last_accuracy"] == pytest.approx(67.5, abs=0.4)
    results = run_scenario(cache)
    assert results["avg_accuracy"] >= 80.5
    assert results["last_accuracy"] >= 72.8
    assert results["calibration_error"] < 3
    assert results["state_bytes"] < 20e6


def test_lda_is_as_good_as_a_tuned_one(imported):
    assert run_scenario(imported("cifar100-siglip-b16"), method="lda")["last_accuracy"] > 78.5


def test_four_shots_do_not_fall_below_zero_shot(imported):
    cache = imported("imagenet278-clip-b32")
    zero_shot = run_scenario(cache, method="zero-shot")["last_accuracy"]
    assert zero_shot == pytest.approx(74.5, abs=0.1)
    assert run_scenario(cache)["last_accuracy"] > zero_shot


def test_inner_tokens_add_to_clip(real_data, tmp_path):
    with (
        h5py.File(real_data / "features/cifar100-clip-b16.h5") as own,
        h5py.File(real_data / "features/cifar100-clip-b16-block8.h5") as inner,
    ):
        arrays = {key: own[key][:] for key in ("train/labels", "test/labels", "text_embeddings")}
        for key in ("train/features", "test/features"):
            arrays[key] = np.hstack([normalize(file[key][:].astype("f4")) for file in (own, inner)])
    np.savez("joined.npz", **arrays, text_aligned=True)
    results = run_scenario(import_features(Path("joined.npz"), tmp_path / "cache"), tasks=2)
    assert results["last_accuracy"] > 81.3  # it is about 79 without them


def test_forty_classes_by_name_beside_sixty_learned(imported):
    cache = imported("cifar100-clip-b16")
    train, test, texts = cache.load("train"), cache.load("test"), dict(enumerate(cache.text_embeddings))
    learned, is_named = train.labels < 60, test.labels >= 60
    model = IconClassifier().fit(train.features[learned], train.labels[learned], texts=texts)
    hits = model.partial_fit([], [], texts=texts).predict(test.features) == test.labels
    gains = 100.0 * hits - 100 * ((test.features @ normalize(cache.text_embeddings).T).argmax(1) == test.labels)
    assert gains.mean() >= 3 and gains[is_named].mean() >= -3


def test_one_image_a_class_alone_and_beside_large_classes(imported):
    cache = imported("cifar100-clip-b16")
    train, test, texts = cache.load("train"), cache.load("test"), dict(enumerate(cache.text_embeddings))
    firsts = np.unique(train.labels, return_index=True)[1]
    alone = IconClassifier().fit(train.features[firsts], train.labels[firsts], texts=texts)
    accuracy = alone.score(test.features, test.labels)
    assert accuracy > 0.66 and abs(alone.predict_proba(test.features).max(1).mean() - accuracy) < 0.1
    mixed = IconClassifier().fit(train.features[train.labels < 60], train.labels[train.labels < 60])
    assert mixed.partial_fit(train.features[firsts[60:]], range(60, 100)).score(test.features, test.labels) > 0.6
