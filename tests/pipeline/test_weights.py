"""Checkpoints as training scripts save them."""

import argparse
from pathlib import Path

import open_clip
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

from icon_core.errors import IconError
from icon_pipeline.backbones.loading import load_backbone
from samples import EYE, TINY

FILE = Path("weights.pth")


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def loaded(spec, content, size=None):
    torch.save(content, FILE)
    return load_backbone(spec, FILE, size)


@pytest.fixture(params=["timm", "hf", "open_clip"])
def known(request, clip, monkeypatch):
    """A SPEC, a model's weights, and the name of a tensor in its first block."""
    torch.manual_seed(0)
    if request.param == "timm":
        return "timm:test_vit", timm.create_model("test_vit", num_classes=7).state_dict(), "blocks.0.norm1.weight"
    if request.param == "open_clip":
        folder = clip.split(":", 2)[2]
        config = open_clip.get_model_config(f"local-dir:{folder}")
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-16", config)
        state = load_file(Path(folder, "open_clip_model.safetensors"))
        return "open_clip:ViT-B-16/openai", state, "visual.transformer.resblocks.0.ln_1.weight"
    transformers.Dinov2Model(transformers.Dinov2Config(**EYE)).save_pretrained("dino")
    transformers.BitImageProcessor(crop_size=32).save_pretrained("dino")
    return "hf:dino", load_file("dino/model.safetensors"), "encoder.layer.0.norm1.weight"


def test_wrappers_and_prefixes_give_the_same_backbone(known):
    spec, state, _ = known
    expected = loaded(spec, state).identity
    for content in (
        {"state_dict": prefixed(state, "model."), "epoch": 3},
        {"model": prefixed(state, "module._orig_mod."), "args": argparse.Namespace(lr=1)},
        prefixed(state, "backbone.") | {"head.weight": torch.ones(3, 3)},
    ):
        assert loaded(spec, content).identity == expected


def test_a_deeper_or_shallower_models_weights_are_refused(known):
    spec, state, name = known
    with pytest.raises(IconError, match=r"1 tensors that the model lacks, such as \S*\.9\."):
        loaded(spec, state | {name.replace(".0.", ".9."): state[name]})
    with pytest.raises(IconError, match="lack 1 of"):
        loaded(spec, {key: tensor for key, tensor in state.items() if key != name})


def test_a_vit_that_was_saved_at_another_size():
    model = timm.create_model("test_vit", img_size=64, num_classes=0).eval()
    backbone, images = loaded("timm:test_vit", model.state_dict(), 64), torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(backbone.network(images), model(images))
    assert backbone.own_size == 64


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_files_of_other_kinds_get_advice_that_fits():
    clip = "open_clip:ViT-B-32/openai"
    torch.jit.trace(torch.nn.Linear(2, 2), torch.zeros(1, 2)).save(FILE)
    with pytest.raises(IconError, match=r"TorchScript.*\n.*open_clip_model\.safetensors"):
        load_backbone(clip, FILE)
    with pytest.raises(IconError, match=r"state_dict\(\)"):
        loaded(clip, torch.nn.Linear(2, 2))
    with pytest.raises(IconError, match="--backbone hf:"):
        loaded(clip, transformers.CLIPModel(transformers.CLIPConfig(vision_config=EYE, text_config=TINY)).state_dict())


def test_weights_load_where_links_are_forbidden(known, monkeypatch):
    spec, state, _ = known
    save_file({name: tensor.clone() for name, tensor in state.items()}, "weights.safetensors")
    expected = loaded(spec, state).identity
    monkeypatch.setattr(Path, "symlink_to", None)
    assert load_backbone(spec, Path("weights.safetensors")).identity == expected
