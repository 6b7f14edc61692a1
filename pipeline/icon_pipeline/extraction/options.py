"""The settings of an extraction. Importing this costs nothing, so that `--help` can show the defaults."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from icon_core.errors import IconError

DEFAULT_BACKBONE = "open_clip:ViT-B-16-quickgelu/openai"
AT_LEAST_ONE = (
    "image_size",
    "per_class",
    "batch_size",
    "chunk_size",
    "workers",
    "view_per_class",
    "shift_per_class",
)


@dataclass(frozen=True, kw_only=True)
class ExtractOptions:
    """One field for each flag of `icon extract`."""

    root: Path | None = None
    class_list: str = "first100"
    per_class: int | None = None
    test_share: float = 0.2
    seed: int = 0
    strict: bool = False

    backbone: str = DEFAULT_BACKBONE
    weights: Path | None = None
    image_size: int | None = None
    text_encoder: str | None = None
    prompts: Sequence[str] = ()

    precision: str = "auto"
    merge_tokens: int = 0
    min_fidelity: float | None = None
    device: str = "auto"
    batch_size: int | None = None
    chunk_size: int = 256
    compile: bool | None = None
    ray: str | None = None
    workers: int | None = None

    views: int = 0
    shifts: Sequence[str] = ()
    view_per_class: int | None = None
    shift_per_class: int | None = None

    def __post_init__(self) -> None:
        for name, least in {
            **dict.fromkeys(AT_LEAST_ONE, 1),
            "views": 0,
            "merge_tokens": 0,
            "seed": 0,
        }.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise IconError(f"--{name.replace('_', '-')} must be {least} or more, not {value}.")
        if not 0 <= self.test_share < 1:
            raise IconError(f"--test-share must be at least 0 and under 1, not {self.test_share}.")
        if self.chunk_size > 65_536:
            raise IconError(f"--chunk-size may be 65,536 at most, not {self.chunk_size:,}.")
        if self.workers and not self.ray:
            raise IconError("--workers counts Ray actors. Add --ray local or --ray ADDRESS.")
        if (self.view_per_class or self.shift_per_class) and not (self.views or self.shifts):
            raise IconError("--view-per-class and --shift-per-class limit views. Add --views or --shifts.")
