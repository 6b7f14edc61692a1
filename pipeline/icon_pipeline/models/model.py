"""A model: a classifier that knows its classes' names and how its features are made."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from icon_core.classifier import Classifier
from icon_core.errors import IconError
from icon_core.learner import Learner, Settings, first_members, state_bytes
from icon_core.methods import method_named
from icon_core.methods.baselines.closed_form import with_named_classes
from icon_core.methods.baselines.prompts import PromptLearner
from icon_core.space import FeatureSpace
from icon_pipeline.backbones import load_text_tower_of
from icon_pipeline.backbones.prompting import Prompter
from icon_pipeline.config.validation import validated
from icon_pipeline.datasets.class_texts import spoken
from icon_pipeline.models.ledger import Ledger
from icon_pipeline.schema.features import FeatureSource
from icon_pipeline.schema.models import ModelHeader, StoredStep
from icon_pipeline.schema.runs import Stabilization
from icon_pipeline.storage.array_files import prefixed, under
from icon_pipeline.storage.tensor_files import Tensors, on_the_cpu


class Model(Classifier):
    def __init__(self, method: str, settings: Settings, space: FeatureSpace, seed: int, device: torch.device) -> None:
        super().__init__(method, settings, space, seed, device)
        self.class_names: list[str] = []
        self.texts: Tensor | None = None  # one row for each class
        self.source: FeatureSource | None = None
        self.backbone_update: Tensors = {}
        self.named: dict[str, Tensor] = {}  # the texts of classes that the learner has no image of
        self.history: tuple[StoredStep, ...] = ()
        self.lessons: list[str] = []  # before there was a ledger, a digest of the rows of each `icon learn`
        self.ledger = Ledger()
        self.stabilized: Stabilization | None = None
        self.label_type = "str"  # of the labels that `IconClassifier` was given
        self.feature_names: list[str] | None = None  # its DataFrame's columns

    def learn(self, features: Tensor, labels: Tensor, classes: int, *more: Any, **options: Any) -> None:
        """A method that learns prompts gets the text tower, and the names of the first `classes` classes."""
        if isinstance(self.learner, PromptLearner):
            prompter = self.learner.tower
            if not isinstance(prompter, Prompter):
                prompter = self.learner.tower = Prompter(load_text_tower_of(self.source, self.method), self.device)
            prompter.names = [spoken(name) for name in self.class_names[:classes]]
        super().learn(features, labels, classes, *more, **options)

    def regroup(self, places: Tensor) -> None:
        """A joined class has its first member's name and text."""
        super().regroup(places)
        first = first_members(places)
        self.class_names = [self.class_names[label] for label in first.tolist()]
        self.texts = None if self.texts is None else self.texts[first]
        self.ledger = self.ledger.regrouped(places.numpy())

    def forget_all(self) -> None:
        """But the named classes, and how its features are made."""
        super().forget_all()
        self.class_names, self.texts, self.ledger, self.lessons = [], None, Ledger(), []

    def scores(self, features: Tensor) -> Tensor:
        """One for each of `all_names`."""
        if not (self.named and self.space.text_aligned):
            return super().scores(features)
        features, texts = features.to(self.device).float(), torch.stack(list(self.named.values())).to(self.device)
        if self.texts is None:
            return with_named_classes(features[:, :0], features, texts)
        return with_named_classes(super().scores(features), features, torch.cat([self.texts.to(texts), texts]))

    @property
    def class_count(self) -> int:
        return len(self.class_names) + len(self.named)

    @property
    def all_names(self) -> list[str]:
        """The learned classes, and then the named ones."""
        return [*self.class_names, *self.named]

    @property
    def state_bytes(self) -> int:
        return state_bytes(self.state())

    @property
    def class_counts(self) -> dict[str, int | None]:
        return dict(zip(self.class_names, self.ledger.counts, strict=True)) | dict.fromkeys(self.named, 0)

    def required_novelty(self, features: Tensor) -> Tensor:
        if (novelty := self.novelty(features)) is not None:
            return novelty
        if type(self.learner).novelty is Learner.novelty:
            raise IconError(f"{self.method} gives no novelty, so it can reject nothing. The method icon does.")
        raise IconError(
            "This model has scored no held-out image, so it has no scale for novelty. It gets one when it learns more "
            "images of a known class, or two of a new one, with fit_head_weights on."
        )

    def packed(self) -> tuple[ModelHeader, Tensors]:
        header = ModelHeader(
            method=self.method,
            settings=self.learner.settings.model_dump(mode="json"),
            space=self.space,
            seed=self.seed,
            tasks_learned=self.tasks_learned,
            class_names=self.class_names,
            source=self.source,
            lessons=self.lessons,
            stabilized=self.stabilized,
            label_type=self.label_type,
            feature_names=self.feature_names,
            class_counts=self.ledger.counts,
            named_classes=list(self.named),
            history=list(self.history),
        )
        tensors = prefixed("state/", self.state()) | prefixed("update/", self.backbone_update)
        tensors |= {"images/keys": torch.tensor(self.ledger.keys), "images/labels": torch.tensor(self.ledger.labels)}
        tensors |= {"named_texts": torch.stack(list(self.named.values()))} if self.named else {}
        return header, tensors if self.texts is None else tensors | {"texts": self.texts}

    @classmethod
    def unpacked(cls, header: ModelHeader, stored: Mapping[str, Any], device: torch.device) -> Self:
        tensors = on_the_cpu(stored)
        settings = validated(method_named(header.method).defaults, header.settings)
        model = cls(header.method, settings, header.space, header.seed, device)
        try:
            model.load_state(under("state/", tensors), header.tasks_learned)
        except KeyError as error:
            raise IconError(
                f"The code of {header.method} has changed since this was stored: {error.args[0]}."
            ) from error
        model.class_names, model.texts = list(header.class_names), tensors.get("texts")
        model.source, model.backbone_update = header.source, under("update/", tensors)
        model.lessons, model.stabilized, model.label_type = list(header.lessons), header.stabilized, header.label_type
        model.feature_names, model.history = header.feature_names, tuple(header.history)
        model.named = dict(zip(header.named_classes, tensors.get("named_texts", ()), strict=True))
        model.ledger = Ledger(
            list(header.class_counts), tensors["images/keys"].numpy(), tensors["images/labels"].numpy()
        )
        return model
