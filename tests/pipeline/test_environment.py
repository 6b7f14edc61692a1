"""A stranger's machine: no hub, a GPU that cannot be used, no compiler."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from icon_pipeline.encoding import int8
from icon_pipeline.environment import devices, hub
from icon_pipeline.environment.failures import LONGEST_CAUSE, first_words


def test_a_silent_hub_shows_its_retries_and_the_ways_to_get_clip(icon, photos, server, monkeypatch):
    assert hub.ATTEMPTS * (hub.TIMEOUT_SECONDS + 2) < 60
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.2)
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


@given(st.lists(st.text("ab-/", min_size=1, max_size=40), max_size=60))
def test_a_cause_is_never_cut_within_a_word(words):
    short = first_words("\n".join(words))
    kept = short.removesuffix("…").split()
    assert kept == words[: len(kept)] and len(short) <= LONGEST_CAUSE
    assert short.endswith("…") == (len(kept) < len(words))


@pytest.fixture
def broken_gpu(monkeypatch):
    def with_error(message):
        def fail(device):
            raise RuntimeError(message)

        monkeypatch.setattr(devices, "_run_a_kernel", fail)

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(devices, "_has_a_gpu", lambda: True)
    devices._automatic_device.cache_clear()
    yield with_error
    devices._automatic_device.cache_clear()


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (
            "The NVIDIA driver on your system is too old (found version 12020). Please update",
            "Update the NVIDIA driver",
        ),
        ("CUDA error: no kernel image is available for execution on the device\nSearch for", "older than Turing"),
        ("CUDA error: out of memory", "nvidia-smi"),
    ],
)
def test_a_gpu_that_runs_no_kernel_gets_its_cause_and_remedy(icon, cache, broken_gpu, error, remedy):
    broken_gpu(error)
    command = "train", "--cache", cache, "--method", "ncm"
    message = icon.fails(*command, "--device", "cuda")
    assert error[:25] in message and remedy in message
    icon(*command)
    assert "Warning: running on the CPU" in icon.err and remedy in icon.err


def test_the_device_and_the_precision_are_named(icon, extract):
    icon(*extract)
    assert "in fp32 on cpu, 1 thread.\n" in icon.err


def test_the_processor_is_really_asked_whether_int8_pays():
    seconds = [int8._product_seconds("MatMulInteger", "u1", "i1", "i4"), int8._bf16_product_seconds()]
    assert min(seconds) > 0 and isinstance(int8.pays_here(), bool)
