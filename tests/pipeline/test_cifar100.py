import hashlib
import io
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from icon_core.errors import IconError
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets.download import DownloadFailed, download
from icon_pipeline.datasets.images import read_image
from icon_pipeline.datasets.readers import cifar100

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), dtype=np.uint8)
PLANES = PIXELS.transpose(0, 3, 1, 2).reshape(3, -1).copy()
LABELS = [26, 0, 99]


def archive_of(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, raw in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(raw)
            archive.addfile(member, io.BytesIO(raw))
    return content.getvalue()


def parquet():
    def png(pixels):
        Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
        return {"bytes": content.getvalue()}

    table = pyarrow.table({"img": [png(pixels) for pixels in PIXELS], "fine_label": LABELS})
    pyarrow.parquet.write_table(table, content := io.BytesIO())
    return content.getvalue()


LAYOUTS = {
    "cifar-100-python/{}": pickle.dumps({b"data": PLANES, b"fine_labels": LABELS}, protocol=3),
    "cifar-100-binary/{}.bin": np.column_stack([[0] * 3, LABELS, PLANES]).astype(np.uint8).tobytes(),
    "cifar100/{}-00000-of-00001.parquet": parquet(),
}


def files_of(layout):
    return {layout.format(split): LAYOUTS[layout] for split in ("train", "test")}


def assert_right(dataset):
    assert [dataset.class_names[label] for label in dataset.test.labels] == ["crab", "apple", "worm"]
    assert np.array_equal([read_image(image) for image in dataset.train.images], PIXELS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_copy_reads_alike(layout):
    for name, raw in files_of(layout).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(raw)
    roots = [Path(), Path(layout).parent]
    if "parquet" not in layout:
        Path("copy.tar.gz").write_bytes(archive_of(files_of(layout)))
        roots.append(Path("copy.tar.gz"))
    for root in roots:
        assert_right(load_dataset("cifar100", root))


def test_a_pickle_never_runs_code():
    class Touch:
        def __reduce__(self):
            return open, ("ran", "w")

    for split in ("train", "test"):
        Path(split).write_bytes(pickle.dumps(Touch()))
    with pytest.raises(IconError, match="refused"):
        load_dataset("cifar100", Path())
    assert not Path("ran").exists()


def test_a_truncated_archive():
    Path("cut.tar.gz").write_bytes(archive_of(files_of("cifar-100-python/{}"))[:5000])
    with pytest.raises(IconError, match="damaged"):
        load_dataset("cifar100", Path("cut.tar.gz"))


@pytest.fixture
def sources(server, monkeypatch):
    """Both sources of CIFAR-100, on the local server."""
    archive = server.files["/cifar-100-python.tar.gz"] = archive_of(files_of("cifar-100-python/{}"))
    monkeypatch.setattr(cifar100, "ARCHIVE_URL", f"{server.url}/cifar-100-python.tar.gz")
    monkeypatch.setattr(cifar100, "ARCHIVE_MD5", hashlib.md5(archive).hexdigest())
    for name, raw in files_of("cifar100/{}-00000-of-00001.parquet").items():
        server.files[f"/datasets/uoft-cs/cifar100/resolve/{cifar100.HUB_REVISION}/{name}"] = raw
        monkeypatch.setitem(cifar100.HUB_SHA256, name, hashlib.sha256(raw).hexdigest())
    return server


@pytest.fixture
def file(server, monkeypatch):
    """The arguments that download 9,216 bytes."""
    monkeypatch.setattr("icon_pipeline.datasets.download.BLOCK_BYTES", 100)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    server.files["/file"] = PIXELS.tobytes()
    return f"{server.url}/file", Path("file"), "md5", hashlib.md5(PIXELS.tobytes()).hexdigest()


def test_a_download_that_makes_progress_is_never_given_up(server, file):
    server.cut_after = 1000
    assert download(*file).read_bytes() == PIXELS.tobytes()
    assert server.starts == list(range(0, 10_000, 1000))


def test_a_download_that_gets_no_further_is_named_and_resumes_later(server, file):
    Path("file.part").write_bytes(PIXELS.tobytes()[:1000])
    server.cut_after = 0
    with pytest.raises(DownloadFailed, match="closed connection"):
        download(*file)
    assert not Path("file").exists()
    server.cut_after = None
    assert download(*file).read_bytes() == PIXELS.tobytes()
    assert set(server.starts) == {1000}


def test_a_server_that_cannot_resume_is_read_from_its_start(server, file):
    Path("file.part").write_bytes(PIXELS.tobytes()[:1000])
    server.ranges = False
    assert download(*file).read_bytes() == PIXELS.tobytes()
    assert server.starts == [0]


def test_a_download_that_was_stopped_at_its_end_is_not_asked_for_again(server, file):
    Path("file.part").write_bytes(PIXELS.tobytes())
    assert download(*file).read_bytes() == PIXELS.tobytes() and server.requests == []


def test_a_spoilt_beginning_is_fetched_again(server, file):
    Path("file.part").write_bytes(b"an error page")
    assert download(*file).read_bytes() == PIXELS.tobytes()


def test_the_hub_comes_first_at_its_pinned_revision_and_only_once(sources):
    assert_right(load_dataset("cifar100"))
    assert {path for path in sources.requests if "cifar" in path} == {
        path for path in sources.files if "parquet" in path
    }
    sources.requests.clear()
    assert_right(load_dataset("cifar100"))
    assert sources.requests == []


def test_a_wrong_checksum_leads_to_the_archive_which_then_stays_the_source(sources):
    sources.files |= {path: b"an error page" for path in sources.files if "train" in path}
    assert_right(load_dataset("cifar100"))
    sources.requests.clear()
    assert_right(load_dataset("cifar100"))
    assert sources.requests == []


def test_with_neither_source_the_remedy_is_a_copy(sources):
    sources.status = 503
    with pytest.raises(IconError, match=r"Service Unavailable.*--root"):
        load_dataset("cifar100")
