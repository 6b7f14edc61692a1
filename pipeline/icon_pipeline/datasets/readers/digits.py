"""The handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, 1998)."""

import numpy as np

from icon_pipeline.datasets.base import ImageDataset, ImageSplit
from icon_pipeline.datasets.registry import DatasetRequest, register_dataset

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@register_dataset("digits", yields_to_path=True)
def read_digits(request: DatasetRequest) -> ImageDataset:
    """Black ink on a transparent ground, so that the background can be shifted too."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.zeros((*digits.images.shape, 4), dtype=np.uint8)
    pixels[..., 3] = (digits.images * (255 / 16)).round()
    rows = ImageSplit(list(pixels), [str(row) for row in range(len(pixels))], digits.target.astype(np.int64))
    return ImageDataset("digits", NAMES, *rows.cut(request.test_share, request.seed))
