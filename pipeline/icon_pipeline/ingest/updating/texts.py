"""A cache's class texts, which can change without any image being encoded."""

import numpy as np

from icon_pipeline.backbones.base import Backbone
from icon_pipeline.backbones.text import embed_classes
from icon_pipeline.cache.group import Columns
from icon_pipeline.cache.reader import Cache
from icon_pipeline.cache.replacing import replace_classes
from icon_pipeline.cache.writer import class_columns
from icon_pipeline.datasets.class_texts import spoken
from icon_pipeline.environment.terminal import note
from icon_pipeline.schema.features import TextSettings
from icon_pipeline.schema.frozen import differences
from icon_pipeline.storage.digests import positions_of

SAME_TEXT_COSINE = 0.9999  # another processor's rounding stays far above it


def new_class_columns(backbone: Backbone, settings: TextSettings | None, names: list[str]) -> Columns:
    return class_columns(names, embed_classes(backbone, settings, names) if settings and names else None)


def continued_class_columns(cache: Cache, backbone: Backbone, names: list[str]) -> Columns:
    """Only the classes that the cache lacks are embedded."""
    settings, texts = cache.header.settings.text, None
    if cache.text_embeddings is None:
        return new_class_columns(backbone, settings, names)
    if settings and names:
        earlier = positions_of(np.array(names), np.array(cache.class_names))
        texts = cache.text_embeddings[earlier]
        if new := [names[label] for label in np.flatnonzero(earlier < 0)]:
            texts[earlier < 0] = embed_classes(backbone, settings, new)
    return class_columns(names, texts)


def why_outdated(cache: Cache, backbone: Backbone, wanted: TextSettings | None) -> str | None:
    """Why the cache's texts are not those that `wanted` gives, if they are not."""
    stored = cache.header.settings.text
    if changed := differences(stored.as_json() if stored else {}, wanted.as_json() if wanted else {}):
        return "; ".join(changed)
    if (
        wanted
        and not cache.damaged_columns()
        and cache.class_names
        and (name := _miswritten_class(cache, backbone, wanted))
    ):
        return f"an earlier release gave the text encoder {name!r} in a form that it cannot read"
    return None


def replace_texts(cache: Cache, backbone: Backbone, wanted: TextSettings | None, reason: str) -> Cache:
    columns = new_class_columns(backbone, wanted, cache.class_names)
    note(f"Replacing the class texts ({reason}). The features stay, and earlier runs keep their texts.")
    return replace_classes(cache, cache.header.changed(settings=cache.header.settings.changed(text=wanted)), columns)


def _miswritten_class(cache: Cache, backbone: Backbone, settings: TextSettings) -> str | None:
    """Format 4 gave SigLIP 2 capitals, and kept the WordNet ids of a manifest. One class of each kind shows that."""
    names, texts, prompts = cache.class_names, cache.text_embeddings, "".join(settings.prompts or ())
    assert texts is not None
    with_capitals = [name for name in names if (text := prompts + spoken(name)) != text.lower()]
    with_ids = [name for name in names if spoken(name) != name.replace("_", " ")]
    for name in with_capitals[:1] + with_ids[:1]:
        if embed_classes(backbone, settings, [name])[0] @ texts[names.index(name)] < SAME_TEXT_COSINE:
            return name
    return None
