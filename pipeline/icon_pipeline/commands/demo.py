"""demo: the whole path on real images, small enough for a laptop."""

from pathlib import Path
from typing import Annotated

from typer import Option

from icon_pipeline.commands import flags
from icon_pipeline.commands.rendering import say, show_evaluation, show_json
from icon_pipeline.config.extraction import ExtractOptions
from icon_pipeline.environment.terminal import note

IMAGE_SIZE = 64
TASKS = 5


@flags.on_its_device
def demo(
    out: Annotated[Path, Option(help="The folder for the cache, the runs and the report.")] = Path("icon-demo"),
    backbone: Annotated[str, Option(help="A small pretrained backbone.")] = "timm:resnet18.a1_in1k",
    weights: flags.Weights = None,
    device: flags.Device = "auto",
    as_json: flags.AsJson = False,
) -> None:
    """Extract, train, evaluate and report on handwritten digits."""
    from icon_pipeline.config.keys import make_config
    from icon_pipeline.experiments.gathering import gather
    from icon_pipeline.ingest.extracting.extraction import extract_features
    from icon_pipeline.report.page import ReportTarget, write_report
    from icon_pipeline.runs.evaluation import evaluate_run
    from icon_pipeline.runs.training import Trainer
    from icon_pipeline.storage.ownership import claim_folder

    claim_folder(out, "demo")
    note(f"1/4 Extracting features of 1,797 handwritten digits with {backbone}, at {IMAGE_SIZE} px for speed.")
    options = ExtractOptions(backbone=backbone, weights=weights, image_size=IMAGE_SIZE, device=device)
    cache = extract_features("digits", out / "digits.zarr", options).cache
    note(f"2/4 Learning the ten digits in {TASKS} tasks.")
    run = Trainer(cache, device, runs=out).train(make_config({"tasks": TASKS}))
    run.mark_latest()
    note("3/4 Evaluating.")
    results = evaluate_run(run, device)
    note("4/4 Training again without the KL, and writing the report.")
    files = write_report(gather([run.path], device, without_kl=True), ReportTarget(out / "report.html"))
    if as_json:
        show_json(results.as_json() | files.as_json())
    else:
        show_evaluation(results)
        say(f"Open {files.report} in a browser.")
