"""What a model holds: a classifier, its classes' names, and how its features are made. `model` changes it."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from icon_core.classifier import Classifier
from icon_core.errors import IconError
from icon_core.feature_maps import FeatureMap
from icon_core.learner import Learner, Settings, scoring_batches, state_bytes
from icon_core.methods.baselines.closed_form import with_named_classes
from icon_core.methods.icon.state import IconState
from icon_core.objectives import nce_logits
from icon_core.space import FeatureSpace
from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.loading import backbone_of_width, load_described_backbone
from icon_pipeline.backbones.vit import Update
from icon_pipeline.description import EncoderDescription
from icon_pipeline.devices import learning_device
from icon_pipeline.migrations import Arrays
from icon_pipeline.model.costs import savings
from icon_pipeline.model.ledger import Ledger
from icon_pipeline.model.records import Costs, ModelHeader, Stabilization, StoredStep
from icon_pipeline.records import validated
from icon_pipeline.tensor_files import prefixed, storable, under

RAREST_KNOWN = 0.99  # as a novelty
NOT_QUITE_ONE = 1 - 1e-6
Whereabouts = tuple[Path | None, str | nn.Module | None]
"""A backbone's weights, and its SPEC or module, where they are not as on record."""


class ModelState(Classifier):
    has_tags = False
    noun = "class"

    def __init__(self, method: str, settings: Settings, space: FeatureSpace, seed: int, device: torch.device) -> None:
        super().__init__(method, settings, space, seed, learning_device(device))
        self.backbone_device = device
        self.source: EncoderDescription | None = None
        self.backbone_update: Update = {}
        self.backbone_is_at: Whereabouts = (None, None)
        self.label_type = "str"  # this and the next are of what `IconClassifier` was given
        self.feature_names: list[str] | None = None
        self.class_names: list[str] = []
        self.texts: Tensor | None = None  # one row for each class
        self.named: dict[str, Tensor] = {}  # the texts of classes that the learner has no image of
        self.text_scale: tuple[float, float] | None = None  # for the novelty of those
        self.ledger = Ledger()
        self.history: tuple[StoredStep, ...] = ()
        self.stabilized: Stabilization | None = None
        self.costs: Costs = {}

    @property
    def all_names(self) -> list[str]:
        """The learned classes, and then the named ones."""
        return [*self.class_names, *self.named]

    @property
    def class_count(self) -> int:
        return len(self.class_names) + len(self.named)

    @property
    def class_counts(self) -> dict[str, int | None]:
        return dict(zip(self.class_names, self.ledger.counts, strict=True)) | dict.fromkeys(self.named, 0)

    @property
    def state_bytes(self) -> int:
        return state_bytes(self.state())

    def scores(self, features: Tensor) -> Tensor:
        """One for each of `all_names`."""
        if not (self.named and self.space.text_aligned):
            return super().scores(features)
        features = features.to(self.device).float()
        texts = torch.stack(list(self.named.values())).to(self.device)
        if self.texts is None:
            return with_named_classes(features[:, :0], features, texts)
        return with_named_classes(super().scores(features), features, torch.cat([self.texts.to(texts), texts]))

    def novelties(self, features: Tensor) -> Tensor | None:
        """An image is also familiar if it is as near a named class's text as images are to their own class's."""
        novelty = super().novelties(features)
        if novelty is None or not (self.named and self.text_scale):
            return novelty
        texts = torch.stack(list(self.named.values())).to(self.device)
        nearest = nce_logits(features[:, : texts.shape[1]].to(texts), texts, temperature=1).amax(1)
        mean, deviation = self.text_scale
        return novelty.minimum((1 + torch.erf((mean - nearest) / (deviation * 2**0.5))) / 2)

    def _are_foreign(self, features: Tensor, novelty: Tensor) -> Tensor:
        """Rare among the known images, and also far from all of them, which one from another camera is not."""
        is_far = self.learner.are_far(self.mapped(features)) if isinstance(self.learner, IconState) else novelty == 1
        return is_far & (novelty > RAREST_KNOWN) & bool(self.text_scale or not self.named)

    def are_foreign(self, features: Tensor, novelty: Tensor) -> Tensor:
        batches = list(scoring_batches(features, self.class_count))
        parts = zip(batches, novelty.to(self.device).split(list(map(len, batches))), strict=True)
        with self._working_on(features, self.class_count):
            return torch.cat([self._are_foreign(*part) for part in parts]).cpu()

    def decisions(self, features: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        """As `top`, but by the least expected cost."""
        return self.top(features, count, by=partial(savings, self.costs, self.all_names) if self.costs else None)

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        """A graph's outputs: probabilities, any novelty, which is 1 only for what is foreign, and with costs labels."""
        outputs = [probabilities := self.scores(features).softmax(1)]
        if (novelty := self.novelties(features)) is not None:
            outputs.append(torch.where(self._are_foreign(features, novelty), 1, novelty.clamp_max(NOT_QUITE_ONE)))
        return (*outputs, savings(self.costs, self.all_names, probabilities).argmax(1)) if self.costs else (*outputs,)

    def require_novelty(self) -> None:
        if self.novelty(torch.ones(1, self.space.dimensions)) is not None:
            return
        if type(self.learner).novelty is Learner.novelty:
            raise IconError(f"{self.method} gives no novelty, so it can reject nothing. The method icon does.")
        raise IconError(
            "This model has scored no held-out image, so it has no scale for novelty. It gets one when it learns more "
            "images of a known class, or two of a new one, with fit_head_weights on."
        )

    def record(self, step: StoredStep) -> None:
        self.history += (step,)

    def take_features_of(self, source: EncoderDescription | None, update: Update) -> None:
        self.source = source
        self.backbone_update = update

    def load_backbone(self) -> Backbone:
        """It then remembers where that is."""
        weights, named = self.backbone_is_at
        if isinstance(named, str) and not (self.source and self.source.backbone):
            backbone = backbone_of_width(named, weights, self.space.dimensions)
            self.source = EncoderDescription(backbone=backbone.identity, precision="fp32").moved_to(named, weights)
            return backbone
        source = self.source or EncoderDescription(backbone=None, precision="imported")
        backbone = load_described_backbone(source, self.backbone_update, *self.backbone_is_at)
        self.source = source.moved_to(backbone.spec, backbone.weights)
        return backbone

    def stabilize(self, feature_map: FeatureMap, summary: Stabilization) -> None:
        self.feature_map = feature_map
        self.stabilized = summary

    def require_aligned_texts(self) -> None:
        if not (self.learner.uses_texts and self.space.text_aligned):
            raise IconError(
                "A class by its name alone needs texts in the same space as the images, as CLIP gives them, and a "
                "method that uses them, such as icon. Give this model some images of the class."
            )

    def packed(self) -> tuple[ModelHeader, Arrays]:
        of_ledger, tensors = self.ledger.packed()
        derived = {"named_classes": [*self.named], "settings": self.learner.settings.model_dump(mode="json")}
        tensors |= prefixed("state/", self.state()) | prefixed("update/", self.backbone_update)
        tensors |= {"named_texts": torch.stack(list(self.named.values()))} if self.named else {}
        tensors |= {} if self.texts is None else {"texts": self.texts}
        return ModelHeader.among(vars(self) | of_ledger | derived | {"has_tags": self.has_tags}), tensors

    @classmethod
    def unpacked(cls, header: ModelHeader, stored: Mapping[str, Any], device: torch.device) -> Self:
        tensors = storable(stored, copies=True)
        settings = validated(cls.kind_of(header.method).defaults, header.settings)
        model = cls(header.method, settings, header.space, header.seed, device)
        model.take_features_of(header.source, under("update/", tensors))
        try:
            model.load_state(under("state/", tensors), header.tasks_learned)
        except KeyError as error:
            raise IconError(f"{header.method}'s code has changed since this was stored: {error.args[0]}.") from error
        for name in ("class_names", "label_type", "feature_names", "text_scale", "stabilized", "costs"):
            setattr(model, name, getattr(header, name))
        model.texts = tensors.get("texts")
        model.named = dict(zip(header.named_classes, tensors.get("named_texts", ()), strict=True))
        model.ledger = Ledger.unpacked(header, tensors)
        model.history = tuple(header.history)
        return model
