"""Folders and archives as people have them. An image's colour is its class, so any wrong label shows."""

import shutil
import tarfile
import tracemalloc
import unicodedata
import zipfile
from pathlib import Path

import pytest

from icon_core.errors import IconError
from icon_pipeline.data.images import image_digest
from icon_pipeline.data.sources import dataset_name
from icon_pipeline.options import ReadingOptions
from samples import COLOURS, RIGHT, contents_of, picture, read_dataset, write_classes, write_flat


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("training_set", "validation_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/images", "valid/images"),
        ("cats_train", "cats_test"),
        ("archive/set/train", "archive/set/test"),
    ],
)
def test_split_folders_under_other_names_or_nested(train, test):
    write_classes(Path("data", train), 3), write_classes(Path("data", test), 2, seed=50)
    assert contents_of(read_dataset("data")) == (RIGHT, 12, 8)


def test_splits_inside_each_class():
    for name, colour in COLOURS.items():
        write_classes(Path("data", name), 2, {"train": colour, "test": colour})
    assert contents_of(read_dataset("data")) == (RIGHT, 8, 8)


@pytest.mark.parametrize("unlabelled", ["test", "test/images", "test/unknown"])
def test_an_unlabelled_test_folder_gives_way_to_val(unlabelled):
    write_classes(Path("data/train"), 3), write_classes(Path("data/val"), 2), write_flat(Path("data", unlabelled), 1)
    dataset = read_dataset("data")
    assert contents_of(dataset) == (RIGHT, 12, 8)
    assert (dataset.origin.split_source, dataset.origin.passed_over) == (["val/"], ["images: test/ (4)"])


def test_tiny_imagenet():
    for name, colour in COLOURS.items():
        write_classes(Path("data/train", name), 3, {"images": colour})
        Path("data/train", name, f"{name}_boxes.txt").write_text("000.png\t0\t0\t9\t9\n")
    rows = write_flat(Path("data/val/images"), 2)
    Path("data/val/val_annotations.txt").write_text("".join(f"{file}\t{name}\t0\t0\t9\t9\n" for file, name, _ in rows))
    write_flat(Path("data/test/images"), 1)
    assert contents_of(read_dataset("data")) == (RIGHT, 12, 8)


def test_a_folder_one_level_too_high():
    write_classes(Path("data/images"), 5)
    with pytest.raises(IconError, match=r"--dataset \S*data/images.*--layout top"):
        read_dataset("data")
    assert read_dataset("data", layout="top").classes == ["images"]


def test_classes_under_groups_have_two_readings():
    write_classes(Path("data/cold"), 5, {name: COLOURS[name] for name in ("blue", "green")})
    write_classes(Path("data/warm"), 5, {name: COLOURS[name] for name in ("red", "yellow")})
    merged = read_dataset("data")
    assert merged.classes == ["cold", "warm"] and "--layout leaves" in merged.origin.warnings[0]
    assert not read_dataset("data", layout="top").origin.warnings
    assert contents_of(read_dataset("data", layout="leaves")) == (RIGHT, 16, 4)


def test_domains_are_asked_about():
    write_classes(Path("data/photo"), 5), write_classes(Path("data/sketch"), 5, seed=50)
    with pytest.raises(IconError, match=r"--domains.*--layout leaves.*--layout top"):
        read_dataset("data")
    dataset = read_dataset("data", domains=True)
    assert (
        contents_of(dataset) == (RIGHT, 32, 8) and list(dataset.split("test").tasks) == ["photo"] * 4 + ["sketch"] * 4
    )
    with pytest.raises(IconError, match="no class folders"):
        read_dataset("data/photo", domains=True)


@pytest.mark.parametrize("target", ["..", "../..", "../blue", "."])
def test_a_link_never_gives_an_image_a_second_label(target):
    write_classes(Path("data"), 5)
    Path("data/red/link").symlink_to(target)
    assert contents_of(read_dataset("data")) == (RIGHT, 16, 4)


def test_a_class_that_is_a_link_elsewhere_is_read():
    write_classes(Path("data"), 5)
    Path("data/red").symlink_to(Path(shutil.move("data/red", "elsewhere")).absolute())
    assert contents_of(read_dataset("data")) == (RIGHT, 16, 4)


def test_both_forms_of_an_accented_name_are_one_class():
    forms = [unicodedata.normalize(form, "café") for form in ("NFD", "NFC")]
    for split, form in zip(("train", "test"), forms, strict=True):
        write_classes(Path("data", split), 2, {form: (1, 2, 3), "tea": (4, 5, 6)})
    assert read_dataset("data").classes == [forms[1], "tea"]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_archives(photos, kind, wrapped):
    archive = shutil.make_archive("packed", kind, *((".", "photos") if wrapped else ("photos",)))
    dataset = read_dataset(archive)
    assert contents_of(dataset) == (RIGHT, 32, 12) and dataset_name(archive, ReadingOptions()) == "packed"
    assert list(dataset.ids) == list(read_dataset("photos").ids)


def test_a_changed_archive_is_unpacked_again_and_a_cut_one_is_refused(photos):
    read_dataset(shutil.make_archive("packed", "zip", "photos"))
    with zipfile.ZipFile("packed.zip", "a") as archive:
        archive.write("photos/test/red/000.png", "train\\red\\from windows.png")
    assert contents_of(read_dataset("packed.zip")) == (RIGHT, 33, 12)
    assert len(list(Path("data/unpacked").glob("packed-*"))) == 1
    Path("cut.zip").write_bytes(Path("packed.zip").read_bytes()[:999])
    with pytest.raises(IconError, match="Could not unpack"):
        read_dataset("cut.zip")


def test_no_member_of_an_archive_lands_outside_its_folder(photos):
    with tarfile.open("packed.tar", "w") as archive:
        archive.add("photos/test/red/000.png", "../../../outside.png")
    with pytest.raises(IconError, match="Could not unpack"):
        read_dataset("packed.tar")
    assert not list(Path().rglob("outside.png"))


def test_a_tar_may_have_links_and_needs_no_filter_of_pythons(photos, monkeypatch):
    monkeypatch.delattr(tarfile.TarFile, "extractall")
    Path("photos/train/red/hard.png").hardlink_to("photos/train/red/000.png")
    Path("photos/train/red/soft.png").symlink_to("../../test/red/000.png")
    Path("photos/train/alias").symlink_to("red")
    assert contents_of(read_dataset(shutil.make_archive("packed", "tar", ".", "photos"))) == (RIGHT, 34, 12)


def test_a_zip_from_macos_keeps_its_accents(photos):
    with zipfile.ZipFile("packed.zip", "w") as archive:
        archive.write("photos/test/red/000.png", "cafe##/1.png")
    Path("packed.zip").write_bytes(Path("packed.zip").read_bytes().replace(b"cafe##", "cafe\u0301".encode()))
    assert read_dataset("packed.zip").classes == ["caf\xe9"]


def test_a_large_file_is_hashed_piece_by_piece():
    Path("large.png").write_bytes(content := bytes(2**24))
    tracemalloc.start()
    key, (_, peak) = image_digest("large.png"), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert key == image_digest(content) and peak < 2**21


def test_what_was_understood_comes_before_the_backbone_is_loaded(icon, photos):
    Path("photos/notes.pdf").touch(), Path("photos/train/pink").mkdir()
    picture((1, 2, 3)).save("photos/train/stray.png")
    icon.fails("extract", "--dataset", photos, "--backbone", "no:such")
    assert [" ".join(line.split()) for line in icon.err.splitlines()[:7]] == [
        "Layout a folder for each class",
        "Classes 4: blue, green, red, yellow",
        "Rows 32 train, 12 test",
        "Test split test/",
        "Passed over images: train/stray.png",
        "Passed over other files: notes.pdf",
        "Passed over folders with no images: train/pink",
    ]


def test_learn_says_what_it_understood(icon, model):
    write_classes(Path("more/a"), 2, {"pink": (250, 120, 200)}), write_classes(Path("more/b"), 2, {"grey": (99,) * 3})
    learned = icon.json("learn", model, "--dataset", "more", "--layout", "leaves", "--out", "more.icon")
    assert "2: grey, pink" in icon.err and set(learned["added"]) == {"grey", "pink"}


@pytest.mark.parametrize("command", ["extract", "import", "train", "export"])
def test_an_out_that_links_to_itself(icon, extract, cache, command):
    Path("loop").symlink_to("loop")
    train = "train", "--cache", cache, "--method", "ncm"
    icon(*train, "--out", "run")
    commands = {"extract": extract, "import": ("import", "blobs.npz"), "train": train, "export": ("export", "run")}
    assert "loop" in icon.fails(*commands[command], "--out", "loop")


@pytest.mark.parametrize("name", ["imagenet-r", "imagenet-a"])
@pytest.mark.parametrize("folders", [[""], ["train", "test"]], ids=["as shipped", "LAMDA-PILOT"])
def test_imagenets_variants_have_readable_names(name, folders):
    for folder in folders:
        write_classes(Path("root", name, folder), 5, {"n01443537": (9, 9, 9), "n01484850": (1, 2, 3)})
    dataset = read_dataset(name, Path("root"))
    assert dataset.classes == ["goldfish", "great white shark"]
    assert (
        len(dataset.split("test").ids) == (10 if len(folders) == 2 else 2)
        and "200 classes" in dataset.origin.warnings[0]
    )
    with pytest.raises(IconError, match="WordNet"):
        read_dataset(name, write_classes(Path("other"), 2))


def test_cub_as_shipped_keeps_its_split():
    root = Path("root/CUB_200_2011")
    write_classes(root / "images", 3, {"001.Black_footed_Albatross": (9, 9, 9), "017.Cardinal": (200, 0, 0)})
    files = sorted(path.relative_to(root / "images").as_posix() for path in root.rglob("*.png"))[::-1]
    (root / "images.txt").write_text("".join(f"{n} {file}\n" for n, file in enumerate(files, 1)))
    (root / "train_test_split.txt").write_text("".join(f"{n} {n % 2}\n" for n in range(1, 7)))
    Path("root/attributes.txt").touch()
    packed = Path(shutil.make_archive("cub", "gztar", "root")).rename("CUB_200_2011.tgz")
    for dataset in (read_dataset("cub200", Path("root")), read_dataset(str(root)), read_dataset(str(packed))):
        assert dataset.classes == ["Black footed Albatross", "Cardinal"]
        assert sorted(dataset.split("test").ids) == sorted(files[1::2])
