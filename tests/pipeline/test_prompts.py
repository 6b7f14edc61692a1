"""The methods that learn through a cache's own text tower."""

from pathlib import Path

import pytest
import torch

from icon_pipeline.backbones import texts as prompting
from icon_pipeline.backbones.loading import load_backbone
from samples import CPU, write_classes

SHORT = "--tasks", 2, "--set", "min_steps=2", "--set", "epochs=1", "--set", "prompt_length=2"


@pytest.mark.parametrize("model", ["clip", "siglip"])
def test_a_prompt_is_added_to_the_plain_words_alone(request, model, monkeypatch):
    tower = load_backbone(request.getfixturevalue(model)).text_tower
    prompter, classes = prompting.Prompter(tower, CPU), torch.tensor([2, 0])
    prompter.names = ["red", "green", "blue"]
    prompts = torch.stack([torch.zeros(4, prompter.width), torch.randn(4, prompter.width)]).requires_grad_()
    plain, shifted = found = prompter(prompts, classes)
    torch.testing.assert_close(plain, tower.embed(["a photo of a blue.", "a photo of a red."]))
    assert not torch.allclose(plain, shifted, atol=1e-3)

    (gradient,) = torch.autograd.grad(found.square().sum(), prompts)
    monkeypatch.setattr(prompting, "TEXTS_AT_ONCE", 3)
    (in_parts,) = torch.autograd.grad(prompter(prompts, classes).square().sum(), prompts)
    torch.testing.assert_close(in_parts, gradient, rtol=1e-4, atol=1e-4)  # the sums run in another order
    assert gradient.abs().sum(2).all()


@pytest.mark.parametrize("method", ["coop", "attriclip"])
def test_the_tower_is_asked_for_no_later_class_and_is_not_needed_to_predict(icon, extract, method, monkeypatch):
    icon(*extract)
    known, call = [], prompting.Prompter.__call__
    monkeypatch.setattr(
        prompting.Prompter, "__call__", lambda *given: known.append(len(given[0].names)) or call(*given)
    )
    icon("train", "--cache", "photos.zarr", "--method", method, *SHORT, "--out", "run")
    assert list(dict.fromkeys(known)) == [2, 4]
    monkeypatch.setattr(prompting.Prompter, "__call__", None)
    assert icon.json("evaluate", "run")["check"]["differing"] == 0
    assert len(icon.json("predict", "run", "photos/test/red")) == 3


def test_they_run_only_when_named_and_say_what_they_need(icon, cache):
    small = "--set=columns=50", "--set=min_steps=1", "--set=epochs=0.1", "--set=width=8"
    table = icon.json("compare", "--cache", cache, "--orders", 1, "--tasks", 1, *small)
    assert {"clap", "coop", "attriclip"} & {method["method"] for method in table["groups"][0]["methods"]} == {"clap"}
    assert "text tower" in icon.fails("train", "--cache", cache, "--method", "coop")


def test_an_empty_prompts_file_gets_a_warning(icon, extract, tmp_path):
    (tmp_path / "prompts.txt").write_text("\r\n")
    icon(*extract, "--prompts", "prompts.txt")
    assert "Warning: prompts.txt" in icon.err


def test_the_tower_gets_the_names_that_the_cached_texts_were_made_of(icon, extract, monkeypatch):
    write_classes(Path("ids"), 5, {"n01443537": (250, 120, 9), "sea_lion": (9, 9, 9)})
    icon(*extract, "--dataset", "ids")
    names, call = set(), prompting.Prompter.__call__
    monkeypatch.setattr(prompting.Prompter, "__call__", lambda *given: names.update(given[0].names) or call(*given))
    icon("train", "--cache", "photos.zarr", "--method", "coop", *SHORT)
    assert names == {"goldfish", "sea lion"}
