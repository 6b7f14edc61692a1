"""A vision transformer that computes the class token and nothing else, on another library's weights."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """One pre-norm transformer block. `gains` are the layer scales of its two branches, if any."""

    def __init__(
        self,
        heads: int,
        norms: tuple[nn.Module, nn.Module],
        qkv: nn.Linear,
        projection: nn.Module,
        mlp: nn.Module,
        gains: tuple[nn.Module, nn.Module] | None = None,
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
            tokens, queries = tokens[:, :1], queries[:, :, :1]
        # A merged token draws as much attention as the patches in it would.
        bias = None if sizes is None else sizes.log().view(batch, 1, 1, count).to(queries.dtype)
        mixed = F.scaled_dot_product_attention(queries, keys, values, attn_mask=bias)
        return tokens + self.projection(mixed.transpose(1, 2).reshape(batch, -1, width)), keys


def joined_linear(weights: Sequence[Tensor], biases: Sequence[Tensor]) -> nn.Linear:
    """One layer whose output is the given layers' outputs side by side."""
    weight = torch.cat(list(weights)).detach()
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(torch.cat(list(biases)).detach())
    return layer


def merge_tokens(tokens: Tensor, sizes: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Averages `count` patch tokens into their most similar partners (Bolya et al., 2023).

    tokens (batch, n, width), sizes (batch, n, 1). The class token, at position 0, is never merged.
    """
    directions = F.normalize(keys.float().mean(1), dim=-1)
    similarity, partner = (directions[:, 2::2] @ directions[:, 1::2].transpose(1, 2)).max(-1)
    ranking = similarity.argsort(dim=-1, descending=True)
    merged, kept = ranking[:, :count], ranking[:, count:]
    weighted = torch.cat([tokens * sizes, sizes], -1)
    sources, targets = weighted[:, 2::2], weighted[:, 1::2]
    images = torch.arange(tokens.shape[0], device=tokens.device)[:, None]
    slots = torch.arange(targets.shape[1], device=tokens.device)[:, None]
    # A product with a 0/1 matrix, because scatter_add is not deterministic on CUDA.
    routes = (slots == partner[images, merged][:, None]).to(weighted.dtype)
    weighted = torch.cat([weighted[:, :1], sources[images, kept], targets + routes @ sources[images, merged]], 1)
    return weighted[..., :-1] / weighted[..., -1:], weighted[..., -1:]


class Bound(nn.Module):
    """A function of a module and a tensor, as a module."""

    def __init__(self, module: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(self.module, inputs)


class ClassTokenViT(nn.Module):
    """Images (batch, 3, size, size) to features. `merge` patch tokens are merged away in each block."""

    def __init__(self, stem: nn.Module, blocks: Sequence[Block], head: nn.Module, merge: int = 0) -> None:
        super().__init__()
        self.stem, self.blocks, self.head, self.merge = stem, nn.ModuleList(blocks), head, merge

    def forward(self, images: Tensor) -> Tensor:
        tokens, sizes = self.stem(images), None
        for block in self.blocks:
            assert isinstance(block, Block)
            tokens, keys = block.attend(tokens, sizes, class_token_only=block is self.blocks[-1])
            count = min(self.merge, (int(tokens.shape[1]) - 1) // 2)
            if count:
                sizes = torch.ones_like(tokens[..., :1]) if sizes is None else sizes
                tokens, sizes = merge_tokens(tokens, sizes, keys, count)
            tokens = tokens + block.feed_forward(tokens)
        features: Tensor = self.head(tokens[:, 0])
        return features
