"""Ordinary datasets that would give a wrong result, or a flattering score."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pydicom
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from scipy.ndimage import gaussian_filter

from icon_core import IconError, Task
from icon_core.learner import seeded
from icon_core.methods.icon.default import folds, held_out
from icon_core.statistics.moments import ShrunkMoments
from icon_pipeline import load_model, open_cache
from icon_pipeline.data.copies import with_copies_found
from icon_pipeline.data.images import read_image
from icon_pipeline.options import ReadingOptions
from samples import COLOURS, RIGHT, contents_of, picture, read_dataset, write_classes, write_flat

COPIES = {
    "the same": lambda image: image,
    "smaller": lambda image: image.resize((70, 70)),
    "mirrored": ImageOps.mirror,
    "turned": lambda image: image.rotate(90),
    "tilted": lambda image: image.rotate(12, Image.Resampling.BILINEAR),
}


def scene(seed):
    values = gaussian_filter(np.random.default_rng(seed).normal(size=(96, 96, 3)), (3, 3, 0))
    return Image.fromarray((128 + 400 * values).clip(0, 255).astype(np.uint8))


def save(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write(file, *rows):
    Path(file).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return file


def originals(split):
    return {Path(name).name.split("_")[0] for name in open_cache("photos.zarr").load(split).ids}


@pytest.mark.parametrize("copy", COPIES)
def test_copies_stay_on_one_side_also_when_they_come_later(icon, extract, copy):
    for number in range(20):
        save(scene(number), f"scenes/{'ab'[number % 2]}/{number}_0.jpg", quality=95)
        save(COPIES[copy](scene(number)), f"scenes/{'ab'[number % 2]}/{number}_1.jpg", quality=75)
    icon(*extract, "--dataset", "scenes")
    tested = originals("test")
    assert len(tested) == 4 and not tested & originals("train")
    for number in range(20):
        save(scene(number), f"scenes/{'ab'[number % 2]}/{number}_2.png")
    assert icon.json(*extract, "--dataset", "scenes")["tables"]["test"]["rows"] == 12 and originals("test") == tested


def test_a_fixed_cameras_images_are_no_copies():
    for number in range(24):
        ImageDraw.Draw(image := scene(0)).ellipse([value := 8 + 3 * number, 40, value + 8, 48], "white")
        save(image, f"camera/thing/{number}.png")
        noise = np.random.default_rng(number).normal(0, 2, (96, 96, 3))
        save(Image.fromarray((np.array(scene(0)) + noise).clip(0, 255).astype(np.uint8)), f"camera/empty/{number}.png")
    assert not with_copies_found(read_dataset("camera"), ReadingOptions()).copy_of.any()


def test_copies_in_a_given_test_split_are_not_scored(icon, extract, photos):
    shutil.copy(photos / "train/red/003.png", photos / "test/red/again.png")
    ImageOps.mirror(Image.open(photos / "train/blue/001.png")).save(photos / "test/blue/mirrored.png")
    assert icon.json(*extract)["test_copies"] == 2 and "test/red/again.png" in icon.err
    results = icon.json("train", "--cache", "photos.zarr", "--method", "ncm", "--tasks", 1, "--out", "run")
    assert results["counts"]["totals"] == [12] and "2 test images" in icon.err
    found = icon.json("evaluate", "run", "--dataset", photos)
    assert (found["images"], found["already_learned"]) == (12, 2)


def test_validation_follows_the_groups(icon, extract):
    rows = [(f"{patient}_{shot}.png", "ab"[patient % 2], patient) for patient in range(40) for shot in range(3)]
    for number, (file, _, patient) in enumerate(rows):
        picture(np.random.default_rng(patient).integers(256, size=3), number).save(file)
    icon(*extract, "--dataset", write("m.csv", ("path", "label", "patient_id"), *rows))
    icon("train", "--cache", "photos.zarr", "--method", "ncm", "--validation", 0.3, "--out", "run")
    found = icon.json("learn", "run", "--cache", "photos.zarr", "--out", "model")
    assert found["updated"] and all(count % 3 == 0 for count in found["updated"].values())
    train = open_cache("photos.zarr").load("train")
    is_learned = load_model("run")._model.ledger.has_learned(train)
    assert not set(train.groups[is_learned]) & set(train.groups[~is_learned])


def test_calibration_follows_the_groups():
    groups = torch.arange(120) // 4
    task = Task(0, torch.randn(120, 8), groups % 3, 3, groups=groups)
    parts = [
        held_out(task),
        *(torch.isin(torch.arange(120), rows) for rows, _ in folds(task, ShrunkMoments(8, 1), False)),
    ]
    assert len(parts) == 6 and all(part.any() and not torch.isin(groups[part], groups[~part]).any() for part in parts)


@pytest.mark.parametrize(("colour", "classes"), [("red", ["red"]), ("blue", ["Red", "red"])])
def test_spellings_are_one_class_unless_their_images_differ(icon, extract, colour, classes):
    write_classes(Path("two"), 8, {"red": COLOURS["red"]}), write_classes(Path("two"), 5, {"Red": COLOURS[colour]}, 50)
    icon(*extract, "--dataset", "two")
    assert open_cache("photos.zarr").class_names == classes
    assert icon.json(*extract, "--dataset", "two")["changes"] is None


@pytest.mark.parametrize(
    ("folders", "cells", "outcome"),
    [
        ("1-2 3-5", "2-Jan 05. Mrz", "1-2 3-5"),
        ("1-2 10-19", "1/2/2026 Oct-19", "1-2 10-19"),
        ("4006381333931 4006381333948", "4.00638E+12 4.00638E+12", "4006381333931 4006381333948"),
        ("x y", "2026-01-02 2026-01-03", "2026-01-02 2026-01-03"),
        ("x y", "2-Jan 10+", "spreadsheet.*date"),
        ("x y", "1/2/2026 20-29", "spreadsheet.*date"),
        ("x y", "4.00638E+12 5.01E+12", "spreadsheet.*scientific"),
    ],
)
def test_what_a_spreadsheet_did_to_a_label_is_undone_or_refused(folders, cells, outcome):
    rows = list(zip((f"{folder}/1.png" for folder in folders.split()), cells.split(maxsplit=1), strict=True))
    for file, _ in rows:
        save(picture(COLOURS["red"]), file)
    write("m.csv", ("path", "label"), *rows)
    if outcome.startswith("spreadsheet"):
        with pytest.raises(IconError, match=outcome):
            read_dataset("m.csv")
        assert len(read_dataset("m.csv", keep_label=cells.split()).classes) == 2
    else:
        assert list(read_dataset("m.csv").labels) == outcome.split()


@pytest.mark.parametrize(
    "form",
    [
        lambda file, label, split: (split.upper(), f"gs://bucket/images/{file}", label),
        lambda file, label, split: ({"train": "training"}.get(split, split), f"images/{file}", label, ""),
        lambda file, label, split: (label, f"images/{file}", split),
    ],
)
def test_a_table_with_no_header(form):
    rows = [form(file, label, "train" if place else "test") for file, label, place in write_flat(Path("images"))]
    assert contents_of(read_dataset(write("m.csv", *rows))) == (RIGHT, 16, 4)


def test_annotators_who_agree_give_one_row_and_a_corrected_label_counts():
    rows = [(f"images/{file}", label, place) for file, label, place in write_flat(Path("images"))]
    twice = [
        (file, label if place else "wrong", "" if place else label, who) for file, label, place in rows for who in "ab"
    ]
    dataset = read_dataset(write("m.csv", ("path", "label", "corrected_label", "annotator"), *twice))
    assert contents_of(dataset) == (RIGHT, 16, 4)


def test_masks_are_no_training_images(photos):
    for path in list(photos.glob("train/*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem}_mask"))
    for name in COLOURS:
        shutil.copytree(photos / "train" / name, f"scans/{name}/images", ignore=shutil.ignore_patterns("*mask*"))
        shutil.copytree(photos / "test" / name, f"scans/{name}/masks")
    picture(COLOURS["red"]).save(photos / "train/red/gas_mask.png")
    assert contents_of(read_dataset("photos")) == (RIGHT, 33, 12) and len(read_dataset("scans")) == 32


def test_a_workbook():
    numbers = {name: number for number, name in enumerate(COLOURS)}
    manifest = [
        ["My images"],
        [],
        ["File", "Class"],
        *([file, numbers[label]] for file, label, _ in write_flat(Path("x"))),
    ]
    for file, rows in {"x/m.xlsx": manifest, "names.xlsx": [["id", "name"], *enumerate(COLOURS)]}.items():
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(file)
    assert contents_of(read_dataset("x", class_names=Path("names.xlsx"))) == (RIGHT, 16, 4)


@pytest.mark.parametrize(
    ("kind", "tags", "expected"),
    [
        ("MONOCHROME2", {}, [0, 68, 255]),
        ("MONOCHROME1", {}, [255, 187, 0]),
        (
            "MONOCHROME2",
            {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": 0, "WindowWidth": 400},
            [0, 191, 255],
        ),
    ],
)
def test_dicom(kind, tags, expected):
    dataset = pydicom.Dataset()
    dataset.update(tags | {"SOPClassUID": pydicom.uid.CTImageStorage})
    dataset.set_pixel_data(np.array([[0, 1100, 4095]], np.uint16), kind, 12)
    Path("scans/head").mkdir(parents=True), dataset.save_as("scans/head/IM0001", enforce_file_format=True)
    (image,) = read_dataset("scans").images
    assert np.asarray(read_image(image))[0, :, 0].tolist() == expected


def test_python_predicts_what_a_service_is_sent(model):
    path, loaded = Path("photos/test/red/000.png"), load_model(model)
    pixels, content = np.asarray(Image.open(path)), path.read_bytes()
    (expected,) = loaded.predict(content)
    with path.open("rb") as file:
        for image in (io.BytesIO(content), file, bytearray(content), pixels.tolist()):
            assert loaded.predict(image) == [expected]
    assert len(loaded.predict([pixels.tolist()] * 2)) == 2
    with pytest.raises(IconError, match="255 twice"):
        loaded.predict(pixels / 255 / 255)


def test_a_redirected_result_is_utf_8(icon):
    np.savez("x.npz", **{"train/features": np.eye(2), "train/labels": ["猫", "żółw"]})
    icon("import", "x.npz", "--out", "x.zarr")
    command = sys.executable, "-m", "icon_pipeline", "info", "x.zarr"
    assert "猫" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}).decode()


def test_seeding_on_the_cpu_leaves_the_gpus_seed_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: pytest.fail("it was overwritten"))
    with seeded(1):
        first = torch.rand(2)
    with seeded(1):
        assert torch.equal(first, torch.rand(2))
