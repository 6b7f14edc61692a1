"""A stranger's machine: no hub, a GPU that cannot be used, no compiler."""

import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import icon_pipeline
from icon_core.errors import IconError
from icon_pipeline import environment
from icon_pipeline.devices import choose_device
from icon_pipeline.environment import LONGEST_CAUSE, cause_of


def test_a_silent_hub_shows_its_retries_and_the_ways_to_get_clip(icon, photos, server, monkeypatch):
    assert environment.HUB_ATTEMPTS * (environment.HUB_TIMEOUT_SECONDS + 2) < 60
    monkeypatch.setattr(environment, "HUB_TIMEOUT_SECONDS", 0.2)
    server.silent = True
    message = icon.fails("extract", "--dataset", photos)
    assert "Trying again (2 of 3)" in icon.err and "Trying again (3 of 3)" in icon.err
    assert "cannot be reached (timed out)" in message
    assert "open_clip_model.safetensors from huggingface.co/timm/vit_base_patch16_clip_224.openai" in message
    assert "--weights FILE" in message and "--backbone hf:google/siglip-base-patch16-224" in message


@pytest.mark.parametrize(("status", "requests"), [(403, 1), (503, 3)])
@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ("hf:some/model", "--backbone hf:FOLDER"),
        ("timm:resnet18.a1_in1k", "huggingface.co/timm/resnet18.a1_in1k"),
        ("open_clip:hf-hub:some/model", "local-dir:FOLDER"),
    ],
)
def test_a_refusal_is_named_with_advice_for_that_library(icon, photos, server, spec, advice, status, requests):
    server.status = status
    message = icon.fails("extract", "--dataset", photos, "--backbone", spec)
    assert f"answers {status}" in message and advice in message and "siglip" not in message
    assert len([path for path in server.requests if "/resolve/" in path]) == requests


@given(st.lists(st.text("ab-/", min_size=1, max_size=40), min_size=1, max_size=60))
def test_a_cause_is_never_cut_within_a_word(words):
    short = cause_of(Exception("\n".join(words)))
    kept = short.removesuffix("…").split()
    assert kept == words[: len(kept)] and len(short) <= LONGEST_CAUSE
    assert short.endswith("…") == (len(kept) < len(words))


def test_a_gpu_that_runs_no_kernel_gets_its_cause_and_remedy(monkeypatch):
    def ones(*shape, device=None, real=torch.ones, **options):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available")
        return real(*shape, device=device, **options)

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(IconError, match=r"no kernel image.*\n.*--device cpu"):
        choose_device("cuda")
    with pytest.warns(environment.IconWarning, match="running on the CPU.*no kernel image"):
        assert choose_device().type == "cpu"


def test_the_device_and_the_precision_are_named(icon, extract):
    icon(*extract)
    assert "in fp32 on cpu, 1 thread.\n" in icon.err


def test_the_library_logs_and_warns_and_prints_nothing(photos, clip, capsys, caplog):
    shutil.copy("photos/train/red/003.png", "photos/test/blue/again.png")
    with caplog.at_level("INFO", "icon"), pytest.warns(UserWarning, match="in more than one class"):
        icon_pipeline.extract(photos, backbone=clip)
    assert capsys.readouterr() == ("", "") and "32 train, 13 test" in caplog.text


def test_a_gated_model_is_said_to_be_so(icon, photos, server):
    server.status, server.error_code = 401, "GatedRepo"
    message = icon.fails("extract", "--dataset", photos, "--backbone", "hf:some/model")
    assert "some/model is gated" in message and "hf auth login" in message


def test_a_revision_with_only_a_bin_is_loaded_and_nothing_else_is_asked(icon, photos, server, siglip, monkeypatch):
    conversions = []
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *given, **_: conversions.append(given))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    shutil.copytree(siglip.removeprefix("hf:"), folder := Path("repo"))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    for revision in ("v2", "main"):
        server.files = {f"/some/model/resolve/{revision}/{file.name}": file.read_bytes() for file in folder.iterdir()}
        spec = "hf:some/model" + "@v2" * (revision == "v2")
        flags = "--backbone", spec, "--text-encoder", "none", "--out", revision
        assert icon.json("extract", "--dataset", photos, *flags)["rows_written"] == 44
        shutil.rmtree("hub")
    assert not conversions
