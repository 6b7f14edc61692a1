"""Time and peak memory of `icon extract` as the images grow tenfold. A small model lets any overhead show."""

import tempfile
from pathlib import Path

import timm
from safetensors.torch import save_file

from common import run_icon, write_photos

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save_file(timm.create_model("resnet10t").state_dict(), Path(folder, "random.safetensors"))
        flags = "--backbone timm:resnet10t --weights random.safetensors --image-size 32 --batch-size 64"
        measured = {}
        for count in (20, 20, 3_000, 30_000):  # the first warms the disk cache, and the second times start-up
            write_photos(Path(folder, f"photos{count}"), count, (64, 48))
            out = f"{len(measured)}-{count}.zarr"
            measured[count] = run_icon(
                "extract", "--dataset", f"photos{count}", "--out", out, *flags.split(), folder=folder
            )
        for count, (seconds, megabytes, _) in measured.items():
            print(f"{count:7,} images {seconds:6.1f} s {megabytes:6.0f} MB")
        start_up, small, large = (seconds for seconds, _, _ in measured.values())
        print(
            f"Without start-up, ten times the images took {(large - start_up) / (small - start_up):.1f} times as long."
        )
