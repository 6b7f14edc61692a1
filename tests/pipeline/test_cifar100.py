import hashlib
import http.server
import io
import pickle
import tarfile
import threading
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


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path not in self.server.files:
            self.send_error(404)
            return
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.ranges else 0
        self.server.starts.append(start)
        body = self.server.files[self.path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: self.server.cut_after])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.starts, server.ranges, server.cut_after = {}, [], True, None
    server.url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(cifar100, "ARCHIVE_URL", f"{server.url}/cifar-100-python.tar.gz")
    monkeypatch.setattr(cifar100, "HUB_URL", f"{server.url}/resolve/main")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_is_named_and_resumes(server, ranges):
    server.files["/file"], server.cut_after = (content := PIXELS.tobytes()), 1000
    arguments = f"{server.url}/file", Path("file"), "md5", hashlib.md5(content).hexdigest()
    with pytest.raises(DownloadFailed, match="cut off"):
        download(*arguments)
    assert not Path("file").exists()
    server.cut_after, server.ranges = None, ranges
    assert download(*arguments).read_bytes() == content
    assert server.starts == [0, 1000, 2000, 3000 * ranges]


def test_the_first_source_is_fetched_once(server, monkeypatch):
    server.files["/cifar-100-python.tar.gz"] = content = archive_of(files_of("cifar-100-python/{}"))
    monkeypatch.setattr(cifar100, "ARCHIVE_MD5", hashlib.md5(content).hexdigest())
    for _ in range(2):
        assert_right(load_dataset("cifar100"))
    assert server.starts == [0]


def test_a_wrong_checksum_leads_to_the_second_source(server):
    server.files["/cifar-100-python.tar.gz"] = b"an error page"
    with pytest.raises(IconError, match="--root"):
        load_dataset("cifar100")
    for name, raw in files_of("cifar100/{}-00000-of-00001.parquet").items():
        server.files[f"/resolve/main/{Path(name).name}"] = raw
        server.files[f"/raw/main/{Path(name).name}"] = f"oid sha256:{hashlib.sha256(raw).hexdigest()}\n".encode()
    assert_right(load_dataset("cifar100"))
