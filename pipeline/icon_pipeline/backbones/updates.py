"""A tuned backbone is the original and an update: a few small tensors, named by their places in our ViT."""

import torch
from torch import Tensor, nn

from icon_core.tuning import LowRankLinear, folded, linears_in, with_replaced
from icon_pipeline.backbones.vit import Stem, ViT

Update = dict[str, Tensor]
"""`PLACE.down` and `PLACE.up` for linear layers, and `offsets`, which replaces the stem's."""


def linear_layers(vit: ViT) -> dict[str, nn.Linear]:
    """By block and by order within it, such as `3.0` for the fourth block's queries, keys and values.

    These names are stored, so they do not depend on what a library calls its layers.
    """
    return {
        f"{index}.{position}": layer
        for index, block in enumerate(vit.blocks)
        for position, layer in enumerate(linears_in(block))
    }


def tunable(vit: ViT, rank: int, attention_only: bool = False) -> tuple[ViT, dict[str, nn.Parameter]]:
    """A copy that computes the same at first, and the parameters in it that make an update."""
    parameters, replacements = dict[str, nn.Parameter](), dict[nn.Module, nn.Module]()
    if not attention_only:
        replacements[vit.stem] = stem = Stem(vit.stem.filters, vit.stem.offsets.clone())
        stem.offsets.requires_grad_()
        parameters["offsets"] = stem.offsets
    for place, layer in linear_layers(vit).items():
        if attention_only and not place.endswith(".0"):
            continue
        replacements[layer] = low_rank = LowRankLinear(layer, rank)
        parameters |= {f"{place}.down": low_rank.down, f"{place}.up": low_rank.up}
    return with_replaced(vit, replacements), parameters


def combined(first: Update, second: Update) -> Update:
    """One update that does what `second` does after `first`. The ranks add up."""
    both = first | second
    for name in first.keys() & second.keys() - {"offsets"}:
        both[name] = torch.cat([first[name], second[name]], dim=int(name.endswith(".up")))
    return both


def with_update(vit: ViT, update: Update) -> ViT:
    replacements: dict[nn.Module, nn.Module] = {vit.stem: Stem(vit.stem.filters, update["offsets"].float())}
    for place, layer in linear_layers(vit).items():
        if f"{place}.down" in update:
            replacements[layer] = folded(layer, update[f"{place}.down"], update[f"{place}.up"])
    return with_replaced(vit, replacements)
