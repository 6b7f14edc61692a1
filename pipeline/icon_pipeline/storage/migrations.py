"""Every stored format, and the steps from each of its versions to the next.

A file is migrated in memory, after its checksum has been verified, and is never rewritten for it. A step gives a
setting or a buffer that the older file lacks the value that keeps its behaviour. Steps spell out the names of
their time, and import nothing that may change later.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from icon_core.errors import IconError
from icon_pipeline.storage.json_files import Json

Arrays = dict[str, Any]
"""Each is of NumPy or of PyTorch, so a step uses only what the two have in common. What it adds is of NumPy."""
Step = Callable[[Json, Arrays], None]
"""Changes a header, and a model's tensors, in place."""


@dataclass
class Format:
    name: str
    steps: list[Step] = field(default_factory=list)  # the first leads from version 1 to 2

    @property
    def version(self) -> int:
        return len(self.steps) + 1

    @property
    def stamp(self) -> Json:
        return {"format": self.name, "version": self.version}

    def checked_version(self, found: object, path: Path) -> int:
        if not isinstance(found, int) or found < 1:
            raise IconError(f"{path} is damaged: it has no format version.")
        if found > self.version:
            raise IconError(
                f"{path} has format version {found}, and this icon reads up to {self.version}. Upgrade icon."
            )
        return found

    def migrated(self, version: int, header: Json, tensors: Mapping[str, Any] | None = None) -> tuple[Json, Arrays]:
        header, tensors = copy.deepcopy(header), dict(tensors or {})
        for step in self.steps[version - 1 :]:
            step(header, tensors)
        return header, tensors


def _cache_1_to_2(header: Json, _: Arrays) -> None:
    _backbone_1_to_2(header["settings"]["backbone"])
    header["settings"]["int8_levelling"] = False
    header["settings"]["dataset"].setdefault("per_class", None)
    for key in ("exemplars", "fidelity", "batch_size", "own_size_fidelity", "teaching"):
        header.setdefault(key, None)


def _run_1_to_2(header: Json, _: Arrays) -> None:
    recipe = header["recipe"]
    _backbone_1_to_2(recipe["backbone"])
    _settings_1_to_2(recipe["config"]["method"], recipe["config"])
    recipe["code"] = {"revision": 1, "plugin": None}


def _model_1_to_2(header: Json, tensors: Arrays) -> None:
    settings = header["settings"]
    _settings_1_to_2(header["method"], settings)
    header["source"] = header["source"] or None
    if header["source"]:
        _backbone_1_to_2(header["source"]["backbone"])
        header["source"] |= {"teaching": None, "int8_levelling": False}
    if header["method"] == "icon":  # its heads' weights stood in this order, and had no names
        in_use = {
            "nce": settings["nce_head"],
            "class_likelihood": settings["likelihood_head"],
            "pooled_likelihood": settings["likelihood_head"],
            "nearest_centres": settings["centre_head"],
            "class_mean": settings["centre_head"],
            "zero_shot": settings["zero_shot_head"] and header["space"]["text_aligned"],
        }
        weights, bank = tensors.pop("state/head_weights.weights"), tensors.pop("state/head_weights.bank")
        for position, name in enumerate(name for name, used in in_use.items() if used):
            tensors[f"state/head_weights.{name}.weight"] = weights[position]
            tensors[f"state/head_weights.{name}.bank"] = bank[..., position]


def _comparison_1_to_2(header: Json, _: Arrays) -> None:
    header["caveats"] = []


def _cache_2_to_3(header: Json, _: Arrays) -> None:
    header |= {"adaptation": None, "drawn_split": None, "images_folder": None}


def _model_2_to_3(header: Json, tensors: Arrays) -> None:
    if header["source"]:
        header["source"]["adaptation"] = None
    names = "state/mixtures.moments.counts", "state/moments.counts", "state/counts"
    counts = next((tensors[name].tolist() for name in names if name in tensors), None)
    is_whole = counts is not None and len(counts) == len(header["class_names"])  # a stopped run's are not
    header |= {"feature_names": None, "class_counts": counts if is_whole else [None] * len(header["class_names"])}
    tensors |= {name: np.zeros(0, np.int64) for name in ("images/keys", "images/labels")}
    if tally := header.get("tally"):
        tally["novelty_aurocs"] = [None] * len(tally["correct"])
    if header["method"] == "lda":
        tensors["state/hits"] = np.zeros((2, 7), np.int64)
    if header["method"] == "icon":
        _icon_2_to_3(tensors)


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


def _cache_3_to_4(header: Json, _: Arrays) -> None:
    _backbone_3_to_4(header["settings"]["backbone"])
    header["jpeg_fidelity"] = None


def _run_3_to_4(header: Json, _: Arrays) -> None:
    recipe = header["recipe"]
    _backbone_3_to_4(recipe["backbone"])
    unset = dict.fromkeys(("increment", "shots", "imbalance", "blurry"))
    recipe["config"] = unset | {"tail": "shuffled", "task_order": "listed"} | recipe["config"]
    _settings_3_to_4(recipe["config"]["method"], recipe["config"])


def _model_3_to_4(header: Json, tensors: Arrays) -> None:
    if header["method"] == "icon":
        tensors["state/trusts_waiting_rows"] = np.ones(1, np.float32)
    _backbone_3_to_4(header["source"] and header["source"]["backbone"])
    _settings_3_to_4(header["method"], header["settings"])


def _cache_4_to_5(header: Json, _: Arrays) -> None:
    _backbone_4_to_5(header["settings"]["backbone"])
    if header["drawn_split"]:
        header["drawn_split"]["group"] = None
    header["tuning"] = [name for name, key in (("fast", "teaching"), ("adapt", "adaptation")) if header[key]]


def _run_4_to_5(header: Json, _: Arrays) -> None:
    _backbone_4_to_5(header["recipe"]["backbone"])
    _settings_4_to_5(header["recipe"]["config"]["method"], header["recipe"]["config"])


def _model_4_to_5(header: Json, tensors: Arrays) -> None:
    _backbone_4_to_5(header["source"] and header["source"]["backbone"])
    _settings_4_to_5(header["method"], header["settings"])
    if header["method"] == "icon":
        tensors.setdefault("state/trusts_waiting_rows", np.zeros(0, np.float32))


def _backbone_4_to_5(identity: Json | None) -> None:
    if identity:
        identity["probe_output"] = None


def _settings_4_to_5(method: str, settings: Json) -> None:
    if method in ("icon-paper", "icon-joint"):
        settings |= {"head_steps": 1, "dropout": 0.0}


def _cache_5_to_6(header: Json, _: Arrays) -> None:
    _backbone_5_to_6(header["settings"]["backbone"])
    header |= {"inner_dimensions": 0, "unlabelled_folder": None}


def _run_5_to_6(header: Json, _: Arrays) -> None:
    _backbone_5_to_6(header["recipe"]["backbone"])


def _model_5_to_6(header: Json, tensors: Arrays) -> None:
    _backbone_5_to_6(header["source"] and header["source"]["backbone"])
    header["space"]["inner_dimensions"] = 0
    header |= {"named_classes": [], "history": []}
    for part in ("coarse", "fine") if header["method"] == "icon" else ():
        tensors[f"state/{part}_weights.labels"] = np.full_like(np.asarray(tensors[f"state/{part}_weights.filled"]), -1)


def _backbone_5_to_6(identity: Json | None) -> None:
    if identity:
        identity["inner"] = []


def _comparison_2_to_3(header: Json, _: Arrays) -> None:
    for method in header["methods"]:
        method |= dict.fromkeys(("base_accuracy", "novel_accuracy", "harmonic_accuracy")) | {"devices": []}
    header["groups"] = [{"name": "", **{key: header[key] for key in ("cache", "seeds", "reference", "methods")}}]


def _backbone_3_to_4(identity: Json | None) -> None:
    if identity:
        identity["preprocessing"] |= {"decoding": 1, "reduces_jpegs": False}


def _settings_3_to_4(method: str, settings: Json) -> None:
    if method == "ranpac":
        settings["balance"] = 0.0
    if method in ("icon-paper", "icon-joint"):
        settings |= {"principal_axes": True, "linear_coupling": False}


def _backbone_1_to_2(identity: Json | None) -> None:
    if identity:
        identity |= {"all_weights_hash": None, "update": None}


def _settings_1_to_2(method: str, settings: Json) -> None:
    if method in ("icon", "icon-paper", "icon-joint") and settings["latent_dim"] >= 8192:
        settings["latent_dim"] = "all"


_PAPER_DEFAULTS_3 = {"min_steps": 30, "posterior_std": 0.22, "principal_axes": True, "linear_coupling": False}
_PAPER_DEFAULTS_4 = {"min_steps": 100, "head_steps": 1, "dropout": 0.0}
FORMER_DEFAULTS: dict[int, dict[str, Json]] = {
    3: {"icon": {"epochs": 2}, "icon-paper": _PAPER_DEFAULTS_3, "icon-joint": _PAPER_DEFAULTS_3},
    4: {
        "icon-paper": _PAPER_DEFAULTS_4 | {"flow_blocks": 2, "flow_width": 128, "kl_weight": 0.02},
        "icon-joint": _PAPER_DEFAULTS_4,
    },
}
"""Each method's defaults that have changed, under the last version of a run that had them."""

CACHE = Format("icon-cache", [_cache_1_to_2, _cache_2_to_3, _cache_3_to_4, _cache_4_to_5, _cache_5_to_6])
RUN = Format("icon-run", [_run_1_to_2, lambda *_: None, _run_3_to_4, _run_4_to_5, _run_5_to_6])
# A run's checkpoint is a model too.
MODEL = Format("icon-model", [_model_1_to_2, _model_2_to_3, _model_3_to_4, _model_4_to_5, _model_5_to_6])
COMPARISON = Format("icon-comparison", [_comparison_1_to_2, _comparison_2_to_3])
TUNING_PROGRESS = Format("icon-tuning")
READY_BACKBONE = Format("icon-backbone")
