"""A continual classifier with scikit-learn's conventions."""

import copy
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from icon_core.errors import IconError, some
from icon_core.learner import Settings, plain_torch, seeded
from icon_core.methods import method_named
from icon_pipeline.api.arrays import (
    LABEL_TYPES,
    has_no_rows,
    labels_of,
    read_features,
    read_labels,
    read_no_rows,
    read_seed,
    read_space,
    read_texts,
    reading,
    with_labels_to_come,
)
from icon_pipeline.config.validation import validated
from icon_pipeline.environment.devices import choose_device
from icon_pipeline.models.history import step_now
from icon_pipeline.models.model import Model
from icon_pipeline.operations.lessons import Lesson
from icon_pipeline.operations.saving import writing_model
from icon_pipeline.operations.tasks import add_named, learn_task, require_aligned_texts
from icon_pipeline.runs.store import load_model
from icon_pipeline.schema.models import ModelHeader
from icon_pipeline.storage.digests import positions_of
from icon_pipeline.storage.migrations import MODEL
from icon_pipeline.storage.tensor_files import on_the_cpu

NESTED = "settings__"


class IconClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Learns classes batch after batch from features, as NumPy arrays or tensors, with scikit-learn's conventions.

    Args:
        method: `icon`, or any other name that `icon train --method` takes.
        settings: The method's config keys, such as `{"epochs": 4}`. To `set_params` and searches, that one is
            `settings__epochs`.
        random_state: Seeds the learner: an integer, a NumPy or PyTorch generator, or None for NumPy's global one.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        inner_dimensions: For rows that `--inner` made, the cache's attribute of that name. `icon` can then weigh their
            parts. Texts that are narrower than the rows say the same.

    Attributes:
        classes_: The labels so far, sorted, in the type that they were given in.
        n_features_in_: The width of a feature.
        feature_names_in_: The columns, if it was given a DataFrame. Later ones must be the same, in the same order.

    Example:
        >>> classifier = IconClassifier("lda")
        >>> _ = classifier.partial_fit([[1, 0, 0], [0, 1, 0]], ["cat", "dog"])
        >>> _ = classifier.partial_fit([[0, 0, 1]], ["owl"])
        >>> classifier.predict([[0.1, 0, 0.9], [0.8, 0.1, 0]]).tolist()
        ['owl', 'cat']
    """

    def __init__(
        self,
        method: str = "icon",
        *,
        settings: Mapping[str, Any] | None = None,
        random_state: Any = 1993,
        device: str = "auto",
        inner_dimensions: int = 0,
    ) -> None:
        self.method, self.settings, self.random_state, self.device = method, settings, random_state, device
        self.inner_dimensions = inner_dimensions

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, and with `deep` each given setting as `settings__KEY`."""
        settings = self.settings if deep and isinstance(self.settings, Mapping) else {}
        return dict(super().get_params(deep)) | {NESTED + key: value for key, value in settings.items()}

    def set_params(self, **params: Any) -> Self:
        """They take effect at the next `fit` or `partial_fit`. The latter refuses what would reshape the state."""
        nested = {key.removeprefix(NESTED): params.pop(key) for key in list(params) if key.startswith(NESTED)}
        super().set_params(**params)
        if nested:
            self.settings = {**(self.settings or {}), **nested}
        return self

    def fit(self, X: Any, y: Any, *, texts: Mapping[Any, Any] | None = None) -> Self:
        """Forgets what it knew, and learns these rows as one task. The arguments are those of `partial_fit`."""
        return self._learn(None, X, y, texts, [])

    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, texts: Mapping[Any, Any] | None = None) -> Self:
        """Learns these rows as one more task. An error leaves the classifier as it was.

        Args:
            X: Features, (rows, dimensions).
            y: Labels, (rows,): integers or strings, new or known.
            classes: Not needed. Labels to list in `classes_` before they come. Until then their probability is 0.
            texts: Maps each new label to its embedding (dimensions,) in the features' own space, as CLIP gives it.
                Give it in every call or in none. Where `X` has no rows, its new labels become classes by name alone.
        """
        to_come = self.classes_[self._columns < 0].tolist() if hasattr(self, "_model") else []
        to_come += [] if classes is None else np.array(list(classes)).tolist()
        return self._learn(getattr(self, "_model", None), X, y, texts, to_come)

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """From features (rows, dimensions) to probabilities (rows, classes), in the order of `classes_`."""
        features = self._fitting(X)
        probabilities = F.pad(self._model.probabilities(features), (0, 1))[:, self._columns].double()
        return (probabilities / probabilities.sum(1, keepdim=True)).numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        """From features (rows, dimensions) to labels (rows,)."""
        features = self._fitting(X)
        return np.asarray(self._labels[self._model.top(features)[1][:, 0].numpy()])

    def novelty(self, X: Any) -> NDArray[np.float64]:
        """For each row, from 0 to 1: the share of the known classes' own images that look more familiar.

        Rejecting what is above 0.95 loses about one known image in twenty. Only the method `icon` has it.
        """
        features = self._fitting(X)
        return self._model.required_novelty(features).double().numpy()

    def save(self, path: str | Path) -> str | None:
        """Writes a model file, as `icon export` does. Returns where the model that was at `path` is kept, if any."""
        check_is_fitted(self)
        with writing_model(Path(path)) as save:
            return save(self._model, step_now("save"))

    @classmethod
    def load(cls, path: str | Path, device: str = "auto") -> Self:
        """Opens a model file or a finished run."""
        model = load_model(Path(path), choose_device(device))
        settings, inner = model.learner.settings.model_dump(), model.space.inner_dimensions
        opened = cls(model.method, settings=settings, random_state=model.seed, device=device, inner_dimensions=inner)
        return opened._adopt(model)

    def __getstate__(self) -> dict[str, Any]:
        """A flow cannot be pickled, so the model travels as it does in a file, and on no GPU."""
        state = dict(super().__getstate__())
        if "_model" in state:
            header, tensors = self._model.packed()
            state["_model"] = MODEL.version, header.as_json(), on_the_cpu(tensors)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"inner_dimensions": 0} | state)
        if not isinstance(packed := state.get("_model"), tuple):
            return
        if len(packed) == 2:  # format 4 pickled its header's objects
            packed = 4, json.loads(json.dumps(packed[0], default=vars)), packed[1]
        header, tensors = MODEL.migrated(MODEL.checked_version(packed[0], Path("This pickle")), packed[1], packed[2])
        try:
            device = choose_device(self.device)
        except IconError:
            warnings.warn(f"There is no device {self.device} here, so this classifier runs on the CPU.", stacklevel=2)
            self.device, device = "cpu", torch.device("cpu")
        self._model = Model.unpacked(ModelHeader.among(header), tensors, device)

    def _fitting(self, X: Any) -> Tensor:
        """The features, provided that they have the columns that were learned from."""
        check_is_fitted(self)
        features = read_features(X, fewest_dimensions=1)
        with reading("X"):
            validate_data(self, X if hasattr(X, "columns") else features, reset=False, skip_check_array=True)
        return features

    def _learn(
        self, earlier: Model | None, X: Any, y: Any, texts: Mapping[Any, Any] | None, to_come: list[Any]
    ) -> Self:
        device = choose_device(self.device)
        with reading("settings"):
            given = dict(self.settings or {})
        settings = validated(method_named(self.method).defaults, given)
        with plain_torch(device):
            if texts and has_no_rows(X):
                features = read_no_rows(X, y, texts)
                values, labels, label_type = read_labels(list(texts), len(texts))
            else:
                features = self._fitting(X) if earlier else read_features(X)
                values, labels, label_type = read_labels(y, len(features))
            if earlier:
                _check_label_type(earlier, LABEL_TYPES.get(self._labels.dtype.kind, "str"), label_type)
                model = _continued(earlier, self.method, settings, device)
                if isinstance(self.random_state, int | np.integer):
                    model.seed = read_seed(self.random_state)
            else:
                space = read_space(features, texts, self.inner_dimensions)
                model = Model(self.method, settings, space, read_seed(self.random_state), device)
                model.label_type, model.feature_names = label_type, _column_names(X)
            names = list(values)
            if len(features):
                learn_task(model, Lesson(features, labels, names, read_texts(model, texts, values)), range(len(names)))
            else:
                require_aligned_texts(model)
                embeddings = read_texts(model, texts, values)
                assert embeddings is not None
                names = add_named(model, dict(zip(names, embeddings, strict=True)))
            model.history += (step_now("partial_fit" if earlier else "fit", len(features), names),)
        return self._adopt(model, to_come)

    def _adopt(self, model: Model, to_come: Sequence[Any] = ()) -> Self:
        labels = labels_of(model)
        self.classes_ = with_labels_to_come(labels, to_come)
        self._model, self._labels = model, labels
        self._columns = positions_of(self.classes_, labels)  # -1 for a class that has not come
        self.n_features_in_ = model.space.dimensions
        self.__dict__.pop("feature_names_in_", None)
        if model.feature_names:
            self.feature_names_in_ = np.array(model.feature_names, dtype=object)
        return self


def _column_names(X: Any) -> list[str] | None:
    columns = list(getattr(X, "columns", ()))
    return columns if columns and all(isinstance(column, str) for column in columns) else None


def _check_label_type(model: Model, earlier: str, given: str) -> None:
    is_named_anyway = given == "str" and model.source is not None  # as by `icon learn`
    if given != earlier and {given, earlier} != {"int", "float"} and not is_named_anyway:
        raise IconError(f"These labels are of type {given}, and the earlier ones of type {earlier}.")


def _continued(earlier: Model, method: str, settings: Settings, device: torch.device) -> Model:
    """A copy of the model that learns on with these settings."""
    if method != earlier.method:
        raise IconError(f"This classifier has learned with {earlier.method}. To change to {method}, call fit.")
    before = earlier.learner.settings
    if settings == before and device == earlier.device:
        return copy.deepcopy(earlier)

    def shapes(one: Settings) -> dict[str, torch.Size]:
        return {name: t.shape for name, t in type(earlier.learner)(one, earlier.learner.space).state().items()}

    with seeded(0):
        changed = [key for key, value in settings if value != getattr(before, key)]
        if shapes(settings) != shapes(before):
            raise IconError(f"What has been learned does not fit another {some(changed)}. Set it back, or call fit.")
    header, tensors = earlier.packed()
    return Model.unpacked(header.changed(settings=settings.model_dump(mode="json")), tensors, device)
