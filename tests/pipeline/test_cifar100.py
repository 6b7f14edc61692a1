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
from torchvision.datasets import CIFAR100

from icon_core.errors import IconError
from icon_pipeline.data import published
from icon_pipeline.data.images import read_image
from samples import read_dataset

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
    assert list(dataset.split("test").labels) == ["crab", "apple", "worm"]
    assert np.array_equal([read_image(image) for image in dataset.split("train").images], PIXELS)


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
        assert_right(read_dataset("cifar100", root))


def test_a_pickle_never_runs_code():
    class Touch:
        def __reduce__(self):
            return open, ("ran", "w")

    for split in ("train", "test"):
        Path(split).write_bytes(pickle.dumps(Touch()))
    with pytest.raises(IconError, match="refused"):
        read_dataset("cifar100", Path())
    assert not Path("ran").exists()


def test_a_truncated_archive():
    Path("cut.tar.gz").write_bytes(archive_of(files_of("cifar-100-python/{}"))[:5000])
    with pytest.raises(IconError, match="Could not unpack"):
        read_dataset("cifar100", Path("cut.tar.gz"))


@pytest.fixture
def sources(server, monkeypatch):
    """Both sources of CIFAR-100, on the local server."""
    archive = server.files["/cifar-100-python.tar.gz"] = archive_of(files_of("cifar-100-python/{}"))
    monkeypatch.setattr(CIFAR100, "url", f"{server.url}/cifar-100-python.tar.gz")
    monkeypatch.setattr(CIFAR100, "tgz_md5", hashlib.md5(archive).hexdigest())
    for name, raw in files_of("cifar100/{}-00000-of-00001.parquet").items():
        server.files[f"/datasets/uoft-cs/cifar100/resolve/{published.CIFAR100_REVISION['revision']}/{name}"] = raw
        monkeypatch.setitem(published.CIFAR100_SHA256, name, hashlib.sha256(raw).hexdigest())
    return server


def test_the_hub_comes_first_at_its_pinned_revision_and_only_once(sources):
    assert_right(read_dataset("cifar100"))
    assert {path for path in sources.requests if "cifar" in path} == {
        path for path in sources.files if "parquet" in path
    }
    sources.requests.clear()
    assert_right(read_dataset("cifar100"))
    assert sources.requests == []


def test_a_wrong_checksum_leads_to_the_archive_which_then_stays_the_source(sources):
    sources.files |= {path: b"an error page" for path in sources.files if "train" in path}
    assert_right(read_dataset("cifar100"))
    sources.requests.clear()
    assert_right(read_dataset("cifar100"))
    assert sources.requests == []


def test_with_neither_source_the_remedy_is_a_copy(sources):
    sources.status = 503
    with pytest.raises(IconError, match=r"Service Unavailable.*\n.*--root"):
        read_dataset("cifar100")


def test_an_archive_that_was_cut_short_is_fetched_again(sources):
    sources.files = {path: content for path, content in sources.files.items() if "parquet" not in path}
    Path("data/downloads").mkdir(parents=True)
    Path("data/downloads/cifar-100-python.tar.gz").write_bytes(sources.files["/cifar-100-python.tar.gz"][:999])
    assert_right(read_dataset("cifar100"))
