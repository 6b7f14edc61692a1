import json
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from icon_core.errors import IconError
from icon_pipeline import open_cache
from icon_pipeline.backbones.loading import load_backbone
from icon_pipeline.backbones.open_clip import resolve
from icon_pipeline.backbones.vit import merge_tokens
from icon_pipeline.description import conflicts
from icon_pipeline.encode.pixels import Uploader, fit
from icon_pipeline.options import DEFAULT_BACKBONE
from samples import CPU, EYE, TINY, picture


def test_open_clip_path_equals_open_clip(icon, extract, photos, clip):
    icon(*extract, "--no-inner", "--prompt", "a photo of {}", "--prompt", "{}, drawn")
    name, cache = clip.removeprefix("open_clip:"), open_cache("photos.zarr")
    model, preprocess = open_clip.create_model_from_pretrained(name)
    images = torch.stack([preprocess(Image.open(path)) for path in sorted(photos.glob("test/*/*"))])
    with torch.no_grad():
        features = model.eval().encode_image(images)
        texts = model.encode_text(open_clip.get_tokenizer(name)(["a photo of green", "green, drawn"]), normalize=True)
    np.testing.assert_allclose(cache.load("test").features, features, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(cache.text_embeddings[1], F.normalize(texts.mean(0), dim=0), atol=1e-5)
    assert cache.text_aligned
    assert load_backbone(clip).vit is not None


@pytest.mark.parametrize("size", [(32, 32), (33, 70), (101, 47), (9, 14), (640, 481)])
def test_preprocessing_equals_open_clip(clip, size):
    image, backbone = picture((90, 120, 200), size=size), load_backbone(clip)
    _, preprocess = open_clip.create_model_from_pretrained(clip.removeprefix("open_clip:"))
    ours = Uploader(backbone.preprocessing, CPU)([np.asarray(fit(image, backbone.preprocessing))])
    torch.testing.assert_close(ours[0], preprocess(image))


@pytest.mark.parametrize("name", [DEFAULT_BACKBONE.removeprefix("open_clip:"), "ViT-B-16/openai"])
@pytest.mark.parametrize("weights", [None, Path("clip.safetensors")])
def test_the_default_is_quickgelu_with_openais_normalisation(name, weights):
    arguments = resolve(name, weights)
    assert arguments["force_quick_gelu"]
    assert arguments["image_mean"] == (0.48145466, 0.4578275, 0.40821073)
    assert arguments["image_std"] == (0.26862954, 0.26130258, 0.27577711)
    assert open_clip.get_model_config(arguments["model_name"])["embed_dim"] == 512


def test_a_weights_file_keeps_its_tags_activation(clip, monkeypatch):
    """open_clip by itself would run this file with GELU."""
    folder = Path(clip.split(":", 2)[2])
    config = open_clip.get_model_config(f"local-dir:{folder}") | {"quick_gelu": False}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-16", config)
    backbone = load_backbone("open_clip:ViT-B-16/openai", folder / "open_clip_model.safetensors")
    assert backbone.identity.activation == "QuickGELU"
    assert backbone.identity.weights_hash == load_backbone(clip).identity.weights_hash


def test_weights_that_cannot_be_had_are_never_made_up(clip):
    Path("bare").mkdir()
    Path("bare/open_clip_config.json").write_text(Path(clip.split(":", 2)[2], "open_clip_config.json").read_text())
    save_file({"unrelated": torch.zeros(1)}, "other.safetensors")
    for spec in ("open_clip:local-dir:bare", "open_clip:ViT-B-16", "timm:test_resnet.r160_in1k", "hf:nobody/nothing"):
        with pytest.raises(IconError, match=r"--weights|--backbone hf:FOLDER"):
            load_backbone(spec, None)
    with pytest.raises(IconError, match=r"lack \d+ of the model's tensors"):
        load_backbone("timm:resnet10t", Path("other.safetensors"))


def test_timm_with_a_weights_file():
    model = timm.create_model("test_resnet").eval()
    save_file(model.state_dict(), "net.safetensors")
    images, backbone = torch.randn(2, 3, 64, 64), load_backbone("timm:test_resnet", Path("net.safetensors"), 64)
    torch.testing.assert_close(backbone.network(images), model.forward_head(model.forward_features(images), True))


@pytest.mark.parametrize("kind", ["vit", "dinov2", "dinov2_with_registers", "clip", "siglip"])
@pytest.mark.parametrize("size", [32, 48])
def test_transformers_models(kind, size):
    config = {
        "vit": lambda: transformers.ViTConfig(**EYE),
        "dinov2": lambda: transformers.Dinov2Config(**EYE, layerscale_value=0.5),
        "dinov2_with_registers": lambda: transformers.Dinov2WithRegistersConfig(**EYE),
        "siglip": lambda: transformers.SiglipConfig(vision_config=EYE, text_config=TINY),
        "clip": lambda: transformers.CLIPConfig(vision_config=EYE, text_config=TINY, projection_dim=8),
    }[kind]()
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained("model")
    transformers.ViTImageProcessor(size=32, image_mean=[0.1, 0.2, 0.3]).save_pretrained("model")
    images, options = torch.randn(2, 3, size, size), {} if "dinov2" in kind else {"interpolate_pos_encoding": True}
    if kind in ("clip", "siglip"):
        expected = model.get_image_features(images, **options).pooler_output
    else:
        expected = model(images, **options).last_hidden_state[:, 0]
    backbone = load_backbone("hf:model", Path("model/model.safetensors") if size == 48 else None, size)
    assert (backbone.preprocessing.mean, backbone.preprocessing.interpolation) == ((0.1, 0.2, 0.3), "bilinear")
    torch.testing.assert_close(backbone.vit(images), expected, atol=1e-4, rtol=1e-4)

    states = getattr(model, "vision_model", model)(images, output_hidden_states=True, **options).hidden_states
    patches = [F.layer_norm(tokens[:, -((size // 8) ** 2) :], (32,)).mean(1) for tokens in states[1:]]
    joined = torch.cat([expected, *map(F.normalize, patches)], 1)
    torch.testing.assert_close(backbone.joining((1, 2)).vit(images), joined, atol=1e-4, rtol=1e-4)


def test_siglip_path_equals_transformers(icon, extract, photos, siglip):
    icon(*extract, "--no-inner", "--backbone", siglip)
    folder, cache = siglip.removeprefix("hf:"), open_cache("photos.zarr")
    model, processor = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoProcessor.from_pretrained(folder),
    )
    images = [Image.open(path) for path in sorted(photos.glob("test/*/*"))]
    inputs = processor(
        text=["a photo of a blue."], images=images, padding="max_length", max_length=40, return_tensors="pt"
    )
    with torch.no_grad():
        expected = model(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"])
    features = torch.from_numpy(cache.load("test").features).float()
    assert F.cosine_similarity(features, expected.image_embeds).min() > 0.99999
    np.testing.assert_allclose(cache.text_embeddings[:1], expected.text_embeds, atol=1e-5)
    assert cache.text_aligned


def test_attention_pooling_counts_a_merged_token_as_its_patches(siglip):
    head, tokens = load_backbone(siglip).vit.head, torch.randn(1, 2, 32)
    torch.testing.assert_close(head(tokens, torch.tensor([[[3.0], [1.0]]])), head(tokens[:, [0, 0, 0, 1]], None))


@pytest.mark.parametrize(
    "config",
    [
        transformers.ConvNextConfig(hidden_sizes=[8, 16], depths=[1, 1], num_stages=2),
        transformers.SwinConfig(image_size=32, embed_dim=8, depths=[1], num_heads=[1], window_size=4),
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1]),
    ],
    ids=lambda config: config.model_type,
)
def test_any_other_pooled_model_runs_its_own_forward_pass(config):
    model, images = transformers.AutoModel.from_config(config).eval(), torch.randn(2, 3, 32, 32)
    for part in (model, transformers.ViTImageProcessor(size=32)):
        part.save_pretrained("model")
    backbone = load_backbone("hf:model")
    torch.testing.assert_close(backbone.network(images), model(images).pooler_output.flatten(1))
    assert backbone.vit is None


@pytest.mark.parametrize(
    ("config", "cause"),
    [(transformers.ViTMAEConfig(**EYE), "no pooled output"), (transformers.BertConfig(**TINY), "takes no images")],
    ids=["mae", "bert"],
)
def test_a_model_that_gives_no_feature_is_refused_by_name(config, cause):
    for part in (transformers.AutoModel.from_config(config), transformers.ViTImageProcessor(size=32)):
        part.save_pretrained("model")
    with pytest.raises(IconError, match=cause):
        load_backbone("hf:model")


def test_coca(clip):
    config = json.loads(Path(clip.split(":", 2)[2], "open_clip_config.json").read_text())["model_cfg"]
    config["vision_cfg"] |= {"attentional_pool": True, "attn_pooler_heads": 2, "output_tokens": True}
    config["text_cfg"] |= {"context_length": 76, "embed_cls": True, "output_tokens": True}
    config["multimodal_cfg"] = {"context_length": 76, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1}
    model, images = open_clip.CoCa(**config).eval(), torch.randn(2, 3, 32, 32)
    Path("coca").mkdir()
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, "coca/open_clip_model.safetensors")
    Path("coca/open_clip_config.json").write_text(json.dumps({"model_cfg": config | {"custom_text": True}}))
    backbone = load_backbone("open_clip:local-dir:coca")
    torch.testing.assert_close(backbone.network(images), model.encode_image(images, normalize=False))
    assert backbone.text_tower.embed(["a cat"]).shape == (1, 16)


@pytest.mark.parametrize("name", ["test_vit", "test_vit2", "test_vit3"])  # class token, mean and attention pooling
def test_timms_vits_become_ours(name):
    save_file(timm.create_model(name).state_dict(), "net.safetensors")
    backbone = load_backbone(f"timm:{name}", Path("net.safetensors"), 64)
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(backbone.vit(images), backbone.network(images), atol=1e-4, rtol=1e-4)


def test_timms_openai_weights_run_quickgelu_unless_stored_features_did_not(monkeypatch):
    create, small = timm.create_model, {"embed_dim": 24, "depth": 1, "num_heads": 2}
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **options, **small))
    twin, images = (
        create("vit_base_patch16_clip_quickgelu_224", num_classes=0, **small).eval(),
        torch.randn(1, 3, 224, 224),
    )
    save_file(twin.state_dict(), "net.safetensors")
    arguments = "timm:vit_base_patch16_clip_224.openai", Path("net.safetensors")
    assert torch.equal(load_backbone(*arguments).network(images), twin(images))
    assert load_backbone(*arguments, activation="GELU").identity.activation == "GELU"


@pytest.mark.parametrize("tensor", ["visual.positional_embedding", "visual.conv1.weight", "text_projection"])
def test_the_hash_covers_every_weight_at_any_size(clip, tensor):
    weights = Path(shutil.copytree(clip.split(":", 2)[2], "copy"), "open_clip_model.safetensors")
    original = load_backbone(clip, image_size=48).identity
    assert conflicts(original, load_backbone("open_clip:local-dir:copy", image_size=48).identity) == []
    assert original.all_weights_hash == load_backbone(clip).identity.all_weights_hash
    state = {name: values.clone() for name, values in load_file(weights).items()}
    save_file(state | {tensor: state[tensor] + 0.01}, weights)
    assert (
        "all_weights_hash" in conflicts(original, load_backbone("open_clip:local-dir:copy", image_size=48).identity)[0]
    )


def test_a_size_far_from_the_backbones_own_is_warned_of_with_its_cosine(icon, extract, photos, clip):
    summary = icon.json(*extract, "--image-size", 16, "--per-class", 4)
    assert f"mean cosine of {summary['own_size_fidelity']['mean_cosine']:.3f}" in icon.err and "--fast" in icon.err
    icon(*extract, "--per-class", 4, "--out", "own.zarr")
    assert "Warning" not in icon.err
    small, own = (
        torch.from_numpy(open_cache(path).load("train").features).float() for path in ("photos.zarr", "own.zarr")
    )
    assert summary["own_size_fidelity"]["mean_cosine"] == pytest.approx(
        F.cosine_similarity(small, own).mean().item(), abs=1e-3
    )


def test_a_separate_text_encoder_is_not_aligned(icon, extract):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "blue", "green", "yellow"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    model = transformers.BertModel(transformers.BertConfig(**TINY, vocab_size=9)).eval()
    for part in (tokenizer, model):
        part.save_pretrained("bert")
    icon(*extract, "--text-encoder", "hf:bert", "--prompt", "{}")
    cache, expected = open_cache("photos.zarr"), model(torch.tensor([[2, 6, 3]])).last_hidden_state.mean(1)
    np.testing.assert_allclose(cache.text_embeddings[:1], F.normalize(expected).detach(), atol=1e-5)
    assert not cache.text_aligned
    assert "same space" in icon.fails("train", "--cache", "photos.zarr", "--method", "zero-shot")


def test_bad_prompts(icon, extract):
    assert "no {}" in icon.fails(*extract, "--prompt", "a photo")
    assert "takes 77" in icon.fails(*extract, "--prompt", "very " * 80 + "{}")
    assert not Path("photos.zarr").exists()


def test_merging_joins_twins_and_spares_the_class_token():
    tokens = torch.tensor([[[1.0, 0], [1, 0], [0, 1], [-1, -1], [3, 0]]])
    merged, sizes = merge_tokens(tokens, torch.ones(1, 5, 1), tokens[:, None], count=1)
    assert merged[0].tolist() == [[1, 0], [0, 1], [2, 0], [-1, -1]]
    assert sizes.flatten().tolist() == [1, 1, 2, 1]
