"""Are these the same features? Every field counts, also one that is added later, unless it is named here."""

import math

from icon_pipeline.schema.features import BackboneIdentity, Encoding
from icon_pipeline.schema.frozen import differences

# A cache or a model goes on in its own way of reading files and of rounding, whatever a new one would take.
KEPT_FROM_THE_START = frozenset({"decoding", "reduces_jpegs", "int8_levelling"})
# These give nearly the same features, or say only where the weights are and how they came about.
MAY_MIX = KEPT_FROM_THE_START | {"precision", "text", "spec", "weights_file", "teaching", "adaptation"}
PROBE_TOLERANCE = 0.01  # far above another processor's rounding

Described = Encoding | BackboneIdentity


def conflicts(stored: Described, other: Described, within_a_cache: bool = False) -> list[str]:
    """Why features that are made in these two ways cannot go into one model, or into one cache."""
    ignored = (KEPT_FROM_THE_START if within_a_cache else MAY_MIX) | {"probe_output"}
    backbones = [one.backbone if isinstance(one, Encoding) else one for one in (stored, other)]
    if not all(backbone and backbone.all_weights_hash for backbone in backbones):
        ignored |= {"all_weights_hash"}
    if found := differences(stored.as_json(), other.as_json(), ignored):
        return found
    own, theirs = (backbone and backbone.probe_output for backbone in backbones)
    if own and theirs and math.dist(own, theirs) > PROBE_TOLERANCE * math.hypot(*own):
        return ["the same weights give another feature for the same image"]
    return []
