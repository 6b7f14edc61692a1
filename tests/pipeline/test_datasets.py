import csv
import io
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

from icon_core.errors import IconError
from icon_pipeline import open_cache
from icon_pipeline.data.published import IMAGENET100_LISTS
from samples import picture, read_dataset, write_classes


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def test_val_serves_as_the_test_split(photos):
    (photos / "test").rename(photos / "val")
    shutil.rmtree(photos / "val/blue")
    dataset = read_dataset("photos")
    assert dataset.classes == ["blue", "green", "red", "yellow"]
    assert (dataset.split("test").ids[0], dataset.split("test").labels[0]) == ("val/green/000.png", "green")
    assert list(dataset.ids[dataset.are_first(2)][:3]) == [
        "train/blue/000.png",
        "train/blue/001.png",
        "train/green/000.png",
    ]


def test_a_seeded_split_is_made_even_when_a_class_is_called_train():
    write_classes(Path("plain"), 10, {"train": (0, 0, 0), "test": (9, 9, 9), "café au lait": (5, 5, 5)})
    first, again, other = (read_dataset("plain", seed=seed) for seed in (0, 0, 1))
    assert np.bincount(first.split("test").numbers).tolist() == [2, 2, 2]
    assert len({*first.split("train").ids, *first.split("test").ids}) == 30
    assert list(first.splits) == list(again.splits) != list(other.splits)


def test_a_name_that_is_not_utf8():
    touch(os.fsdecode(b"odd/caf\xe9/1.png"))
    assert list(read_dataset("odd").ids) == ["caf\\xe9/1.png"]


def test_a_test_class_without_training_images(photos):
    touch("photos/test/pink/1.png")
    with pytest.raises(IconError, match="no training images: pink"):
        read_dataset("photos")


ROWS = [["a/1.png", "train", "-0.5"], ["b c/é.png", "train", "1.25"], ["a/2.png", "test", ""]]


@given(
    label=st.text("abé ,;\"'=-", min_size=1, max_size=6).map(str.strip).filter(bool),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "My photos", "sep=;"]),
    case=st.sampled_from([str, str.upper, str.title]),
    slash=st.sampled_from("/\\"),
)
def test_a_manifest_reads_the_same_however_it_was_saved(label, delimiter, encoding, ending, title, case, slash):
    touch(*(row[0] for row in ROWS))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending)
    writer.writerows([[title], [case(name) for name in ("path", "label", "split", "hue")]])
    for path, split, hue in ROWS:
        hue = hue.replace(".", ",") if delimiter == ";" else hue
        writer.writerows([[path.replace("/", slash), label, case(split), hue], [""] * 4])
    Path("list.csv").write_bytes(text.getvalue().encode(encoding))
    dataset = read_dataset("list.csv")
    assert (dataset.classes, list(dataset.split("train").ids), list(dataset.split("test").ids)) == (
        [label],
        ["a/1.png", "b c/é.png"],
        ["a/2.png"],
    )
    assert dataset.split("train").factors["hue"].tolist() == [-0.5, 1.25]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,kind\nTom,cat", "no header"),
        ("path,label", "no rows"),
        ("path,label,Label\n1.png,a,b", "more than one column"),
        ("path,label\nnone.png,", "no labelled row"),
        ("path,label\n1.png,cat\n,dog", "line 3: the path is empty"),
        ("path,label\n1.png,cat,black", "line 2: more cells"),
        ('path,label\n1.png,"cat\n2.png,dog\n', "open quote"),
        ("path,label\n1.png,cat\n4.00638E+12,dog", "line 3: a spreadsheet"),
        (f"path,label\n1.png,{'x' * 1001}", "line 2: the label has 1,001 characters"),
        ("path,label,split\n1.png,cat,tarin", "line 2: the split is 'tarin'"),
        ("path,label\n9.png,cat", "None of the files"),
    ],
)
def test_a_bad_manifest_is_refused_by_cause(text, cause):
    touch("1.png")
    Path("list.csv").write_text(text)
    with pytest.raises(IconError, match=cause):
        read_dataset("list.csv")


def test_accents_in_either_form_and_ambiguous_numbers():
    touch("\xe9.png", "2.png")
    Path("list.csv").write_text('path,label,size\ne\u0301.png,\xe9,0.5\n2.png,e\u0301,"1,200"', "utf-8")
    dataset = read_dataset("list.csv", test_share=0)
    assert (dataset.classes, dataset.split("train").factors) == (["\xe9"], {})
    assert Path(dataset.split("train").images[0]).exists()


def test_domains_and_factors_from_a_manifest(icon, photos, clip):
    lines = ["path,label,split,task,angle"]
    for path in sorted(photos.rglob("*.png")):
        number = int(path.stem)
        lines.append(f"{path},{path.parent.name},{path.parts[1]},{['night', 'day'][number % 2]},{number - 1}")
    Path("list.csv").write_text("\n".join(lines))
    icon("extract", "--dataset", "list.csv", "--backbone", clip)
    icon("train", "--cache", "data/list.zarr", "--method", "lda")
    results = icon.json("evaluate")
    assert (results["task_names"], results["counts"]["totals"]) == (["night", "day"], [8, 4])
    angle = results["factors"]["angle"]
    assert [(point["value"], point["accuracy"]) for point in angle["by_value"]] == [(-1, 100), (0, 100), (1, 100)]
    assert (angle["seen"]["rows"], angle["unseen"]["rows"]) == (4, 8)


@pytest.mark.parametrize("class_list", IMAGENET100_LISTS)
@pytest.mark.parametrize("layout", ["folders", "kaggle", "devkit", "packed devkit"])
def test_imagenet_layouts(layout, class_list):
    wnids = IMAGENET100_LISTS[class_list]
    shuffled = ["n15075141", *reversed(wnids)]
    base = "net/ILSVRC/Data/CLS-LOC" if layout == "kaggle" else "net"
    names = {wnid: f"ILSVRC2012_val_{row:08}" for row, wnid in enumerate(shuffled, 1)}
    for wnid, name in names.items():
        touch(f"{base}/train/{wnid}/1.JPEG", f"{base}/val/{wnid * (layout == 'folders')}/{name}.JPEG")
    if layout == "kaggle":
        rows = [f"{name},{wnid} 1 2 3 4" for wnid, name in names.items()]
        Path("net/LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows]))
    if "devkit" in layout:
        data = Path("net/ILSVRC2012_devkit_t12/data")
        data.mkdir(parents=True)
        synsets = np.array(list(enumerate(shuffled, 1)), dtype=[("ILSVRC2012_ID", "i4"), ("WNID", "U9")])
        savemat(data / "meta.mat", {"synsets": synsets})
        (data / "ILSVRC2012_validation_ground_truth.txt").write_text("\n".join(map(str, range(1, 102))))
        if layout == "packed devkit":
            with tarfile.open("net/ILSVRC2012_devkit_t12.tar.gz", "w:gz") as archive:
                archive.add(data.parent, data.parent.name)
            shutil.rmtree(data.parent)
    dataset = read_dataset("imagenet100", Path("net"), class_list=class_list)
    assert [Path(name).stem for name in dataset.split("test").ids] == [names[wnid] for wnid in wnids]
    assert dataset.split("train").numbers.tolist() == dataset.split("test").numbers.tolist() == list(range(100))
    assert len(set(dataset.classes)) == 100


def test_imagenet_brings_its_names_and_exemplars(icon, clip):
    for wnid in IMAGENET100_LISTS["first100"]:
        for split in ("train", "val"):
            touch(f"net/{split}/{wnid}/1.JPEG")
            picture((int(wnid[1:]) % 255, 9, 9)).save(f"net/{split}/{wnid}/1.JPEG")
    command = "extract", "--dataset", "imagenet100", "--root", "net", "--backbone", clip
    icon(*command)
    assert open_cache("data/imagenet100.zarr").class_names[:2] == ["tench", "goldfish"]
    results = icon.json("train", "--cache", "data/imagenet100.zarr", "--method", "replay", "--tasks", 1)
    assert results["config"]["memory"] == 1000
    assert "no images for n0" in icon.fails(*command, "--class-list", "cmc")
