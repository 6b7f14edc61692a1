"""Files that released versions wrote. `expected.json` holds what those versions computed from them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from icon_core.methods import BUILT_IN
from icon_pipeline import IconClassifier, open_cache


@pytest.fixture(params=["v1"])
def expected(request):
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / f"{request.param}.tar.gz", filter="data")
    return json.loads(Path("expected.json").read_text())


def test_cache(icon, expected):
    assert icon.json("info", "cache.zarr", "--verify")["damaged"] == []
    cache = open_cache("cache.zarr")
    assert cache.class_names == expected["class_names"]
    assert cache.load("test").features.tolist() == expected["test_features"]
    assert cache.load("views/test-rotation").factors["rotation"][:2].tolist() == [-60, -40]


@pytest.mark.parametrize("run", ["run", "stabilized"])
def test_run(icon, expected, run):
    results = icon.json("evaluate", run)
    assert results["accuracy_matrix"] == expected[run]
    assert results["check"]["differing"] == 0


def test_comparison(icon, expected):
    icon("report", "comparison")
    assert "Last − ncm" in Path("report.html").read_text()


@pytest.mark.parametrize("method", BUILT_IN)
def test_model(expected, method):
    model, features = IconClassifier.load(f"{method}.icon"), np.array(expected["test_features"])
    np.testing.assert_allclose(model.predict_proba(features), expected["probabilities"][method], atol=1e-3)
    if method != "icon-joint":
        assert "new" in model.partial_fit(-features[:3], ["new"] * 3, texts=texts_for(model, -features[0])).classes_


def texts_for(model, text):
    return {"new": text} if model._model.learner.uses_texts else None
