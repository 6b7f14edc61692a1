"""Kills commands at random moments, and checks that repeating them gives the undisturbed result.

The tests run a few trials. For more: python tests/kills.py TRIALS [COMMAND…]
"""

import importlib
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import samples
from icon_pipeline import commands, open_cache
from icon_pipeline.digests import digest
from icon_pipeline.encode import tuning
from icon_pipeline.runs.store import load_model

COMMANDS = {
    "extract": "extract --dataset photos --backbone {clip} --chunk-size 4 --batch-size 2 --views 1 --out {out}",
    "fast": "extract --dataset photos --backbone {clip} --no-compile --fast --image-size 16 --batch-size 2 --out {out}",
    "grow": "extract --dataset photos --backbone {clip} --no-compile --chunk-size 4 --batch-size 2 --out {out}",
    "correct": "extract --corrections fix.csv --out {out}",
    "import": "import many.npz --out {out}",
    "train": "train --cache blobs.zarr --tasks 6 --set head_width=64 --set min_steps=2 --out {out}",
    "sweep": "sweep --cache blobs.zarr --method lda --search shrinkage=0.01:1 --trials 8 --jobs 1 --out {out}",
    "learn": "learn begun --cache blobs.zarr --classes 2-5 --tasks 4 --out {out}",
}
# Forked from a server that has done the imports, so that a kill lands in the work and not in start-up.
PRELOADED = [
    "kills",
    "optuna",
    "open_clip",
    "icon_pipeline.cache.extraction",
    "icon_pipeline.runs.sweep",
    "icon_pipeline.operations.learning",
    "torch._dynamo",
]


def prepare():
    samples.write_classes(Path("photos"), 12)
    np.savez("many.npz", **samples.blobs(train=8000))
    np.savez("blobs.npz", **samples.blobs(noise=1.5))
    for command in (
        "import blobs.npz --out blobs.zarr",
        "train --cache blobs.zarr --classes 0-1 --tasks 1 --set head_width=64 --set min_steps=2 --out begun",
    ):
        assert commands.run(command.split()) == 0


def outcome(name, out):
    if name in ("extract", "fast", "grow", "correct", "import"):
        cache = open_cache(out)
        assert cache.describe(verify=True)["damaged"] == []
        return cache.fingerprint([*cache.tables, *cache.views()]), cache.corrections
    if name == "sweep":
        return (out / "sweep.json").read_text().replace(str(out), "")
    state = load_model(out, samples.CPU).state()
    return digest(*(state[key].numpy() for key in sorted(state)))


def child(arguments, folder, started):
    os.chdir(folder)
    tuning.SECONDS_BETWEEN_CHECKPOINTS = 0.05
    tuning.FEWEST_STEPS = 30
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    try:
        started.send(True)
        status = commands.run(arguments)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except KeyboardInterrupt:  # just before or after the command
        status = 130
    os._exit(status)


def launch(arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    waiting, started = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(arguments, Path.cwd(), started))
    process.start()
    assert waiting.poll(120)
    return process


def finish(process):
    process.join(120)
    if process.exitcode is None:
        process.kill()
    return process.exitcode


def survive_kills(name, clip, trials):
    """Goes on until `trials` signals, SIGKILL and SIGINT in turn, have each hit a running command."""

    def arguments(out):
        if name in ("grow", "correct") and not Path(out).exists() and not any(Path().glob(f".{out}.*")):
            shutil.copytree("smaller.zarr", out)
        return [word.format(clip=clip, out=out) for word in COMMANDS[name].split()]

    if name in ("grow", "correct"):
        Path("fix.csv").write_text("path,label,leave_out\nred/000.png,blue,\nred/001.png,,yes")
        samples.write_classes(Path("fewer"), 7)
        begin = COMMANDS["grow"].replace("photos", "fewer").format(clip=clip, out="smaller.zarr")
        assert finish(launch(begin.split())) == 0
    process = launch(arguments(f"{name}-calm"))
    start = time.monotonic()
    assert finish(process) == 0
    duration, expected = time.monotonic() - start, outcome(name, Path(f"{name}-calm"))
    moments, hits = random.Random(name), 0
    for attempt in range(10 * trials):
        out, kind = f"{name}-{attempt}", (signal.SIGKILL, signal.SIGINT)[(hits + (name in ("fast", "sweep"))) % 2]
        process = launch(arguments(out))
        process.join(moments.uniform(0, duration))
        if process.exitcode is None:
            os.kill(process.pid, kind)
        assert finish(process) in (0, 130, -signal.SIGKILL)
        hits += process.exitcode != 0
        assert finish(launch(arguments(out))) == 0
        assert outcome(name, Path(out)) == expected
        if hits == trials:
            break
    return hits


if __name__ == "__main__":
    kills = importlib.import_module("kills")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        kills.prepare()
        spec = samples.write_tiny_clip(Path(folder, "clip"))
        for command in sys.argv[2:] or COMMANDS:
            print(f"{command}: {kills.survive_kills(command, spec, int(sys.argv[1]))} kills, all survived", flush=True)
