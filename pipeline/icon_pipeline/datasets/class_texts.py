"""How a class's name reads in a prompt."""

import re
from collections.abc import Sequence

from icon_core.errors import some
from icon_pipeline.datasets.protocols import imagenet_names
from icon_pipeline.environment.terminal import note

WORDNET_ID = r"n\d{8}"
ANY_ID = re.compile(r"(n|c|id|class|label|category)?[\W_]*\d[\d\W_]*", re.IGNORECASE)


def spoken(name: str) -> str:
    """An ImageNet class's WordNet id gives way to its name, also where `distinct_names` has added it."""
    if re.fullmatch(WORDNET_ID, name):
        return imagenet_names().get(name, name)
    return re.sub(rf" \({WORDNET_ID}\)$", "", name).replace("_", " ")


def prompt_for(template: str, name: str) -> str:
    return template.replace("{}", spoken(name))


def warn_of_ids(names: Sequence[str]) -> None:
    if ids := [name for name in names if ANY_ID.fullmatch(spoken(name))]:
        note(
            f"Warning: a text encoder can make nothing of class names such as {some(ids, 3)}, so zero-shot and the "
            "methods that use texts will do badly. Give the classes their names with --class-names FILE."
        )
