"""OpenAI's CLIP ViT-B/16 itself."""

import numpy as np
import open_clip
import pytest
import torch
from huggingface_hub import constants
from PIL import Image
from sklearn.datasets import load_sample_image

from icon_pipeline import open_cache

PHOTOS = {"flower": "flower.jpg", "pagoda": "china.jpg"}


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    try:
        open_clip.pretrained.download_pretrained(open_clip.get_pretrained_cfg("ViT-B-16-quickgelu", "openai"))
    except OSError as error:
        pytest.skip(f"the weights do not download: {error}")
    return open_clip.create_model_from_pretrained("ViT-B-16-quickgelu", "openai")


@pytest.mark.downloads
def test_its_features_and_texts_are_open_clips(icon, reference, tmp_path):
    for name, file in PHOTOS.items():
        for split, width in (("train", 400), ("test", 640)):
            (tmp_path / "photos" / split / name).mkdir(parents=True)
            Image.fromarray(load_sample_image(file)[:, :width]).save(f"photos/{split}/{name}/1.png")
    icon("extract", "--dataset", "photos", "--precision", "fp32", "--device", "cpu")
    cache, (model, preprocess) = open_cache("data/photos.zarr").without_inner(), reference
    images = torch.stack([preprocess(Image.open(f"photos/test/{name}/1.png")) for name in PHOTOS])
    tokens = open_clip.get_tokenizer("ViT-B-16-quickgelu")([f"a photo of a {name}." for name in PHOTOS])
    with torch.no_grad():
        features, texts = model.eval().encode_image(images), model.encode_text(tokens, normalize=True)
    np.testing.assert_allclose(cache.load("test").features, features, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(cache.text_embeddings, texts, atol=1e-5)
    assert (cache.load("test").features @ cache.text_embeddings.T).argmax(1).tolist() == [0, 1]
