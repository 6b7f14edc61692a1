"""Whether heat maps tell the truth: python heat_maps.py FOLDER CLASS [BACKBONE]

FOLDER has train/ and test/. A fifth of each of 30 test images is covered in grey. Then CLASS gets a mark in all its
training images, and in 20 test images, and the model is trained again.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from icon_pipeline import IconClassifier, extract, load_model
from icon_pipeline.data.folders import find_images
from icon_pipeline.encode.pixels import decode
from icon_pipeline.operations import explaining
from icon_pipeline.options import DEFAULT_BACKBONE
from icon_pipeline.runs import store

MARK = 0.25  # of the side


def trained(photos, backbone, out):
    cache = extract(photos, out / "cache.zarr", backbone=backbone)
    train = cache.load("train")
    classifier = IconClassifier(inner_dimensions=cache.inner_dimensions)
    classifier.fit(train.features, np.array(cache.class_names)[train.labels]).save(out / "model.icon", cache)
    return out / "model.icon"


def explained(path, files):
    return [one.as_json() for one in explaining.explain(store.load_model(path), files, None)]


def covering(path, files, random):
    predictor, rule = load_model(path), store.load_model(path).load_backbone().preprocessing
    drops = []
    for one in explained(path, files):
        pixels, heat = np.asarray(decode(one["path"], rule)), np.array(one["heat"])
        blob = np.asarray(Image.fromarray(random.random((4, 4), "f")).resize(heat.shape, Image.Resampling.BILINEAR))
        fifths = (cells >= np.quantile(cells, 0.8) for cells in (heat, random.random(heat.shape), blob))
        masks = (np.asarray(Image.fromarray(fifth).resize(pixels.shape[:2]))[..., None] for fifth in fifths)
        covered = predictor.predict_proba([np.where(mask, 128, pixels) for mask in masks])
        drops.append(one["probability"] - covered[:, predictor.class_names.index(one["label"])])
    print("Covering a fifth costs {:.3f} if hottest, {:.3f} if scattered, {:.3f} if blobs".format(*np.mean(drops, 0)))


def mark(file, random):
    """Returns its corner, as shares of the side."""
    image = Image.open(file).convert("RGB")
    side = min(image.size)
    image = image.crop((0, 0, side, side)).resize((224, 224))
    left, top = corner = random.uniform(0, 1 - MARK, 2)
    (draw := ImageDraw.Draw(image)).rectangle([224 * one for one in (left, top, left + MARK, top + MARK)], "white")
    draw.text((224 * left + 4, 224 * top + 14), "ACE", "red", ImageFont.load_default(24))
    image.save(file, "PNG")
    return corner


def main(folder, name, backbone=DEFAULT_BACKBONE):
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        photos = shutil.copytree(folder, Path(scratch, "photos"))
        path = trained(photos, backbone, Path(scratch))
        covering(path, random.choice(find_images(photos / "test"), 30, replace=False).tolist(), random)
        tested = find_images(photos / "test" / name)[:20]
        corners = {file: mark(file, random) for file in (*find_images(photos / "train" / name), *tested)}
        found = []
        for one in explained(trained(photos, backbone, Path(scratch)), tested):
            cell = 1 / len(heat := np.array(one["heat"]))
            hottest = (np.array(np.unravel_index(heat.argmax(), heat.shape))[::-1] + 0.5) * cell
            found.append((abs(hottest - corners[one["path"]] - MARK / 2) < (MARK + cell) / 2).all())
        print(f"The hottest cell touches the mark in {sum(found)} of {len(found)} images")


if __name__ == "__main__":
    main(*sys.argv[1:])
