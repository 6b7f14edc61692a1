"""A backbone's text tower, for the methods that learn prompts through it."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from icon_pipeline.backbones.registry import TextTower

PLAIN_PROMPT = ("a", "photo", "of", "a")
TEXTS_AT_ONCE = 48  # more are computed again in the backward pass, or their activations would fill the memory


class Prompter:
    """The core's `PromptTower`."""

    def __init__(self, tower: TextTower, device: torch.device) -> None:
        self.tower, self.width = tower, tower.words.embedding_dim
        self.names: Sequence[str] = ()
        tower.network.requires_grad_(False).to(device)
        tokens: list[Tensor] = []
        with tower.words.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0])):
            tower.embed(["a", "of"])
        self.first_word = int((tokens[0][0] != tokens[0][1]).byte().argmax())  # after a start token, if there is one

    def __call__(self, prompts: Tensor, classes: Tensor | None) -> Tensor:
        names = [""] if classes is None else [self.names[label] for label in classes.tolist()]
        plain = (PLAIN_PROMPT * prompts.shape[1])[-prompts.shape[1] :]
        texts = [" ".join([*plain, name]).strip() + "." for name in names] * len(prompts)
        offsets, parts = prompts.repeat_interleave(len(names), 0), []
        embed = partial(checkpoint, self._embed, use_reentrant=False) if len(texts) > TEXTS_AT_ONCE else self._embed
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            parts.append(embed(texts[start : start + TEXTS_AT_ONCE], offsets[start : start + TEXTS_AT_ONCE]))
        return torch.cat(parts).view(len(prompts), len(names), -1)

    def _embed(self, texts: list[str], offsets: Tensor) -> Tensor:
        def shifted(_: object, __: object, words: Tensor) -> Tensor:
            after = words.shape[1] - self.first_word - offsets.shape[1]
            return words + F.pad(offsets, (0, 0, self.first_word, after))

        with self.tower.words.register_forward_hook(shifted):
            return self.tower.embed(texts)
