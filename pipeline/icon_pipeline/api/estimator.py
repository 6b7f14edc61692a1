"""A continual classifier with scikit-learn's conventions."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d
from torch import Tensor

from icon_core.errors import IconError, some
from icon_core.learner import FeatureSpace
from icon_core.limits import check_limit
from icon_core.methods import method_named
from icon_pipeline.config.validation import validated
from icon_pipeline.environment.devices import choose_device
from icon_pipeline.environment.failures import cause_of
from icon_pipeline.models.learning import learn_task
from icon_pipeline.models.lessons import Lesson
from icon_pipeline.models.model import Model
from icon_pipeline.runs.store import load_model
from icon_pipeline.schema.chunks import unstorable_rows

LABEL_TYPES = {"i": "int", "u": "int", "f": "float", "b": "bool"}


class IconClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Learns classes batch after batch from features, as NumPy arrays or tensors, with scikit-learn's conventions.

    Args:
        method: `icon`, or any other name that `icon train --method` takes.
        settings: The method's config keys, such as `{"epochs": 4}`.
        random_state: Seeds the learner.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Attributes:
        classes_: The labels so far, sorted, in the type that they were given in.
        n_features_in_: The width of a feature.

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
        random_state: int = 1993,
        device: str = "auto",
    ) -> None:
        self.method, self.settings, self.random_state, self.device = method, settings, random_state, device

    def fit(self, X: Any, y: Any, *, texts: Mapping[Any, Any] | None = None) -> Self:
        """Forgets what it knew, and learns these rows as one task. The arguments are those of `partial_fit`."""
        return self._learn(None, X, y, texts)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, texts: Mapping[Any, Any] | None = None) -> Self:
        """Learns these rows as one more task. An error leaves the classifier as it was.

        Args:
            X: Features, (rows, dimensions).
            y: Labels, (rows,): integers or strings, new or known.
            classes: Not needed, and ignored.
            texts: Maps each new label to its embedding (dimensions,) in the features' own space, as CLIP gives it.
                Give it in every call or in none.
        """
        return self._learn(copy.deepcopy(getattr(self, "_model", None)), X, y, texts)

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """From features (rows, dimensions) to probabilities (rows, classes), in the order of `classes_`."""
        check_is_fitted(self)
        probabilities = self._model.probabilities(_features(X, self.n_features_in_))
        return probabilities[:, self._columns].double().numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        """From features (rows, dimensions) to labels (rows,)."""
        check_is_fitted(self)
        best = self._model.top(_features(X, self.n_features_in_))[1][:, 0].numpy()
        return np.asarray(self._labels[best])

    def save(self, path: str | Path) -> None:
        """Writes a model file, the same as `icon export` does."""
        check_is_fitted(self)
        self._model.save(Path(path))

    @classmethod
    def load(cls, path: str | Path, device: str = "auto") -> Self:
        """Opens a model file or a finished run."""
        model = load_model(Path(path), choose_device(device))
        settings = model.learner.settings.model_dump()
        return cls(model.method, settings=settings, random_state=model.seed, device=device)._adopt(model)

    def _learn(self, model: Model | None, X: Any, y: Any, texts: Mapping[Any, Any] | None) -> Self:
        features = _features(X, model.learner.space.dimensions if model else None)
        with _reading("y"):
            y = column_or_1d(y.cpu() if isinstance(y, Tensor) else y)
            check_classification_targets(y)
        if len(y) != len(features):
            raise IconError(f"X has {len(features):,} rows and y has {len(y):,}.")
        values, labels = np.unique(y, return_inverse=True)
        label_type = LABEL_TYPES.get(np.array(values.tolist()).dtype.kind, "str")
        names = [str(int(v) if label_type == "float" else v) for v in values.tolist()]
        if model is None:
            size = features.shape[1]
            settings = validated(method_named(self.method).defaults, self.settings or {})
            space = FeatureSpace(size, size, text_aligned=True) if texts else FeatureSpace(size)
            model = Model(self.method, settings, space, self.random_state, choose_device(self.device))
            model.label_type = label_type
        elif label_type != model.label_type and {label_type, model.label_type} != {"int", "float"}:
            raise IconError(f"These labels are of type {label_type}, and the earlier ones of type {model.label_type}.")
        lesson = Lesson(features, labels, names, _texts(model, texts, dict(zip(names, values.tolist(), strict=True))))
        learn_task(model, lesson, range(len(names)))
        return self._adopt(model)

    def _adopt(self, model: Model) -> Self:
        names = np.array(model.class_names)
        self._model = model
        self._labels = names == "True" if model.label_type == "bool" else names.astype(model.label_type)
        self._columns = self._labels.argsort()
        self.classes_ = self._labels[self._columns]
        self.n_features_in_ = model.learner.space.dimensions
        return self


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise IconError(f"Cannot read {name}: {cause_of(error)}.") from error


def _features(X: Any, dimensions: int | None) -> Tensor:
    with _reading("X"):
        features = (
            X.detach().cpu().float() if isinstance(X, Tensor) else torch.tensor(np.ascontiguousarray(X, np.float32))
        )
    if features.ndim != 2 or not len(features) or features.shape[1] < 2:
        raise IconError(f"X has shape {tuple(features.shape)}; it must be (rows, two or more dimensions).")
    check_limit("dimensions", features.shape[1], "X")
    if dimensions not in (None, features.shape[1]):
        raise IconError(f"X has {features.shape[1]} features, and the classifier takes {dimensions}.")
    if faults := unstorable_rows(features.numpy()):
        raise IconError(f"Row {min(faults)} of X {faults[min(faults)]}.")
    return features


def _texts(model: Model, texts: Mapping[Any, Any] | None, labels: dict[str, Any]) -> Tensor | None:
    """One row for each of `labels`, which maps names to the user's values. A known class's row is not read."""
    learner = model.learner
    if not learner.uses_texts:
        if texts:
            raise IconError(
                "This classifier does not use texts. Give them from the first call on, to a method that does."
            )
        return None
    rows = torch.zeros(len(labels), learner.space.text_dimensions)
    new = {row: label for row, (name, label) in enumerate(labels.items()) if name not in model.class_names}
    if missing := [label for label in new.values() if label not in (texts or {})]:
        raise IconError(f"This classifier uses texts, and `texts` has none for {some(missing)}.")
    for row, label in new.items():
        with _reading(f"the text of {label!r}"):
            text = torch.as_tensor((texts or {})[label]).reshape(1, -1)
        rows[row] = F.normalize(_features(text, rows.shape[1]))[0]
    return rows
