"""Writes the archive of today's format, once: python tests/write_fixture.py

The images and the backbone are those of the format 4 archive. `fixtures/README.md` lists the rest.
"""

import contextlib
import io
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch

import samples
from icon_core.methods import BUILT_IN, METHODS
from icon_core.methods.tags import TAG_METHODS
from icon_pipeline import IconClassifier, commands, open_cache
from icon_pipeline.cache.reader import Cache
from icon_pipeline.migrations import MODEL
from icon_pipeline.runs.config import make_config
from icon_pipeline.runs.training import Trainer

FIXTURES = Path(__file__).resolve().parent / "fixtures"
TINY = {"batch_size": 16, "head_width": 8, "flow_width": 4, "width": 8, "columns": 50, "clusters": 2, "rank": 2}
TINY_PROMPTS = {"min_steps": 2, "prompt_length": 2, "attributes": 3, "chosen_attributes": 2}


def icon(command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert commands.run([*command.split(), "--json"]) == 0
    return json.loads(output.getvalue())


def tiny_settings(method):
    wanted = TINY | (TINY_PROMPTS if method in ("coop", "attriclip") else {})
    return {key: value for key, value in wanted.items() if key in type(METHODS[method].defaults).model_fields}


def assignments(method):
    return " ".join(f"--set={key}={value}" for key, value in tiny_settings(method).items())


def write_methods(features):
    """A model and a stopped run of each. Rows between two classes show any change in a score."""
    between = (features + np.roll(features, len(features) // 2, axis=0)) / 2
    expected, finished = {"probabilities": {}}, {}
    pinned = {"rows": between.tolist(), "probabilities": {}}
    for method in BUILT_IN:
        config = make_config({"method": method, "tasks": 2, "seed": 1} | tiny_settings(method))
        Trainer(Cache(Path("cache.zarr")), torch.device("cpu"), Path("stopped")).train(config, share_of_tasks=0.5)
        results = icon(f"train --cache cache.zarr --method {method} --tasks 2 --seed 1 {assignments(method)} --out it")
        finished[method] = results["counts"]
        icon(f"export it --out {method}.icon")
        shutil.rmtree("it")
        model = IconClassifier.load(f"{method}.icon")
        expected["probabilities"][method] = model.predict_proba(features).tolist()
        pinned["probabilities"][method] = model.predict_proba(between).tolist()
    pinned["novelty"] = IconClassifier.load("icon.icon").novelty(between).tolist()
    Path("between.json").write_text(json.dumps(pinned))
    Path("stopped/finished.json").write_text(json.dumps(finished))
    return expected


def write_joined():
    shutil.copytree("photos/green", "pile")
    for file in Path("pile").iterdir():
        file.write_bytes(file.read_bytes() + b"\0")
    first, second, *_ = sorted(Path("pile").iterdir())
    Path("corrections.csv").write_text(f"path,label,leave_out\n{first},lime,\n{second},,yes")
    samples.write_classes(Path("more"), 3, {"black": (9, 9, 9)})
    icon(f"{samples.EXTRACT} --unlabelled pile --corrections corrections.csv --out joined.zarr")
    icon(f"train --cache joined.zarr --tasks 2 {assignments('icon')} --out it")
    icon("learn it --name pink --out joined.icon")
    shutil.rmtree("it")
    icon("learn joined.icon --dataset more --out joined.icon")
    icon("edit joined.icon --cost lime=5 --out joined.icon")
    return {"info": icon("info joined.icon"), "predictions": icon("predict joined.icon photos/blue pile --top-k 9")}


def write_tags():
    """A run of each method, and a model that has learned a further tag from a second cache."""
    rows = samples.tagged_rows(train=40, test=10)
    np.savez("tags.npz", **rows)
    more = samples.tagged_rows(train=30, test=10, rows_seed=1)
    np.savez("more-tags.npz", **more | {"class_names": list("abce")})
    icon("import tags.npz --out tags.zarr")
    icon("import more-tags.npz --out more-tags.zarr")
    runs = {
        f"tags-{name}": icon(f"train --cache tags.zarr --method {name} --tasks 2 --out tags-{name}")
        for name in TAG_METHODS
    }
    icon("learn tags-icon --cache more-tags.zarr --out tags.icon")
    models = {name: IconClassifier.load(name) for name in (*runs, "tags.icon")}
    found = {name: model.predict_proba(rows["test/features"]).tolist() for name, model in models.items()}
    Path("tags.json").write_text(json.dumps({"runs": runs, "probabilities": found}))


def write_files():
    icon(f"{samples.EXTRACT} --out cache.zarr --views 1 --shifts rotation")
    cache = open_cache("cache.zarr")
    features = cache.load("test").features.astype(float)
    expected = {"class_names": cache.class_names, "test_features": features.tolist()} | write_methods(features)
    expected["run"] = icon(f"train --cache cache.zarr --tasks 2 {assignments('icon')} --out run")["accuracy_matrix"]
    icon("stabilize run --out stabilized")
    expected["stabilized"] = icon("evaluate stabilized")["accuracy_matrix"]
    icon("compare --cache cache.zarr --methods ncm,lda --orders 1 --tasks 2 --out comparison")
    small = "--set head_width=8 --set flow_width=4 --set clusters=2"
    icon(f"sweep --cache cache.zarr --tasks 2 --trials 3 --jobs 1 {small} --out sweep")

    icon(f"{samples.EXTRACT} --fast --out fast.zarr")
    icon("train --cache fast.zarr --method ncm --out it")
    icon("export it --out fast.icon")
    shutil.rmtree("it")
    expected["fast"] = [entry["probability"] for entry in icon("predict fast.icon photos/blue photos/green")]

    icon(f"{samples.EXTRACT} --out reworded.zarr --shifts rotation")
    icon("train --cache reworded.zarr --method zero-shot --tasks 2 --out before-rewording")
    expected["before_rewording"] = icon("evaluate before-rewording")
    icon(f"{samples.EXTRACT} --out reworded.zarr --prompt {{}}")
    expected["joined"] = write_joined()
    write_tags()
    Path("expected.json").write_text(json.dumps(expected))


def without_this_machine():
    for path in Path().rglob("run.json"):
        run = json.loads(path.read_text())
        path.write_text(json.dumps(run | {"cache_paths": run["cache_paths"][:1]}))
    Path("runs/latest.txt").unlink()


def anonymous(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_CACHE_HOME"] = home
        with tarfile.open(FIXTURES / "v4.tar.gz") as earlier:
            inputs = [member for member in earlier if Path(member.name).parts[0] in ("photos", "tiny-clip")]
            earlier.extractall(members=inputs, filter="data")
        write_files()
        without_this_machine()
        with tarfile.open(FIXTURES / f"v{MODEL.version}.tar.gz", "x:gz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)
