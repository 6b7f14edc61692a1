"""Which blocks `--inner` joins to a feature."""

from icon_pipeline.backbones.base import Backbone

SHARES_OF_THE_DEPTH = (2 / 3,)


def inner_blocks(backbone: Backbone) -> tuple[int, ...]:
    depth = len(backbone.required_vit("--inner").blocks)
    return tuple(sorted({round(share * depth) for share in SHARES_OF_THE_DEPTH}))
