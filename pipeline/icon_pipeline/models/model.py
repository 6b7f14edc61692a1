"""A model: a learner's state, its class names and its backbone's identity."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from icon_core.classifier import Classifier
from icon_core.errors import IconError
from icon_core.learner import FeatureSpace, state_bytes
from icon_core.methods import method_named
from icon_pipeline.files import Json
from icon_pipeline.runs.config import validated
from icon_pipeline.tensor_files import is_model_file, under, write_tensors


@dataclass
class Model:
    classifier: Classifier
    class_names: list[str]
    texts: Tensor | None = None  # one row for each class
    source: Json = field(default_factory=dict)  # how its features are made: `Cache.source`
    lessons: list[str] = field(default_factory=list)  # a digest of the rows of each `icon learn`
    stabilized: Json | None = None
    label_type: str = "str"  # of the labels that `IconClassifier` was given

    @property
    def state_bytes(self) -> int:
        return state_bytes(self.classifier.state())

    def packed(self) -> tuple[Json, dict[str, Tensor]]:
        classifier = self.classifier
        header = {
            "method": classifier.method,
            "settings": classifier.learner.settings.model_dump(mode="json"),
            "space": asdict(classifier.learner.space),
            "seed": classifier.seed,
            "tasks_learned": classifier.tasks_learned,
            "class_names": self.class_names,
            "source": self.source,
            "lessons": self.lessons,
            "stabilized": self.stabilized,
            "label_type": self.label_type,
        }
        tensors = {f"state/{name}": tensor for name, tensor in classifier.state().items()}
        return header, tensors if self.texts is None else tensors | {"texts": self.texts}

    @classmethod
    def unpacked(cls, header: Json, tensors: Mapping[str, Tensor], device: torch.device) -> "Model":
        settings = validated(method_named(header["method"]).defaults, header["settings"])
        classifier = Classifier(header["method"], settings, FeatureSpace(**header["space"]), header["seed"], device)
        try:
            classifier.load_state(under("state/", tensors), header["tasks_learned"])
        except KeyError as error:
            raise IconError(
                f"The code of {header['method']} has changed since this was stored: {error.args[0]}."
            ) from error
        details = {key: header[key] for key in ("class_names", "source", "lessons", "stabilized", "label_type")}
        return cls(classifier, texts=tensors.get("texts"), **details)

    def save(self, path: Path) -> None:
        check_model_target(path)
        write_tensors(path, *self.packed())


def check_model_target(path: Path) -> None:
    """Only a model may be replaced by a model."""
    is_checkpoint = (path.parent / "run.json").exists() and path.name == "checkpoint.safetensors"
    if path.exists() and (is_checkpoint or not is_model_file(path)):
        raise IconError(f"{path} exists and is not an exported model. Choose another --out; a model is one file.")
