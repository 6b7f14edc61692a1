"""What was unpacked, tuned or left out earlier is not taken for today's."""

import os
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
from PIL import Image

from icon_pipeline import open_cache
from icon_pipeline.data import images
from icon_pipeline.encode import tuning
from samples import COLOURS, contents_of, read_dataset


def test_a_file_that_is_replaced_at_the_same_size_and_time_is_read_again():
    def write_archive():
        with tarfile.open("photos.tar", "w") as archive:
            archive.add("one.bmp", "thing/one.bmp")
        return "photos.tar"

    def write_parquet():
        table = pyarrow.table({"image": [Path("one.bmp").read_bytes()], "label": ["thing"]})
        pyarrow.parquet.write_table(table, "photos.parquet", compression="none")
        return "photos.parquet"

    for write in (write_archive, write_parquet):
        sizes = set()
        for colour in ("red", "blue"):
            Image.new("RGB", (8, 8), COLOURS[colour]).save("one.bmp")
            os.utime(name := write(), (0, 0))
            sizes.add(Path(name).stat().st_size)
            assert contents_of(read_dataset(name))[0] == {("thing", colour)}
        assert len(sizes) == 1


def test_tuning_begins_again_if_its_images_have_changed(icon, extract, interrupt_tuning, monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_STEPS", 6)
    command, steps = [*extract, "--fast", "--image-size", 16], interrupt_tuning(4)
    Image.new("RGB", (8, 8), "red").save("photos/train/red/edited.bmp")
    icon.run(130, command)
    Image.new("RGB", (8, 8), "maroon").save("photos/train/red/edited.bmp")
    icon(*command)
    assert steps == [*range(4), *range(6)]


def test_an_image_that_was_left_out_is_tried_again(icon, extract, monkeypatch):
    def short_of_memory(file, *more, read=images._read_deep):
        if file.name.endswith("train/red/003.png"):
            raise MemoryError
        return read(file, *more)

    with monkeypatch.context() as patch:
        patch.setattr(images, "_read_deep", short_of_memory)
        assert [row["reason"] for row in icon.json(*extract)["left_out"]] == ["MemoryError"]
        assert icon.json(*extract)["rows_written"] == 0
    icon("train", "--cache", "photos.zarr", "--method", "ncm")
    summary = icon.json(*extract)
    assert (summary["rows_written"], summary["left_out"]) == (1, [])
    assert len(open_cache("photos.zarr").load("train").labels) == 32
    assert icon.json("evaluate")["check"]["differing"] == 0
