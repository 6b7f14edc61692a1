"""How well decoding keeps an encoder fed.

The encoder is a STAND-IN for a GPU: it sleeps for a fixed time an image and uses no core. Its delay is set to half,
once and twice the time that decoding takes. Large JPEGs are then set against a plain DataLoader on the same cores.
With --backbone, the cosine that their reduced decoding costs is measured too, on the JPEGs of --photos or made-up ones.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from common import readable, write_photos
from icon_pipeline.backbones import load_backbone
from icon_pipeline.backbones.own_module import module_backbone
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.datasets import load_dataset
from icon_pipeline.datasets.tree import find_images
from icon_pipeline.encoding.encoder import Encoder
from icon_pipeline.encoding.pixels import decode_all
from icon_pipeline.environment.cores import cpu_count
from icon_pipeline.ingest.extracting.extraction import extract_features
from icon_pipeline.ingest.filling.filler import Filler
from icon_pipeline.schema.features import Preprocessing

SEEING = Preprocessing(size=224, interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1))
BATCH = 256


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def extraction_seconds(photos, delay):
    """Of the whole command, and of encoding and storing the features alone."""
    fill, filling = Filler.fill, []

    def stand_in(self, images):
        time.sleep(delay * len(images))
        return torch.from_numpy(np.array([image[::28, ::28].ravel() for image in images])).float() + 1

    def timed_fill(*arguments):
        start = time.perf_counter()
        rows = fill(*arguments)
        filling.append(time.perf_counter() - start)
        return rows

    backbone = module_backbone(torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(8), torch.nn.Flatten()), SEEING)
    options, out = ExtractOptions(device="cpu", batch_size=BATCH), photos.with_name("cache")
    shutil.rmtree(out, ignore_errors=True)
    with (
        mock.patch.object(Encoder, "__call__", stand_in),
        mock.patch.object(Encoder, "is_exact", True),
        mock.patch.object(Filler, "fill", timed_fill),
    ):
        whole = seconds_of(lambda: extract_features(load_dataset(str(photos), test_share=0), out, options, backbone))
    return whole, filling[0]


def write_large_photos(folder, count, sources):
    """12 megapixels each, with a sensor's noise, which is what takes the time to decode."""
    random = np.random.default_rng(0)
    for index, source in enumerate(sources):
        pixels = np.asarray(Image.open(source).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC))
        noisy = (pixels + 3 * random.standard_normal((3000, 4000, 1), np.float32)).clip(0, 255).astype(np.uint8)
        (folder / str(index)).mkdir(parents=True)
        Image.fromarray(noisy).save(folder / str(index) / "0.jpg", quality=90)
        for copy in range(1, count // len(sources)):
            shutil.copy(folder / str(index) / "0.jpg", folder / str(index) / f"{copy}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=8192)
    parser.add_argument("--large", type=int, default=256)
    parser.add_argument("--backbone")
    parser.add_argument("--photos", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        photos, large = Path(folder, "photos"), Path(folder, "large")
        write_photos(photos, arguments.images, (500, 375))
        files = find_images(photos)
        blocks = [files[start : start + 1024] for start in range(0, len(files), 1024)]
        decoding = seconds_of(lambda: [len(decode_all(block, SEEING)) for block in blocks])
        print(f"{cpu_count()} cores; decoding alone: {len(files) / decoding:.0f} photos/s")
        for share in (0.5, 1, 2):
            whole, flowing = extraction_seconds(photos, share * decoding / len(files))
            slower = max(1, share) * decoding
            print(f"stand-in at {share}× that time: {slower / flowing:.2f} of the slower; {slower / whole:.2f} in all")

        sources = find_images(arguments.photos or photos)
        write_large_photos(large, arguments.large, sources[:: len(sources) // 16][:16])
        plain = [transforms.Resize(224, Image.Resampling.BICUBIC), transforms.CenterCrop(224), transforms.ToTensor()]
        loader = torch.utils.data.DataLoader(ImageFolder(large, transforms.Compose(plain)), 8, num_workers=cpu_count())
        theirs, (whole, flowing) = seconds_of(lambda: list(loader)), extraction_seconds(large, 0)
        megabytes = np.mean([path.stat().st_size for path in large.glob("*/0.jpg")]) / 1e6
        print(
            f"12 megapixels, {megabytes:.1f} MB: DataLoader {arguments.large / theirs:.1f}/s; "
            f"icon {theirs / flowing:.2f}× that, {theirs / whole:.2f}× in all"
        )
        if arguments.backbone:
            backbone, firsts = load_backbone(arguments.backbone), [str(path) for path in large.glob("*/0.jpg")]
            encoder, seeing = Encoder(backbone, torch.device("cpu")), backbone.preprocessing
            reduced, full = (readable(decode_all(firsts, seeing.changed(reduces_jpegs=on))) for on in (True, False))
            cosines = torch.cosine_similarity(encoder.in_batches(reduced), encoder.in_batches(full))
            print(f"reduced against whole: cosine {cosines.mean():.4f}, least {cosines.min():.4f}")


if __name__ == "__main__":
    main()
