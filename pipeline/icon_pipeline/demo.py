"""`icon demo`: the whole path on real images, small enough for a laptop."""

from pathlib import Path

from icon_pipeline.devices import choose_device
from icon_pipeline.extraction.extract import extract_features
from icon_pipeline.extraction.options import ExtractOptions
from icon_pipeline.files import Json, claim_folder
from icon_pipeline.progress import note
from icon_pipeline.report.page import write_report
from icon_pipeline.runs.config import make_config
from icon_pipeline.runs.evaluation import evaluate_run
from icon_pipeline.runs.training import train

IMAGE_SIZE = 64
TASKS = 5


def run_demo(out: Path, backbone: str, weights: Path | None, device_name: str) -> Json:
    device = choose_device(device_name)
    claim_folder(out, "demo")
    note(f"1/4 Extracting features of 1,797 handwritten digits with {backbone}.")
    options = ExtractOptions(backbone=backbone, weights=weights, image_size=IMAGE_SIZE, device=device_name)
    cache = extract_features("digits", out / "digits.zarr", options).cache
    note(f"2/4 Learning the ten digits in {TASKS} tasks.")
    run = train(cache, make_config({"tasks": TASKS}), device, runs=out, as_latest=True)
    note("3/4 Evaluating.")
    results = evaluate_run(run, device)
    note("4/4 Training again without the KL, and writing the report.")
    return results | write_report([run.path], out / "report.html", device, without_kl=True)
