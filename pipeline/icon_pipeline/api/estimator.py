"""A continual classifier with scikit-learn's conventions."""

import copy
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from icon_core.errors import IconError, check_limit, plural, some
from icon_core.learner import Settings, plain_torch, seeded
from icon_core.methods import method_named
from icon_core.space import FeatureSpace
from icon_pipeline.cache.reader import Cache, Rows
from icon_pipeline.data.tags import checked_marks
from icon_pipeline.devices import CPU, choose_device, learning_device
from icon_pipeline.digests import positions_of, row_digests
from icon_pipeline.encode.encoder import begins_with_a_part, unstorable_rows
from icon_pipeline.migrations import MODEL, read_format_4_pickles
from icon_pipeline.model.model import Model
from icon_pipeline.model.records import UNKNOWN, ModelHeader, Source, step_now
from icon_pipeline.model.saving import writing_model
from icon_pipeline.model.tags import TagModel, unpacked
from icon_pipeline.operations.prediction import cache_for
from icon_pipeline.records import validated
from icon_pipeline.runs.store import load_model
from icon_pipeline.tensor_files import storable

NESTED = "settings__"
LABEL_TYPES = {"i": "int", "u": "int", "f": "float", "b": "bool"}


read_format_4_pickles()  # whose first import is of this module


class IconClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Learns classes batch after batch from features, as NumPy arrays or tensors, with scikit-learn's conventions.

    Args:
        method: `icon`, or any other name that `icon train --method` takes.
        settings: The method's config keys, such as `{"epochs": 4}`. To `set_params` and searches, that one is
            `settings__epochs`.
        random_state: Seeds the learner: an integer, a NumPy or PyTorch generator, or None for NumPy's global one.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        inner_dimensions: For a cache's rows, its attribute of that name. `icon` can then weigh their two
            parts. Texts that are narrower than the rows say the same.

    Attributes:
        classes_: The labels so far, sorted, in the type that they were given in. Tags stay in their order.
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
        self.method = method
        self.settings = settings
        self.random_state = random_state
        self.device = device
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
            y: Labels, (rows,): integers or strings, new or known. Or [tags](tags.md), (rows, tags): 1, 0, and -1 or
                NaN where it was not asked. A DataFrame's columns name them, and otherwise they are numbered.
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
        if isinstance(self._model, TagModel):
            return np.asarray(self._model.answers_to(features)[0], np.float64)
        probabilities = F.pad(self._model.probabilities(features), (0, 1))[:, self._columns].double()
        return (probabilities / probabilities.sum(1, keepdim=True)).numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        """From features (rows, dimensions) to labels (rows,), or tags (rows, tags). A model's costs count."""
        features = self._fitting(X)
        if isinstance(self._model, TagModel):
            return np.asarray(self._model.answers_to(features)[1], np.int64)
        return np.asarray(self._labels[self._model.decisions(features)[1][:, 0].numpy()])

    def novelty(self, X: Any) -> NDArray[np.float64]:
        """For each row, from 0 to 1: the share of the known classes' own images that look more familiar.

        Rejecting what is above 0.95 loses about one known image in twenty. Only the method `icon` has it.
        """
        features = self._fitting(X)
        self._model.require_novelty()
        return np.asarray(self._model.novelty(features), np.float64)

    def save(self, path: str | Path, cache: Cache | str | Path | None = None) -> str | None:
        """Writes a model file, as `icon export` does. Returns where the model that was at `path` is kept, if any.

        Give it the `cache` that the rows came from, and the model can label images.
        """
        check_is_fitted(self)
        if cache is not None:
            opened = cache_for(self._model, cache.path if isinstance(cache, Cache) else Path(cache))
            self._model.take_features_of(opened.description, opened.backbone_update)
        with writing_model(Path(path)) as save:
            return save(self._model, step_now("save"))

    @classmethod
    def load(cls, path: str | Path, device: str = "auto") -> Self:
        """Opens a model file or a finished run."""
        model = load_model(Path(path), choose_device(device))
        settings = model.learner.settings.model_dump()
        inner = model.space.inner_dimensions
        opened = cls(model.method, settings=settings, random_state=model.seed, device=device, inner_dimensions=inner)
        return opened._adopt(model)

    def __getstate__(self) -> dict[str, Any]:
        """A flow cannot be pickled, so the model travels as it does in a file, and on no GPU."""
        state = dict(super().__getstate__())
        if "_model" in state:
            header, tensors = self._model.packed()
            state["_model"] = MODEL.version, header.as_json(), storable(tensors, copies=True)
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
            self.device = "cpu"
            device = torch.device("cpu")
        self._model = unpacked(ModelHeader.among(header), tensors, device)

    def _fitting(self, X: Any) -> Tensor:
        """The features, provided that they have the columns that were learned from."""
        check_is_fitted(self)
        features = read_features(X, fewest_columns=1)
        space = self._model.space
        if features.shape[1] != space.dimensions and (remedy := _remedy_for_width(features, space)):
            raise IconError(f"X has {features.shape[1]} features, and this model takes {space.dimensions}. {remedy}")
        with reading("X"):
            validate_data(self, X if hasattr(X, "columns") else features, reset=False, skip_check_array=True)
        return features

    def _learn(
        self, earlier: Model | None, X: Any, y: Any, texts: Mapping[Any, Any] | None, to_come: list[Any]
    ) -> Self:
        device = learning_device(choose_device(self.device))
        with reading("settings"):
            given = dict(self.settings or {})
        if earlier.has_tags if earlier else is_matrix(y):
            return self._adopt(self._with_tags(earlier, X, y, texts, validated(Settings(), given)))
        settings = validated(method_named(self.method).defaults, given)
        with plain_torch(device):
            if texts and has_no_rows(X):
                if y is not None and not has_no_rows(y):
                    raise IconError("X has no rows, and y has some.")
                features = torch.zeros(0, np.shape(X)[1] if np.ndim(X) == 2 else _width_of(texts))
                values, labels, label_type = read_labels(list(texts), len(texts))
            else:
                features = self._fitting(X) if earlier else read_features(X)
                values, labels, label_type = read_labels(y, len(features))
            if earlier:
                so_far = LABEL_TYPES.get(self._labels.dtype.kind, "str")
                is_named_anyway = label_type == "str" and earlier.source is not None  # as by `icon learn`
                if label_type != so_far and {label_type, so_far} != {"int", "float"} and not is_named_anyway:
                    raise IconError(f"These labels are of type {label_type}, and the earlier ones of type {so_far}.")
                model = _continued(earlier, self.method, settings, device)
                if isinstance(self.random_state, int | np.integer):
                    model.seed = read_seed(self.random_state)
            else:
                space = read_space(features, texts, self.inner_dimensions)
                model = Model(self.method, settings, space, read_seed(self.random_state), device)
                model.label_type = label_type
                model.feature_names = names_of_columns(X)
            names = list(values)
            if len(features):
                numbers = np.arange(len(labels))
                rows = Rows(features.numpy(), labels, numbers, names, numbers, texts=read_texts(model, texts, values))
                model.learn_batch(rows, [range(len(names))], {UNKNOWN: numbers})
            else:
                model.require_aligned_texts()
                embeddings = torch.from_numpy(read_texts(model, texts, values))
                names = model.add_named(dict(zip(names, embeddings, strict=True)))
            model.record(step_now("partial_fit" if earlier else "fit", len(features), names))
        return self._adopt(model, to_come)

    def _with_tags(self, earlier: Any, X: Any, y: Any, texts: Mapping[Any, Any] | None, settings: Settings) -> Model:
        """A row is known by its features, so an answer that comes again counts once."""
        features = self._fitting(X) if earlier else read_features(X)
        with reading("y"):
            marks = checked_marks(check_array(y, accept_sparse=False, dtype="f8", ensure_all_finite="allow-nan"), "y")
        if len(marks) != len(features):
            raise IconError(f"X has {plural(len(features), 'row')} and y has {len(marks):,}.")
        known = labels_of(earlier).tolist() if earlier else []
        values = list(getattr(y, "columns", [*known, *range(len(known), marks.shape[1])][: marks.shape[1]]))
        space = earlier.space if earlier else read_space(features, texts, self.inner_dimensions)
        model = copy.deepcopy(earlier) or TagModel(self.method, settings, space, read_seed(self.random_state), CPU)
        model.label_type = earlier.label_type if earlier else "str" if isinstance(values[0], str) else "int"
        named = {str(value): value for value in values}
        numbers, keys = np.arange(len(marks)), row_digests(features.half().numpy())
        rows = Rows(features.numpy(), marks, numbers, list(named), numbers, keys, texts=read_texts(model, texts, named))
        model.learn_tags(rows, Source())
        model.feature_names = earlier.feature_names if earlier else names_of_columns(X)
        model.record(step_now("partial_fit" if earlier else "fit", len(marks), named))
        return model

    def _adopt(self, model: Model, to_come: Sequence[Any] = ()) -> Self:
        labels = labels_of(model)
        with reading("classes"):
            self.classes_ = np.union1d(labels, np.array(to_come, str if labels.dtype.kind == "U" else labels.dtype))
        self.classes_ = labels if model.has_tags else self.classes_
        self._model = model
        self._labels = labels
        self._columns = positions_of(self.classes_.tolist(), labels.tolist())  # -1 for a class that has not come
        self.n_features_in_ = model.space.dimensions
        self.__dict__.pop("feature_names_in_", None)
        if model.feature_names:
            self.feature_names_in_ = np.array(model.feature_names, dtype=object)
        return self


def _remedy_for_width(features: Tensor, space: FeatureSpace) -> str | None:
    if features.shape[1] == space.own_dimensions:
        return "It reads the inner part too, as in open_cache(path).load(split).features."
    if len(features) > 1 and begins_with_a_part(features.numpy(), space.dimensions):
        return f"It reads no inner part, so give it X[:, :{space.dimensions}]."
    return None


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


class WrongType(IconError, TypeError):
    """scikit-learn's tools expect a TypeError, and icon's users an IconError."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (WrongType if isinstance(error, TypeError) else IconError)(f"Cannot read {name}: {error}") from error


def read_features(X: Any, fewest_columns: int = 2) -> Tensor:
    """Float32, (rows, dimensions)."""
    with reading("X"):
        plain = X.detach().cpu().float().numpy() if isinstance(X, Tensor) else X
        array = check_array(plain, dtype="f4", order="C", ensure_min_features=fewest_columns, ensure_all_finite=False)
    check_limit("dimensions", array.shape[1], "X")
    if faults := unstorable_rows(array):
        raise IconError(f"Row {min(faults)} of X {faults[min(faults)]}.")
    return torch.tensor(array)


def names_of_columns(X: Any) -> list[str] | None:
    return list(X.columns) if set(map(type, getattr(X, "columns", ()))) == {str} else None


def is_matrix(y: Any) -> bool:
    with reading("y"):
        return (y.shape if hasattr(y, "shape") else np.asarray(y).shape)[1:] > (1,)


def has_no_rows(X: Any) -> bool:
    with suppress(TypeError):
        return len(X) == 0
    return False


def _width_of(texts: Mapping[Any, Any]) -> int:
    with reading("texts"):
        return torch.as_tensor(next(iter(texts.values()))).numel()


def read_space(features: Tensor, texts: Mapping[Any, Any] | None, inner_dimensions: Any) -> FeatureSpace:
    size = features.shape[1]
    if not isinstance(inner_dimensions, int | np.integer) or not 0 <= inner_dimensions < size - 1:
        raise IconError(f"inner_dimensions is {inner_dimensions!r}. It must be a whole number from 0 to {size - 2}.")
    own = size - int(inner_dimensions)
    if texts and own == size and begins_with_a_part(features.numpy(), _width_of(texts)):
        own = _width_of(texts)
    return FeatureSpace(size, own if texts else 0, bool(texts), size - own)


def read_labels(y: Any, rows: int) -> tuple[dict[str, Any], NDArray[np.int64], str]:
    """Each class's name with the user's value for it, each row's class among those, and the values' type."""
    with reading("y"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # one image of each class is in order
        y = column_or_1d(y.cpu() if isinstance(y, Tensor) else y, warn=True)
        check_classification_targets(y)
    if len(y) != rows:
        raise IconError(f"X has {plural(rows, 'row')} and y has {len(y):,}.")
    values, labels = np.unique(y, return_inverse=True)
    label_type = LABEL_TYPES.get((np.array(values.tolist()) if values.dtype == object else values).dtype.kind, "str")
    return {str(int(v) if label_type == "float" else v): v for v in values.tolist()}, labels, label_type


def labels_of(model: Model) -> NDArray[Any]:
    """Its classes in the type that they were given in. Once one has a name, all are strings."""
    names = np.array(model.all_names)
    if model.label_type == "bool" and set(names) <= {"True", "False"}:
        return np.asarray(names == "True")
    imported = model.source is not None and model.source.is_imported
    if all(re.fullmatch(r"0|-?[1-9][0-9]*", name) for name in names):
        if not imported and model.label_type in ("str", "float"):
            return names.astype(model.label_type)
        for kind in (np.int64, np.uint64):
            with suppress(OverflowError):
                return np.array(list(map(int, names)), kind)
    return names


def read_seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    if isinstance(random_state, torch.Generator):
        return int(torch.randint(2**31, (), generator=random_state, device=random_state.device))
    if isinstance(random_state, int | np.integer) and random_state >= 0:
        return int(random_state)
    with reading("random_state"):
        return int(check_random_state(random_state).randint(2**31))


def read_texts(model: Model, texts: Mapping[Any, Any] | None, labels: dict[str, Any]) -> NDArray[np.float32] | None:
    """One row for each of `labels`, which maps names to the user's values. A known class's row is not read."""
    learner = model.learner
    if not learner.uses_texts:
        if texts:
            raise IconError("This classifier does not use texts. Give them from the first call, to a method that does.")
        return None
    rows = torch.zeros(len(labels), learner.space.text_dimensions)
    known = set(model.all_names)
    new = {row: label for row, (name, label) in enumerate(labels.items()) if name not in known}
    if missing := [label for label in new.values() if label not in (texts or {})]:
        raise IconError(f"This classifier uses texts, and `texts` has none for {some(missing)}.")
    for row, label in new.items():
        with reading(f"the text of {label!r}"):
            text = torch.as_tensor((texts or {})[label]).reshape(1, -1)
        if text.shape[1] != rows.shape[1]:
            raise IconError(f"The text of {label!r} has {text.shape[1]} dimensions, and must have {rows.shape[1]}.")
        rows[row] = F.normalize(read_features(text))[0]
    return rows.numpy()
