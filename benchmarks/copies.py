"""How well copies are told from images that look alike: python copies.py FOLDER…

Each folder has one folder of images for each class.
"""

import io
import sys

import numpy as np
from PIL import Image, ImageOps

from icon_pipeline.data.copies import with_copies_found
from icon_pipeline.data.sources import load_dataset
from icon_pipeline.data.table import ImageTable
from icon_pipeline.options import ReadingOptions

PLANTED = 60
CHANGES = {
    "saved again": lambda image: image,
    "halved": lambda image: image.resize((max(32, image.width // 2), max(32, image.height // 2))),
    "mirrored": ImageOps.mirror,
    "turned by 90°": lambda image: image.rotate(90, expand=True),
    "turned by 7°": lambda image: image.rotate(7, Image.Resampling.BILINEAR),
}


def copied(image, change):
    file = io.BytesIO()
    change(Image.open(image).convert("RGB")).save(file, "JPEG", quality=75)
    return file.getvalue()


def measure(folder):
    options = ReadingOptions()
    table = with_copies_found(load_dataset(folder, options), options)
    joined = table[table.copy_of != 0]
    print(f"{folder}: {len(table):,} images, of which {len(joined)} are taken for copies: {list(joined.ids[:8])}")
    rows = np.random.default_rng(0).permutation(len(table))[:PLANTED]
    for name, change in CHANGES.items():
        files = np.array([copied(image, change) for image in table.images[rows]], object)
        planted = table[rows].changed(images=files, digests=np.zeros(len(rows), np.int64))
        found = with_copies_found(ImageTable.joined([table, planted]), options).copy_of
        are_found = (found[len(table) :] == found[rows]) & (found[rows] != 0)
        print(f"  {name}: {are_found.mean():.0%} found")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        measure(folder)
