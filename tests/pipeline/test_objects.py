"""Datasets and backbones that are given as Python objects, through the real libraries."""

from pathlib import Path

import datasets as hugging_face
import numpy as np
import pytest
import torch
from torchvision import datasets, transforms

from icon_core import IconError
from icon_pipeline import extract as extract_in_python
from icon_pipeline import load_model, open_cache
from samples import COLOURS, RIGHT, contents_of, read_dataset

NAMES = sorted(COLOURS)
NAMED = hugging_face.ClassLabel(names=NAMES)


def on_the_hub(folder, relabel=lambda label, row: label, kind=NAMED, **more):
    files = sorted(Path("photos", folder).rglob("*.png"))
    labels = [relabel(NAMES.index(file.parent.name), row) for row, file in enumerate(files)]
    dataset = hugging_face.Dataset.from_dict({"image": list(map(str, files)), "label": labels, **more})
    return dataset.cast_column("image", hugging_face.Image()).cast_column("label", kind)


def read(given, **columns):
    return read_dataset(given, columns=columns, test_share=0.25)


@pytest.mark.parametrize("kind", ["PyTorch", "tensors", "Hugging Face"])
def test_a_dataset_object_gives_what_its_folder_does(icon, extract, clip, kind):
    icon(*extract)
    transform = transforms.ToTensor() if kind == "tensors" else None
    splits = {split: datasets.ImageFolder(f"photos/{split}", transform) for split in ("train", "test")}
    if kind == "Hugging Face":
        splits = hugging_face.DatasetDict({split: on_the_hub(split) for split in splits})
    cache, expected = extract_in_python(splits, "own.zarr", backbone=clip, precision="fp32"), open_cache("photos.zarr")
    assert cache.class_names == expected.class_names
    for split in splits:
        assert np.array_equal(cache.load(split).labels, expected.load(split).labels)
        np.testing.assert_allclose(cache.load(split).features, expected.load(split).features, atol=3e-3)
    assert len(extract_in_python(splits["train"], "drawn.zarr", backbone=clip).load("test").labels) == 8
    with pytest.raises(IconError, match="must be a pair"):
        extract_in_python([1, 2], "bad.zarr", backbone=clip)


@pytest.mark.parametrize("missing", [None, -1])
@pytest.mark.parametrize("form", [None, "numpy"])
def test_missing_labels_are_unlabelled(photos, missing, form):
    splits = {
        "train": on_the_hub("train", lambda label, row: label if row % 8 else missing),
        "validation": on_the_hub("test"),
        "test": on_the_hub("train", lambda *_: missing),
    }
    dataset = read(hugging_face.DatasetDict(splits).with_format(form))
    assert contents_of(dataset) == (RIGHT, 28, 12) and len(dataset.split("unlabelled")) == 36


def test_a_list_of_labels_is_one_label_or_none_or_tags(photos):
    lists = hugging_face.List(NAMED)
    assert contents_of(read(on_the_hub("train", lambda label, row: [label][: row % 2], lists))) == (RIGHT, 12, 4)
    tagged = read(on_the_hub("train", lambda label, row: [label, 0], lists))
    assert tagged.has_tags and tagged.classes == sorted(NAMED.names)
    assert tagged.targets[:, tagged.classes.index(NAMED.names[0])].all()


@pytest.mark.parametrize("open_dataset", [lambda: on_the_hub("train"), lambda: datasets.ImageFolder("photos/train")])
def test_a_corrupt_image_is_left_out(photos, clip, open_dataset):
    Path("photos/train/blue/000.png").write_bytes(b"not a picture")
    Path("photos/train/red/001.png").write_bytes(Path("photos/train/red/001.png").read_bytes()[:200])
    cache = extract_in_python(open_dataset(), "own.zarr", backbone=clip, test_share=0)
    assert [row["id"] for row in cache.describe()["left_out"]] == ["train/0", "train/17"]


def test_columns_of_splits_and_groups_are_followed(photos):
    assert contents_of(read(on_the_hub("train", split=["train", "test"] * 16))) == (RIGHT, 16, 16)
    patients = on_the_hub("train", patient_id=[row // 4 for row in range(32)])
    dataset = read(patients)
    assert all(dataset.split("test").groups) and not set(dataset.split("test").groups) & set(
        dataset.split("train").groups
    )


def test_a_folder_of_save_to_disk_is_named(icon, photos):
    on_the_hub("train").save_to_disk("saved")
    assert "load_from_disk" in icon.fails("extract", "--dataset", "saved")


@pytest.mark.parametrize("resize", [20, (20, 20), 16])
def test_a_module_of_ones_own(icon, photos, resize):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Flatten(), torch.nn.Dropout())
    steps = [transforms.Resize(resize), transforms.CenterCrop(16), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))])
    cache = extract_in_python(photos, "own.zarr", backbone=module, preprocessing=transform, precision="fp32")
    assert module.training
    with torch.no_grad():
        expected = module.eval()(torch.stack([image for image, _ in datasets.ImageFolder(photos / "test", transform)]))
    np.testing.assert_allclose(cache.load("test").features, expected, atol=3e-3)

    icon("train", "--cache", "own.zarr", "--method", "ncm", "--out", "run")
    assert load_model("run", backbone=module).predict("photos/test/red/000.png")[0]["label"] == "red"
    assert "backbone=module" in icon.fails("predict", "run", "photos/test")
    torch.nn.init.ones_(module[0].bias)
    with pytest.raises(IconError, match="weights_hash"):
        load_model("run", backbone=module)
    with pytest.raises(IconError, match="RandomHorizontalFlip"):
        extract_in_python(photos, "bad", backbone=module, preprocessing=transforms.RandomHorizontalFlip())


class Pooled(torch.nn.Module):
    def __init__(self, pool):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.pool = torch.nn.Conv2d(3, 8, 4, 4), pool

    def forward(self, images):
        return self.pool(self.layer(images), (2, 3))


def test_a_module_whose_code_has_changed_is_another_backbone(icon, photos):
    def cache(pool, out, precision):
        options = {"backbone": Pooled(pool), "preprocessing": {"size": 16}, "precision": precision}
        return extract_in_python(photos, out, **options).load("test").features

    cache(torch.mean, "mean.zarr", "int8")
    np.testing.assert_allclose(
        cache(torch.amax, "max.zarr", "int8"), cache(torch.amax, "exact.zarr", "fp32"), atol=0.02
    )
    with pytest.raises(IconError, match="another feature for the same image"):
        cache(torch.amax, "mean.zarr", "int8")
    icon("train", "--cache", "mean.zarr", "--method", "ncm", "--out", "run")
    with pytest.raises(IconError, match="another feature for the same image"):
        load_model("run", backbone=Pooled(torch.amax))
