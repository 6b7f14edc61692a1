"""Every command has the same answer to whether two sets of features are the same."""

import pytest

from icon_pipeline import open_cache
from icon_pipeline.description import EncoderDescription, conflicts


@pytest.mark.parametrize(
    ("flags", "difference"),
    [("--merge-tokens 1", "merge_tokens: 0 → 1"), ("--image-size 40", "size: 32 → 40"), ("--precision bf16", None)],
)
def test_learn_evaluate_and_merge_agree(icon, model, extract, flags, difference):
    icon(*extract, *flags.split(), "--out", "other.zarr")
    icon("train", "--cache", "other.zarr", "--tasks", 1, "--out", "other")
    for command in (
        "learn model.icon --cache other.zarr --out new.icon",
        "evaluate model.icon --cache other.zarr",
        "merge model.icon other --out both.icon",
    ):
        assert difference in icon.fails(*command.split()) if difference else icon(*command.split())


def test_a_new_field_counts_without_being_named(model):
    class Later(EncoderDescription):
        inner_blocks: int = 0

    source = Later(**dict(open_cache("photos.zarr").description))
    assert conflicts(source, source.changed(inner_blocks=8)) == ["inner_blocks: 0 → 8"]
