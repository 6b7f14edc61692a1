"""The estimator's arguments, checked and in the forms that a model takes."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d
from torch import Tensor

from icon_core.errors import IconError, check_limit, plural, some
from icon_core.space import FeatureSpace
from icon_pipeline.models.model import Model
from icon_pipeline.schema.chunks import begins_with_a_part, unstorable_rows

LABEL_TYPES = {"i": "int", "u": "int", "f": "float", "b": "bool"}


class WrongType(IconError, TypeError):
    """scikit-learn's tools expect a TypeError, and icon's users an IconError."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (WrongType if isinstance(error, TypeError) else IconError)(f"Cannot read {name}: {error}") from error


def read_features(X: Any, fewest_dimensions: int = 2) -> Tensor:
    """Float32, (rows, dimensions)."""
    with reading("X"):
        plain = X.detach().cpu().float().numpy() if isinstance(X, Tensor) else X
        array = check_array(
            plain, dtype=np.float32, order="C", ensure_min_features=fewest_dimensions, ensure_all_finite=False
        )
    check_limit("dimensions", array.shape[1], "X")
    if faults := unstorable_rows(array):
        raise IconError(f"Row {min(faults)} of X {faults[min(faults)]}.")
    return torch.tensor(array)


def has_no_rows(X: Any) -> bool:
    with suppress(TypeError):
        return len(X) == 0
    return False


def read_no_rows(X: Any, y: Any, texts: Mapping[Any, Any]) -> Tensor:
    """Features without a row. They are as wide as `X`, or as the texts where it has no columns either."""
    if y is not None and not has_no_rows(y):
        raise IconError("X has no rows, and y has some.")
    return torch.zeros(0, np.shape(X)[1] if np.ndim(X) == 2 else _width_of(texts))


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
    imported = model.source is not None and model.source.precision == "imported"
    if all(re.fullmatch(r"0|-?[1-9][0-9]*", name) for name in names):
        if not imported and model.label_type in ("str", "float"):
            return names.astype(model.label_type)
        for kind in (np.int64, np.uint64):
            with suppress(OverflowError):
                return np.array(list(map(int, names)), kind)
    return names


def with_labels_to_come(labels: NDArray[Any], to_come: Sequence[Any]) -> NDArray[Any]:
    """Both, sorted, in the type of `labels`."""
    with reading("classes"):
        return np.union1d(labels, np.array(to_come, str if labels.dtype.kind == "U" else labels.dtype))


def read_seed(random_state: Any) -> int:
    """An integer is the seed. From anything else, one is drawn."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    if isinstance(random_state, torch.Generator):
        return int(torch.randint(2**31, (), generator=random_state, device=random_state.device))
    if isinstance(random_state, int | np.integer) and random_state >= 0:
        return int(random_state)
    with reading("random_state"):
        return int(check_random_state(random_state).randint(2**31))


def read_texts(model: Model, texts: Mapping[Any, Any] | None, labels: dict[str, Any]) -> Tensor | None:
    """One row for each of `labels`, which maps names to the user's values. A known class's row is not read."""
    learner = model.learner
    if not learner.uses_texts:
        if texts:
            raise IconError(
                "This classifier does not use texts. Give them from the first call on, to a method that does."
            )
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
            raise IconError(
                f"The text of {label!r} has {text.shape[1]} dimensions; the classifier takes {rows.shape[1]}."
            )
        rows[row] = F.normalize(read_features(text))[0]
    return rows
