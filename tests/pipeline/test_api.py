from pathlib import Path

import numpy as np
import pytest
import torch

from icon_core import IconError
from icon_pipeline import extract


def test_keywords_take_the_forms_that_programs_give(photos, clip):
    Path("prompts.txt").write_text("a {}\nthe {}\n")
    common = {"backbone": clip, "per_class": np.int64(2), "device": torch.device("cpu")}
    forms = {"a {}": ["a {}"], ("a {}", "the {}"): ["a {}", "the {}"], Path("prompts.txt"): ["a {}", "the {}"]}
    for index, (given, templates) in enumerate(forms.items()):
        assert extract(photos, f"{index}.zarr", prompts=given, **common).description.text.prompts == templates
    for shifts in ("blur,hue", ["blur", "hue"]):
        assert extract(photos, shifts=shifts, **common).views("test") == ["views/test-blur", "views/test-hue"]


@pytest.mark.parametrize(("options", "cause"), [({"per_clas": 1}, "'per_class'"), ({"views": "many"}, "integer")])
def test_bad_keywords(options, cause):
    with pytest.raises(IconError, match=cause):
        extract("digits", **options)
