"""What every backbone offers, whichever library it comes from, and what the libraries' loaders share."""

import copy
import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from icon_core.errors import IconError, some
from icon_pipeline.backbones.vit import Update, ViT, combined, with_update
from icon_pipeline.description import BackboneIdentity, Preprocessing
from icon_pipeline.digests import digest
from icon_pipeline.environment import why_unreachable
from icon_pipeline.io import refuse_pointer
from icon_pipeline.tensor_files import checksum, storable

NEAREST_TO_CLIP = "hf:google/siglip-base-patch16-224"
PROBE_SUMS = 8
INNER_SHARE_OF_THE_DEPTH = 2 / 3
Weights = dict[str, Tensor]
CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "teacher", "module")
PREFIXES = ("module.", "model.", "_orig_mod.", "backbone.", "net.", "network.")
HEADS = ("head", "heads", "head_dist", "fc", "classifier", "classif", "last_linear", "AuxLogits")
UNUSED = ("mask_token", "num_batches_tracked", "position_ids")


class TextTower(NamedTuple):
    embed: Callable[[list[str]], Tensor]  # on the device that `network` is on
    network: nn.Module
    words: nn.Embedding  # the layer of `network` that takes the tokens


def check_lengths(prompts: list[str], lengths: list[int], limit: int) -> None:
    for prompt, length in zip(prompts, lengths, strict=True):
        if length > limit:
            raise IconError(f"The prompt {prompt[:60]!r}… has {length} tokens; the text encoder takes {limit}.")


class BackboneRequest(NamedTuple):
    name: str  # the spec, after its library and the colon
    weights: Path | None  # absolute
    image_size: int | None
    activation: str | None  # that of stored features, where the name alone does not settle it


class Pretrained(NamedTuple):
    network: nn.Module  # normalised images to features, as the library computes them
    preprocessing: Preprocessing
    own_size: int
    activation: str
    all_weights_hash: str  # taken before anything is resampled, which is not bit-exact across machines
    as_vit: Callable[[], ViT] | None = None  # may raise, or give a wrong answer, for another kind of network
    text_tower: TextTower | None = None


@dataclass(frozen=True)
class Backbone:
    identity: BackboneIdentity
    weights: Path | None
    own_size: int
    own_dimensions: int
    network: nn.Module  # normalised images to exact features
    vit: ViT | None  # the same function, if it is a plain vision transformer
    text_tower: TextTower | None
    update: Update = field(default_factory=dict)

    @property
    def spec(self) -> str:
        return self.identity.spec

    @property
    def preprocessing(self) -> Preprocessing:
        return self.identity.preprocessing

    def resizing(self, rule: str) -> "Backbone":
        """Under another rule than its own, the whole image fills the side."""
        if rule == self.preprocessing.resize:
            return self
        return self.preprocessed(resize=rule, cropped_from=None)

    def preprocessed(self, **changes: object) -> "Backbone":
        return replace(self, identity=self.identity.changed(preprocessing=self.preprocessing.changed(**changes)))

    def joining(self, blocks: tuple[int, ...]) -> "Backbone":
        """With those inner blocks after its feature. It comes after any tuning, which sees the feature alone."""
        if not blocks:
            return self
        vit = copy.copy(self.required_vit("--inner"))
        vit.inner = blocks
        return replace(self, identity=self.identity.changed(inner=blocks), network=vit, vit=vit)

    def with_inner_part(self) -> "Backbone":
        return self.joining((round(INNER_SHARE_OF_THE_DEPTH * len(self.required_vit("--inner").blocks)),))

    def merging(self, tokens: int) -> nn.Module:
        """Its fastest network, which merges that many tokens in each block."""
        if not tokens:
            return self.vit or self.network
        vit = copy.copy(self.required_vit("--merge-tokens"))
        vit.merge = tokens
        return vit

    @property
    def dimensions(self) -> int:
        return self.own_dimensions + self.inner_dimensions

    @property
    def inner_dimensions(self) -> int:
        return len(self.vit.inner) * self.vit.stem.offsets.shape[1] if self.vit else 0

    def required_vit(self, purpose: str) -> ViT:
        if self.vit is None:
            raise IconError(f"{purpose} needs a plain vision transformer, and {self.spec} is not one.")
        return self.vit

    def tuned(self, update: Update, size: int) -> "Backbone":
        """With `update` folded into its weights. The update brings its own positions, for images of `size`."""
        vit = with_update(self.required_vit("A tuned backbone"), update)
        update = combined(self.update, update)
        identity = self.identity.changed(update=checksum("", update), probe_output=None)
        return replace(self, identity=identity, network=vit, vit=vit, update=update).preprocessed(size=size)


class Bound(nn.Module):
    """A function of a module and a tensor, as a module."""

    def __init__(self, module: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module = module
        self.function = function

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(self.module, inputs)


class _Reached(Exception):
    pass


def offsets_before(layer: nn.Module, network: nn.Module, size: int) -> Tensor:
    """The tokens (tokens, width) that reach `layer` for an image of zeros."""
    seen = []

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen.append(inputs[0])
        raise _Reached

    with layer.register_forward_pre_hook(stop), suppress(_Reached):
        network(torch.zeros(1, 3, size, size))
    return seen[0][0]


def hash_of_weights(tensors: Iterable[Tensor]) -> str:
    """Sorted by content, because the libraries rename their layers between versions."""
    return digest(sorted(digest(t.detach().float().cpu().numpy()) for t in tensors if t.is_floating_point()))


def probe_images(size: int, count: int = 1) -> Tensor:
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(0))


def probe_output_of(features: Tensor) -> tuple[float, ...]:
    """A few sums over the first probe's feature, which any change to the network's code would move."""
    waves = torch.outer(torch.arange(1.0, PROBE_SUMS + 1), torch.arange(1.0, features.shape[1] + 1)).double().cos()
    return tuple(float(f"{value:.4g}") for value in (waves @ features[0].double().nan_to_num()).tolist())


def activation_of(network: nn.Module, among: Sequence[str]) -> str:
    kinds = {type(module).__name__ for module in network.modules()}
    return next((kind for kind in among if kind in kinds), "other")


def require_from_hub(spec: str, repo: str, files: Sequence[str], otherwise: str) -> None:
    """`files` are the names that the weights may have, and `otherwise` says how to supply them by hand."""
    repo, _, revision = repo.partition("@")
    if cause := why_unreachable(repo, files, revision=revision or None):
        advice = f"Set HF_ENDPOINT to a mirror, or {otherwise}."
        if "openai" in repo:
            advice += f" The nearest other backbone is --backbone {NEAREST_TO_CLIP}."
        raise IconError(f"Could not get {spec}: {cause}.\n{advice}")


def read_weights(path: Path, wanted: Collection[str] = ()) -> Weights:
    """The tensors, out of any wrapper and without its prefix. Where the `wanted` names are known, any prefix goes."""
    from timm.models import load_state_dict

    refuse_pointer(path)
    try:
        content = load_state_dict(str(path), use_ema=True, weights_only=True)
    except (RuntimeError, AttributeError) as error:  # whose own advice is to let the file run its code
        raise IconError(
            f"{path} is damaged, or holds code, as a whole model does, and TorchScript such as OpenAI's own CLIP.\n"
            "Save the model's state_dict(), or take its open_clip_model.safetensors."
        ) from error
    while inner := next((key for key in CONTAINERS if isinstance(content.get(key), Mapping)), None):
        content = content[inner]
    weights = {name: value for name, value in content.items() if isinstance(value, Tensor)}
    if not weights:
        raise IconError(f"{path} holds no tensors at its top, only {some(content)}. Save the model's state_dict().")
    while prefix := _prefix_of(weights, wanted, path):
        weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    return weights


@contextmanager
def as_safetensors(weights: Weights) -> Iterator[Path]:
    """For a library that reads only files: alone in a folder."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps a file that is mapped
        path = Path(folder, "model.safetensors")
        safetensors.torch.save_file(storable(weights), path)
        yield path


def require_fit(path: Path | str, missing: Iterable[str], unexpected: Iterable[str] = ()) -> None:
    """A classifier's head may be left over. Any other tensor means that these are another model's weights."""
    extra = sorted(name for name in unexpected if not _is_spare(name))
    faults = {"lack {} of the model's tensors": sorted(missing), "have {} tensors that the model lacks": extra}
    if found := [f"{text.format(len(names))}, such as {names[0]}" for text, names in faults.items() if names]:
        raise IconError(f"The weights in {path} {', and '.join(found)}.\nName their model with --backbone.")


def patches_a_side(weights: Weights) -> int | None:
    """Of the images that a ViT's position table was made for."""
    endings = "pos_embed", "position_embeddings", "position_embedding.weight"
    names = (name for name in weights if name.endswith(endings))
    return next((math.isqrt(weights[name].shape[-2]) for name in names if "text" not in name), None)


def _is_spare(name: str) -> bool:
    return name.split(".")[0] in HEADS or name.endswith(UNUSED)


def _prefix_of(weights: Weights, wanted: Collection[str], path: Path) -> str:
    needed = [name for name in wanted if not _is_spare(name)]
    if needed:
        prefixes = [name.removesuffix(needed[0]) for name in weights if f".{name}".endswith(f".{needed[0]}")]
        whole = [prefix for prefix in prefixes if all(prefix + name in weights for name in needed)]
        if len(whole) > 1 and "" not in whole:
            raise IconError(f"{path} holds several networks, under {some(whole)}. Save the one that you want alone.")
        if whole:
            return min(whole)
    firsts = {"".join(name.partition(".")[:2]) for name in weights if not _is_spare(name)}
    return firsts.pop() if len(firsts) == 1 and firsts <= set(PREFIXES) else ""
