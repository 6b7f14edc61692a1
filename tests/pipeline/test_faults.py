import errno
import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import samples
from icon_pipeline import run_scenario, tensor_files
from icon_pipeline.io import sole_writer
from icon_pipeline.migrations import MODEL, Format
from icon_pipeline.runs.store import Run
from icon_pipeline.tensor_files import read_arrays
from samples import flip_a_bit, scores_of

PLAIN = Format("icon-test")


def write_run():
    samples.write_cache()
    samples.run("train", "--cache", "blobs.zarr", "--method", "lda", "--out", "run")


@pytest.fixture
def run(prebuilt):
    prebuilt(write_run)
    return Path("run")


@pytest.mark.parametrize(
    "command",
    [
        "import blobs.npz",
        "train --cache blobs.zarr",
        "compare --cache blobs.zarr",
        "sweep --cache blobs.zarr",
        "synthetic",
        "export run",
        "learn run --cache blobs.zarr",
        "report run",
        "demo",
        "extract --dataset digits",
    ],
)
@pytest.mark.parametrize("target", ["mine", "mine/thesis.txt"])
def test_out_never_destroys_what_is_not_ours(icon, run, command, target):
    Path("mine").mkdir()
    Path("mine/thesis.txt").write_text("years of work")
    assert "mine" in icon.fails(*command.split(), "--out", target)
    assert [path.read_text() for path in Path("mine").glob("[!.]*")] == ["years of work"]


def test_a_second_writer_is_refused(icon, run):
    with sole_writer(run), sole_writer(Path("blobs.zarr")):
        assert "Another command" in icon.fails("train", "--cache", "blobs.zarr", "--method", "lda", "--out", run)
        assert "Another command" in icon.fails("import", "blobs.npz", "--out", "blobs.zarr")


@pytest.mark.parametrize(("code", "cause"), [(errno.ENOSPC, "disk is full"), (errno.EROFS, "read-only")])
@pytest.mark.parametrize("writes_that_succeed", [0, 2, 4])
def test_a_failing_disk_is_named_and_the_command_then_finishes(
    icon, run, monkeypatch, code, cause, writes_that_succeed
):
    expected = icon.json("evaluate")
    for command in ("import blobs.npz --out c.zarr", "train --cache c.zarr --method lda --out r"):
        allowed = iter(range(writes_that_succeed))

        def fsync(descriptor, allowed=allowed):
            if next(allowed, None) is None:
                raise OSError(code, os.strerror(code))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            assert cause in icon.fails(*command.split())
        icon(*command.split())
    assert scores_of(icon.json("evaluate")) == scores_of(expected)
    assert not list(Path().rglob("*partial"))


@pytest.mark.parametrize(
    "damage", [lambda p: p.write_bytes(p.read_bytes()[:-99]), lambda p: flip_a_bit(p, -9), flip_a_bit]
)
def test_a_damaged_checkpoint_gives_no_number(icon, run, damage):
    damage(run / "checkpoint.safetensors")
    for command in ("evaluate", "report", "export run --out m", "train --cache blobs.zarr --method lda --out run"):
        assert "damaged" in icon.fails(*command.split())


@pytest.mark.parametrize("name", ["run/run.json", "blobs.zarr/zarr.json", "blobs.zarr/train/zarr.json"])
def test_damaged_metadata_gives_no_number(icon, run, name):
    text = Path(name).read_text()
    for damaged in (text[:50], text.replace('"checksum": "', '"checksum": "0')):
        Path(name).write_text(damaged)
        assert "damaged" in icon.fails("evaluate")


def test_newer_formats_are_refused_by_name(icon, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(MODEL, "version", 99)
        tensor_files.write_tensors(Path("model"), {}, {})
    for path in (run / "run.json", Path("blobs.zarr/zarr.json")):
        content = json.loads(path.read_text())
        content.get("attributes", content)["version"] = 99
        path.write_text(json.dumps(content))
    for command in ("predict model .", "evaluate", "info blobs.zarr"):
        assert "format version 99" in icon.fails(*command.split())


@given(
    st.dictionaries(st.text(), st.none() | st.integers() | st.text() | st.floats(allow_nan=False)),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.int64, torch.bool]),
)
def test_tensor_file_round_trip(header, shape, dtype):
    tensor = (9 * torch.rand(shape)).to(dtype)
    tensor_files.write_tensors(Path("file"), header, {"a/b": tensor, "shared": tensor}, PLAIN)
    found, tensors = read_arrays(Path("file"), "", PLAIN, framework="pt")
    assert found == header
    assert tensors["a/b"].dtype == dtype and torch.equal(tensors["shared"], tensor)
    assert torch.equal(torch.as_tensor(read_arrays(Path("file"), "", PLAIN)[1]["shared"]), tensor)


def test_a_tensor_is_copied_for_writing_only_where_it_must_be(monkeypatch):
    whole, given_to_save, save = torch.arange(12.0).view(3, 4), {}, safetensors.torch.save
    tensors = {"whole": whole, "row": whole[1], "turned": whole.clone().T, "one of a column": torch.ones(1, 4)[:, 0]}
    monkeypatch.setattr(safetensors.torch, "save", lambda plain, more: given_to_save.update(plain) or save(plain, more))
    tensor_files.write_tensors(Path("file"), {}, tensors, PLAIN)
    assert [name for name, one in tensors.items() if one.data_ptr() == given_to_save[name].data_ptr()] == ["whole"]
    torch.testing.assert_close(read_arrays(Path("file"), "", PLAIN, framework="pt")[1], tensors, rtol=0, atol=0)


@given(st.integers(1, 6), st.integers(0, 2))
def test_run_round_trip(cache, tasks, seed):
    results = run_scenario(cache, method="ncm", tasks=tasks, seed=seed)
    run = Run(Path(results["run"]))
    assert json.loads((run.path / "results.json").read_text()) == run.results().as_json() == results
    assert [hits.sum() for hits in run.history().hits()] == [sum(row) for row in results["counts"]["correct"]]
