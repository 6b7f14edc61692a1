"""One vision transformer for all libraries, on their weights. It can merge tokens, and take a tuned update."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icon_core.optimisation import LowRankLinear, folded, linears_in, with_replaced

Pair = tuple[nn.Module, nn.Module]
Update = dict[str, Tensor]
"""What tuning changes: `PLACE.down` and `PLACE.up` for linear layers, and `offsets`, which replaces the stem's."""


class Stem(nn.Module):
    """Images to tokens. `offsets` (tokens, width) holds all that no image changes: class tokens, positions, a bias."""

    def __init__(self, filters: Tensor, offsets: Tensor) -> None:
        super().__init__()
        self.filters = nn.Parameter(filters.detach(), requires_grad=False)
        self.offsets = nn.Parameter(offsets.detach(), requires_grad=False)
        self.patch_size = filters.shape[-1]

    def forward(self, images: Tensor) -> Tensor:
        patches = F.conv2d(images, self.filters, stride=self.patch_size).flatten(2).transpose(1, 2)
        return F.pad(patches, (0, 0, len(self.offsets) - patches.shape[1], 0)) + self.offsets


class Block(nn.Module):
    """One pre-norm transformer block. `gains` are the layer scales of its two branches, if any."""

    def __init__(
        self, heads: int, norms: Pair, qkv: nn.Linear, projection: nn.Module, mlp: nn.Module, gains: Pair | None = None
    ) -> None:
        super().__init__()
        attention_gain, mlp_gain = gains or (nn.Identity(), nn.Identity())
        self.heads = heads
        self.attention_norm = norms[0]
        self.qkv = qkv
        self.projection = nn.Sequential(projection, attention_gain)
        self.feed_forward = nn.Sequential(norms[1], mlp, mlp_gain)

    def attend(self, tokens: Tensor, sizes: Tensor | None, class_token_only: bool) -> tuple[Tensor, Tensor]:
        """The tokens after attention, and their keys (batch, heads, tokens, head width)."""
        batch, count, width = tokens.shape
        qkv = self.qkv(self.attention_norm(tokens)).view(batch, count, 3, self.heads, -1)
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        if class_token_only:
            tokens = tokens[:, :1]
            queries = queries[:, :, :1]
        mixed = _attention(queries, keys, values, sizes)
        return tokens + self.projection(mixed.transpose(1, 2).reshape(batch, -1, width)), keys


class AllTokens(nn.Module):
    """Layers that pool the tokens themselves, and count a merged token as one."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, tokens: Tensor, sizes: Tensor | None) -> Tensor:
        features: Tensor = self.layers(tokens)
        return features


class ClassToken(AllTokens):
    """Layers on the first token alone."""

    def forward(self, tokens: Tensor, sizes: Tensor | None) -> Tensor:
        return super().forward(tokens[:, 0], sizes)


class AttentionPool(nn.Module):
    """SigLIP's head: one fixed `query` (heads, 1, head width) attends to all tokens."""

    def __init__(
        self, norm: nn.Module, query: Tensor, keys_values: nn.Linear, projection: nn.Linear, feed_forward: nn.Module
    ) -> None:
        super().__init__()
        self.norm = norm
        self.keys_values = keys_values
        self.projection = projection
        self.feed_forward = feed_forward
        self.query = nn.Parameter(query.detach(), requires_grad=False)

    def forward(self, tokens: Tensor, sizes: Tensor | None) -> Tensor:
        batch, count, _ = tokens.shape
        both = self.keys_values(self.norm(tokens)).view(batch, count, 2, len(self.query), -1)
        keys, values = both.permute(2, 0, 3, 1, 4).unbind(0)
        queries = self.query.to(keys.dtype).expand(batch, -1, -1, -1)
        pooled = self.projection(_attention(queries, keys, values, sizes).reshape(batch, 1, -1))
        features: Tensor = pooled + self.feed_forward(pooled)
        return features[:, 0]


class ViT(nn.Module):
    """Images (batch, 3, size, size) to features. `merge` patch tokens are merged away in each block.

    With `inner` blocks, the feature is followed by the mean patch token after each, at unit length.
    """

    def __init__(self, stem: Stem, first_norm: nn.Module, blocks: Sequence[Block], head: nn.Module) -> None:
        super().__init__()
        self.stem = stem
        self.first_norm = first_norm
        self.blocks = nn.ModuleList(blocks)
        self.head = head
        self.merge = 0
        self.inner: tuple[int, ...] = ()

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.first_norm(self.stem(images))
        sizes = None
        first_patch = len(self.stem.offsets) - (images.shape[-1] // self.stem.patch_size) ** 2
        inner = []
        for number, block in enumerate(self.blocks, 1):
            assert isinstance(block, Block)
            is_joined = number in self.inner
            class_token_only = number == len(self.blocks) and isinstance(self.head, ClassToken) and not is_joined
            tokens, keys = block.attend(tokens, sizes, class_token_only)
            count = min(self.merge, (int(tokens.shape[1]) - 1) // 2)
            if count:
                sizes = torch.ones_like(tokens[..., :1]) if sizes is None else sizes
                tokens, sizes = merge_tokens(tokens, sizes, keys, count)
            tokens = tokens + block.feed_forward(tokens)
            if is_joined:
                inner.append(_mean_patch(tokens, sizes, first_patch))
        features: Tensor = self.head(tokens, sizes)
        if not inner:
            return features
        return torch.cat([features.float(), *(F.normalize(part, dim=1) for part in inner)], 1)


class EvenParts(nn.Module):
    """Gives the own feature of joined rows unit length, as their inner part has, so that neither drowns the other."""

    def __init__(self, inner_dimensions: int) -> None:
        super().__init__()
        self.inner_dimensions = inner_dimensions

    def forward(self, rows: Tensor) -> Tensor:
        own, inner = rows.tensor_split([rows.shape[-1] - self.inner_dimensions], -1)
        return torch.cat([F.normalize(own, dim=-1), inner], -1) if self.inner_dimensions else rows


def _mean_patch(tokens: Tensor, sizes: Tensor | None, first_patch: int) -> Tensor:
    """Each token is normalised first, since a few are far longer than the rest."""
    normalised = F.layer_norm(tokens.float(), tokens.shape[-1:])
    if sizes is None:
        return normalised[:, first_patch:].mean(1)
    # Merging mixes register tokens with the patches, and keeps only the class token in its place.
    return (normalised * sizes)[:, min(first_patch, 1) :].mean(1)


def _attention(queries: Tensor, keys: Tensor, values: Tensor, sizes: Tensor | None) -> Tensor:
    """A merged token draws as much attention as the patches in it would."""
    bias = None if sizes is None else sizes.log().view(sizes.shape[0], 1, 1, -1).to(queries.dtype)
    return F.scaled_dot_product_attention(queries, keys, values, attn_mask=bias)


def merge_tokens(tokens: Tensor, sizes: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Averages `count` patch tokens into their most similar partners (Bolya et al., 2023).

    tokens (batch, n, width), sizes (batch, n, 1).
    The first token, which is the class token if there is one, is never merged.
    """
    directions = F.normalize(keys.float().mean(1), dim=-1)
    similarity, partner = (directions[:, 2::2] @ directions[:, 1::2].transpose(1, 2)).max(-1)
    ranking = similarity.argsort(dim=-1, descending=True)
    merged = ranking[:, :count]
    kept = ranking[:, count:]
    weighted = torch.cat([tokens * sizes, sizes], -1)
    sources = weighted[:, 2::2]
    targets = weighted[:, 1::2]
    images = torch.arange(tokens.shape[0], device=tokens.device)[:, None]
    slots = torch.arange(targets.shape[1], device=tokens.device)[:, None]
    # A product with a 0/1 matrix, because scatter_add is not deterministic on CUDA.
    routes = (slots == partner[images, merged][:, None]).to(weighted.dtype)
    weighted = torch.cat([weighted[:, :1], sources[images, kept], targets + routes @ sources[images, merged]], 1)
    return weighted[..., :-1] / weighted[..., -1:], weighted[..., -1:]


def linear_layers(vit: ViT) -> dict[str, nn.Linear]:
    """By block and by order within it, such as `3.0` for the fourth block's queries, keys and values.

    These names are stored, so they do not depend on what a library calls its layers.
    """
    return {f"{at}.{place}": one for at, block in enumerate(vit.blocks) for place, one in enumerate(linears_in(block))}


def tunable(vit: ViT, rank: int, attention_only: bool = False) -> tuple[ViT, dict[str, nn.Parameter]]:
    """A copy that computes the same at first, and the parameters in it that make an update."""
    parameters = dict[str, nn.Parameter]()
    replacements = dict[nn.Module, nn.Module]()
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
