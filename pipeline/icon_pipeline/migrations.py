"""Every stored format, and what each of its versions has changed.

A file is migrated in memory, after its checksum has been verified, and is never rewritten for it. A setting or a
buffer that the older file lacks gets the value that keeps its behaviour, here or as its field's default.
"""

import copy
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icon_core.errors import IconError
from icon_pipeline.digests import as_int64, digest, positions_of, row_digests
from icon_pipeline.environment import log
from icon_pipeline.io import Json

Arrays = dict[str, Any]
"""Each is of NumPy or of PyTorch, so a step uses only what the two have in common. What it adds is of NumPy."""


@dataclass
class Format:
    name: str
    version: int = 1
    migrate: Callable[[int, Json, Arrays], None] = lambda version, header, tensors: None  # in place

    @property
    def stamp(self) -> Json:
        return {"format": self.name, "version": self.version}

    def checked_version(self, found: object, path: Path) -> int:
        if not isinstance(found, int) or found < 1:
            raise IconError(f"{path} is damaged: it has no format version.")
        if found > self.version:
            raise IconError(f"{path} has format version {found}, and this icon reads to {self.version}. Upgrade icon.")
        return found

    def migrated(self, version: int, header: Json, tensors: Mapping[str, Any] | None = None) -> tuple[Json, Arrays]:
        copies = copy.deepcopy(header), dict(tensors or {})
        self.migrate(version, *copies)
        return copies


def _backbone(version: int, identity: Json) -> None:
    if version < 2:
        identity |= {"all_weights_hash": None, "update": None}
    if version < 7:
        is_early = identity["preprocessing"].pop("decoding", 1) == 1
        identity["preprocessing"] |= {"white": 65535 if is_early else None, "colour_profiles": not is_early}


def _encoder(version: int, description: Json) -> None:
    if description["backbone"]:
        _backbone(version, description["backbone"])
    if version < 7 and not description.pop("int8_levelling", False) and description["precision"] == "int8":
        description["precision"] = "int8-unsmoothed"


def _settings(version: int, method: str, settings: Json, has_inner: bool) -> None:
    is_the_papers = method in ("icon-paper", "icon-joint")
    if version < 2 and (is_the_papers or method == "icon") and settings["latent_dim"] >= 8192:
        settings["latent_dim"] = "all"
    if version < 4 and method == "ranpac":
        settings["balance"] = 0.0
    if version < 4 and is_the_papers:
        settings |= {"principal_axes": True, "linear_coupling": False}
    if version < 5 and is_the_papers:
        settings |= {"head_steps": 1, "dropout": 0.0}
    if version < 7 and is_the_papers:
        settings["inner"] = has_inner
    if version < 7 and method == "icon":
        settings["inner_width"] = "all"
        settings["own_covariance"] = settings.pop("class_weight")


def _cache(version: int, header: Json, _: Arrays) -> None:
    if version >= 7:
        return
    settings = header["settings"]
    dataset = settings.pop("dataset")
    settings |= {key: header.get(key) for key in ("weights_file", "teaching", "adaptation")}
    _encoder(version, settings)
    drawn = header.get("drawn_split") or {}
    seed = (drawn or settings["teaching"] or settings["adaptation"] or {}).get("seed")
    column = drawn.get("group") and [f"group={drawn['group']}"]
    options = {"per_class": dataset.get("per_class"), "seed": seed, "column": column}
    header["options"] = {key: value for key, value in options.items() if value}
    header["options"] |= {} if drawn.get("test_share", 0.2) == 0.2 else {"test_share": drawn["test_share"]}
    lacks_digests = version < 3 or settings["precision"] == "imported"
    header["dataset_fingerprint"] = dataset["fingerprint"] if lacks_digests else None


def _run(version: int, header: Json, _: Arrays) -> None:
    recipe = header["recipe"]
    if recipe["backbone"]:
        _backbone(version, recipe["backbone"])
    _settings(version, recipe["config"]["method"], recipe["config"], bool((recipe["backbone"] or {}).get("inner")))
    if version < 7:
        recipe["config"]["blurry_test"] = "main" if recipe["config"].get("blurry") else "all"
    if version < 2:
        recipe["code"] = {"revision": 1, "plugin": None}
    if version < 4:
        unset = dict.fromkeys(("increment", "shots", "imbalance", "blurry"))
        recipe["config"] = unset | {"tail": "shuffled", "task_order": "listed"} | recipe["config"]


def _model(version: int, header: Json, tensors: Arrays) -> None:
    header["source"] = header["source"] or None
    if header["source"]:
        _encoder(version, header["source"])
    _settings(version, header["method"], header["settings"], bool(header["space"].get("inner_dimensions")))
    if version < 3:
        names = "state/mixtures.moments.counts", "state/moments.counts", "state/counts"
        counts = next((tensors[name].tolist() for name in names if name in tensors), None)
        is_whole = counts is not None and len(counts) == len(header["class_names"])  # a stopped run's are not
        header |= {"feature_names": None, "class_counts": counts if is_whole else [None] * len(header["class_names"])}
        tensors |= {name: np.zeros(0, np.int64) for name in ("images/keys", "images/labels")}
        tensors |= {"state/hits": np.zeros((2, 7), np.int64)} if header["method"] == "lda" else {}
        if tally := header.get("tally"):
            tally["novelty_aurocs"] = [None] * len(tally["correct"])
    if version < 6:
        header |= {"named_classes": [], "history": []}
    if version < 7:
        images = len(tensors["images/keys"])
        is_whole = None not in header["class_counts"] and sum(header["class_counts"]) == images
        share = {"source": {"name": "unknown"}, "serial": 1, "images": images, "is_whole": is_whole, "is_exact": True}
        header |= {"batches": header.pop("lessons"), "shares": [share] if header["class_names"] else [], "edits": {}}
        tensors["images/tested"] = np.zeros(0, np.int64)
    if header["method"] == "icon":
        _icon(version, header, tensors)


def _icon(version: int, header: Json, tensors: Arrays) -> None:
    if version < 2:  # its heads' weights stood in this order, and had no names
        settings = header["settings"]
        in_use = {
            "nce": settings["nce_head"],
            **dict.fromkeys(("class_likelihood", "pooled_likelihood"), settings["likelihood_head"]),
            **dict.fromkeys(("nearest_centres", "class_mean"), settings["centre_head"]),
            "zero_shot": settings["zero_shot_head"] and header["space"]["text_aligned"],
        }
        weights = tensors.pop("state/head_weights.weights")
        bank = tensors.pop("state/head_weights.bank")
        for position, name in enumerate(name for name, used in in_use.items() if used):
            tensors[f"state/head_weights.{name}.weight"] = weights[position]
            tensors[f"state/head_weights.{name}.bank"] = bank[..., position]
    if version < 3:
        _icon_2_to_3(tensors)
    if version < 5:
        tensors.setdefault("state/trusts_waiting_rows", np.ones(int(version < 4), np.float32))
    for part in ("coarse", "fine") if version < 6 else ():
        tensors[f"state/{part}_weights.labels"] = np.full_like(np.asarray(tensors[f"state/{part}_weights.filled"]), -1)
    if version < 7:
        bank = np.zeros((len(tensors["state/coarse_weights.filled"]), 32), np.float16)
        tensors["state/coarse_weights.few_rows.weight"] = np.zeros((), np.float32)
        tensors["state/coarse_weights.few_rows.bank"] = bank


def _icon_2_to_3(tensors: Arrays) -> None:
    """Its one set of weights goes on scoring until it learns again. The two new sets are then fitted on its bank."""
    names = "nce", "class_likelihood", "pooled_likelihood", "nearest_centres", "class_mean", "zero_shot"
    weights = [float(tensors.pop(f"state/head_weights.{name}.weight", 0)) for name in names]
    banks = {name: tensors.pop(key) for name in names if (key := f"state/head_weights.{name}.bank") in tensors}
    filled = tensors.pop("state/head_weights.filled")
    # The pooled likelihood is nearly the two-covariance score. Zeros leave that one's weight at its prior.
    banks["two_covariances"] = banks.pop("pooled_likelihood", np.zeros((len(filled), 32), np.float16))
    starts = {
        "coarse": {"two_covariances": 0.12, "zero_shot": 0.5},
        "fine": dict(zip(names, weights, strict=True)) | {"two_covariances": weights[2]},
    }
    state = {
        "revision_1_weights": np.array(weights, np.float32),
        "rehearsed": tensors["state/mixtures.moments.counts"],
        "novelty_scale.familiarities": np.zeros(0, np.float32),
        "novelty_scale.learned": np.zeros(0, np.int64),
    }
    for kind, start in starts.items():
        state[f"{kind}_weights.filled"] = filled
        for name in start.keys() & banks.keys():
            state[f"{kind}_weights.{name}.weight"] = np.array(start[name], np.float32)
            state[f"{kind}_weights.{name}.bank"] = banks[name]
    tensors |= {f"state/{name}": tensor for name, tensor in state.items()}


def _comparison(version: int, header: Json, _: Arrays) -> None:
    header.setdefault("caveats", [])
    first_group = {key: header.pop(key) for key in ("cache", "seeds", "reference", "methods") if version < 4}
    if version < 3:
        for method in first_group["methods"]:
            method |= dict.fromkeys(("base_accuracy", "novel_accuracy", "harmonic_accuracy")) | {"devices": []}
        header["groups"] = [{"name": "", **first_group}]
    header.pop("records", None)
    if version < 5:
        header["caveats"].append("These intervals leave out how runs vary, and are too narrow. Repeat the comparison.")


CACHE = Format("icon-cache", 7, _cache)
RUN = Format("icon-run", 7, _run)
MODEL = Format("icon-model", 7, _model)  # a run's checkpoint is a model too
COMPARISON = Format("icon-comparison", 5, _comparison)
TUNING_PROGRESS = Format("icon-tuning")


def missing_digests(cache: Any, stored: Any, features: NDArray[Any], dataset: Any) -> NDArray[np.int64]:
    """For the `stored` table of a cache that has none: 0 where they cannot be known.

    Imported rows are known by their features. Formats 1 and 2 have a fingerprint of all images, which vouches for
    those of the `dataset` if it still has them.
    """
    rows = positions_of(stored.ids, () if dataset is None else dataset.ids)
    if cache.description.is_imported:
        lacking = as_int64(digest(b"")) if dataset is None else np.append(dataset.digests, 0)[rows]
        return np.where(np.isnan(features[:, 0]), lacking, row_digests(features))
    if dataset is None:
        raise IconError(f"{cache.path} is of an early format. Repeat its icon extract command with --corrections.")
    if (rows >= 0).all():
        same = dataset[rows].changed(labels=stored.labels, splits=stored.splits, classes=stored.classes)
        splits = (_fingerprint_2(same.split(name)) for name in ("train", "test"))
        if digest(same.classes, *splits) == cache.header.dataset_fingerprint:
            return np.asarray(same.with_digests().digests)
    log.info("This cache's format cannot tell which images were edited, so this once all are encoded again.")
    return np.zeros(len(rows), np.int64)


def _fingerprint_2(split: Any) -> str:
    """Of every name, label and file size, and the first megabyte of 256 evenly spread images."""
    given = [image() if callable(image) else image for image in split.images]
    images = [Path(image) if isinstance(image, str) else image for image in given]
    sizes = [(one.stat().st_size if one.exists() else -1) if isinstance(one, Path) else len(one) for one in images]
    spread = images[:: max(1, -(-len(images) // 256))]
    heads = ((one.read_bytes()[: 2**20] if one.is_file() else b"") if isinstance(one, Path) else one for one in spread)
    factors = {name: digest(values) for name, values in split.factors.items()}
    tasks = split.tasks if any(split.tasks) else None
    return digest(split.ids, split.numbers, tasks, factors, sizes, list(map(digest, heads)))


def miswritten_texts(version: int, prompts: list[str], texts: Json, embed: Callable[[list[str]], Any]) -> list[str]:
    """Up to format 4, SigLIP 2 was given capitals, and a manifest's WordNet ids were not replaced by their names."""
    with_capitals = [name for name in texts if (text := "".join(prompts) + name) != text.lower()]
    with_ids = [name for name in texts if re.search(r"n\d{8}", name)]
    suspects = with_capitals[:1] + with_ids[:1] if version < 5 else []
    wrong = [name for name in suspects if texts[name] @ embed([name])[0] < 0.9999]
    return [f"an earlier release gave the text encoder {name!r} in a form that it cannot read" for name in wrong[:1]]


def read_format_4_pickles() -> None:
    """They hold their header as objects of classes that are gone. Plain ones take those classes' place."""
    gone = "ModelHeader FeatureSource BackboneIdentity Preprocessing TextSettings Teaching SizeTried Fidelity"
    for name in ("models", "features", "runs"):
        module = sys.modules[f"icon_pipeline.schema.{name}"] = ModuleType(name)
        vars(module).update(dict.fromkeys([*gone.split(), "Adaptation", "Stabilization"], _Pickled))


class _Pickled:
    def __setstate__(self, state: Json) -> None:
        vars(self).update(state["__dict__"])
