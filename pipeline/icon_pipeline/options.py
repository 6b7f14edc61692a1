"""What users ask for: options, config files and plugins. Importing this costs little, so that `--help` is quick."""

import inspect
import os
import re
import runpy
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from icon_core.errors import IconError, unknown
from icon_pipeline.environment import warn
from icon_pipeline.io import absent, read_list, read_text
from icon_pipeline.records import Checked, Frozen, validated

DEFAULT_BACKBONE = "open_clip:ViT-B-16-quickgelu/openai"
LAYOUTS = ("auto", "top", "leaves", "tables")
ROLES = ("path", "label", "split", "task", "group")
SPEED = "Speed"
VIEWS = "Views, for icon stabilize"
Positive = Field(gt=0)
NotNegative = Field(ge=0)
NotEmpty = Field(min_length=1)
Texts = tuple[str, ...]
Fit = Literal["crop", "pad", "squash"]
LOADED: list[Path] = []  # so that worker processes can load the same ones
_FILES: dict[str, str] = {}  # from each of their methods to its file's name
_DIGESTS: dict[type, str] = {}  # taken once, because a file can change after its code was loaded


@dataclass(frozen=True)
class Flag:
    help: str
    panel: str | None = None
    typed_as: Any = None  # on the command line, if not as the field


class ReadingOptions(Frozen):
    root: Annotated[Path | None, Flag("Your copy of the dataset, or the base of a manifest's paths.")] = None
    layout: Annotated[str, Flag("What names the classes: the top folders, the leaves, tables, or auto.")] = "auto"
    column: Annotated[Texts, Flag("A table's column, as label=NAME or group=NAME. Repeatable.", None, list[str])] = ()
    class_names: Annotated[Path | None, Flag("A file with a name for each label: in order, or beside it.")] = None
    keep_label: Annotated[Texts, Flag("A label such as NA or 2-Jan that is a class. Repeatable.", None, list[str])] = ()
    tags: Annotated[bool | None, Flag("An image has any number of labels. By default, if the data shows it.")] = None
    unlabelled: Annotated[Path | None, Flag("A folder of images without labels, for icon review.")] = None
    domains: Annotated[bool, Flag("Read <domain>/<class>/ folders, each domain as a task.")] = False
    class_list: Annotated[str, Flag("For imagenet100: first100, pycil or cmc.")] = "first100"
    per_class: Annotated[int | None, Positive, Flag("Only the first N images of each class in each split.")] = None
    test_share: Annotated[float, Field(ge=0, lt=1), Flag("The share held out where there is no test split.")] = 0.2
    seed: Annotated[int, NotNegative, Flag("Seeds that split, the views, --fast and --adapt.")] = 0
    strict: Annotated[bool, Flag("Stop at an unreadable image instead of leaving it out.")] = False

    @field_validator("column", "keep_label", "prompts", "shifts", "adapt_classes", mode="before", check_fields=False)
    @classmethod
    def _as_list(cls, given: object, field: Any) -> object:
        """One text stands for a list, as it does on the command line."""
        if field.field_name == "prompts" and isinstance(given, os.PathLike):
            return read_prompts(Path(given))
        if not isinstance(given, str):
            return given
        read = {"shifts": split_list, "adapt_classes": read_class_list}.get(field.field_name)
        return read(given) if read else [given]

    @property
    def columns(self) -> dict[str, str]:
        """From a role to a column's name, or to none."""
        return {role: name for role, _, name in (text.partition("=") for text in self.column)}

    @model_validator(mode="after")
    def _has_known_words(self) -> Self:
        if self.layout not in LAYOUTS:
            raise unknown("layout", self.layout, LAYOUTS)
        if not all(role in ROLES and name for role, name in self.columns.items()):
            raise IconError(f"--column takes ROLE=NAME, such as label=species. The roles are {', '.join(ROLES)}.")
        if len(self.columns) < len(set(self.column)):
            raise IconError("--column names two columns for one role. Give one for each.")
        return self


class ExtractOptions(ReadingOptions):
    corrections: Annotated[Path | None, Flag("The CSV from icon review's page. It needs only --out.")] = None

    backbone: Annotated[str, Flag("open_clip:NAME/TAG, timm:NAME or hf:REPO. By default CLIP.")] = DEFAULT_BACKBONE
    weights: Annotated[Path | None, Flag("A local file with the backbone's weights.")] = None
    image_size: Annotated[int | None, Positive, Flag("The side in pixels, if not the backbone's own.")] = None
    fit: Annotated[Fit | None, Flag("crop, pad or squash, to a square. By default what suits.", None, str)] = None
    text_encoder: Annotated[str | None, Flag("A SPEC or none. By default the backbone's text tower.")] = None
    prompts: Texts = ()  # from both --prompt and --prompts

    inner: Annotated[bool | None, Flag("Also store a ViT's inner tokens, which is the default.")] = None
    adapt: Annotated[bool, Flag("First tune a ViT on the first task's training images.")] = False
    adapt_classes: Annotated[Texts | None, NotEmpty, Flag("Adapt on these: a list, a file, or all.", None, str)] = None

    fast: Annotated[bool, Flag("First distil a ViT to give its features from smaller images.", SPEED)] = False
    precision: Annotated[str, Flag("auto, fp32, fp16, bf16 or int8.", SPEED)] = "auto"
    merge_tokens: Annotated[int, NotNegative, Flag("Tokens merged in each block: faster, less exact.", SPEED)] = 0
    min_fidelity: Annotated[float | None, Flag("The least mean cosine to the exact features to accept.", SPEED)] = None
    device: Annotated[str, BeforeValidator(str), Flag("auto, cpu, cuda, cuda:N or mps.", SPEED)] = "auto"
    batch_size: Annotated[int | None, Positive, Flag("By default what suits the device.", SPEED)] = None
    chunk_size: Annotated[int, Field(ge=1, le=65_536), Flag("Rows that are stored at a time.", SPEED)] = 256
    compile: Annotated[bool | None, Flag("Use torch.compile. Unasked, only large jobs are compiled.", SPEED)] = None
    ray: Annotated[str | None, Flag("Spread the work over Ray: local, or a cluster's address.", SPEED)] = None
    workers: Annotated[int | None, Positive, Flag("Ray actors. By default one for each GPU.", SPEED)] = None

    views: Annotated[int, NotNegative, Flag("Augmented views of each training image.", VIEWS)] = 0
    shifts: Annotated[Texts, Flag("rotation, location, hue, blur, texture, background or all.", VIEWS, str)] = ()
    view_per_class: Annotated[int | None, Positive, Flag("Only a class's first N images get views.", VIEWS)] = None
    shift_per_class: Annotated[int | None, Positive, Flag("The same limit for test images.", VIEWS)] = None

    @property
    def adapts(self) -> bool:
        return self.adapt or bool(self.adapt_classes)

    @model_validator(mode="after")
    def _limits_have_something_to_limit(self) -> Self:
        if self.workers and not self.ray:
            raise ValueError("--workers counts Ray actors. Add --ray local or --ray ADDRESS")
        if self.ray not in (None, "local") and self.device.startswith("cuda:"):
            raise ValueError("a cluster hands out its own GPUs. Use --device cuda, and --workers for their number")
        if (self.view_per_class or self.shift_per_class) and not (self.views or self.shifts):
            raise ValueError("--view-per-class and --shift-per-class limit views. Add --views or --shifts")
        return self


def checked_options(defaults: Checked, given: Mapping[str, Any]) -> Checked:
    return validated(defaults, given, "option", lambda name: "--" + name.replace("_", "-"))


def read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise IconError(f"{path} is not valid TOML: {error}.") from error
    for key, value in values.items():
        if isinstance(value, dict):
            raise IconError(f"{path} has a section [{key}]. Config keys stand at the top, with no sections.")
    return values


class GivenConfig(NamedTuple):
    files: dict[Path, dict[str, Any]]
    overrides: dict[str, Any]  # from flags

    def merged(self, share: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> dict[str, Any]:
        """`share` picks what counts of each. No file overrules another."""
        overrides = share(self.overrides)
        found: dict[str, tuple[Path, Any]] = {}
        for path, values in self.files.items():
            for key, value in share(values).items():
                other, earlier = found.setdefault(key, (path, value))
                if earlier != value and key not in overrides:
                    raise IconError(f"{other} sets {key} to {earlier}, and {path} to {value}. Choose with --set.")
        return {key: value for key, (_, value) in found.items()} | overrides


def parse_value(text: str) -> Any:
    if text.strip().lower() in ("none", "null"):
        return None
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()
    return value if isinstance(value, int | float | str | list) else text.strip()


def split_assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise IconError(f"Expected KEY=VALUE, and got {text!r}.")
    return key.strip(), value


def parse_assignments(texts: Iterable[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, text in map(split_assignment, texts):
        if values.setdefault(key, value := parse_value(text)) != value:
            warn(f"{key} is set twice, and {value} overrules {values[key]}.")
            values[key] = value
    return values


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def read_class_list(text: str) -> list[str]:
    """Names separated by commas, or a file with one on each line."""
    return read_list(Path(text)) if text.lower().endswith((".txt", ".json", ".yaml", ".yml")) else split_list(text)


def find_classes(wanted: Iterable[str], names: list[str]) -> list[int]:
    """Each item is a name, a position, or a range such as 0-49. Where names are numbers, numbers mean names."""
    index = {name: label for label, name in enumerate(names)}
    if not all(name.removeprefix("-").isdecimal() for name in names):
        index = {str(label): label for label in range(len(names))} | index
    labels: dict[int, None] = {}
    for item in wanted:
        span = None if item in index else re.fullmatch(r"(\d{1,9})-(\d{1,9})", item)
        if span and int(span[1]) > int(span[2]):
            raise IconError(f"The class range {item} runs backwards.")
        for name in map(str, range(int(span[1]), int(span[2]) + 1)) if span else [item]:
            if name not in index:
                raise unknown("class", name, names)
            if index[name] in labels:
                raise IconError(f"The class {names[index[name]]!r} is listed twice.")
            labels[index[name]] = None
    return list(labels)


def read_prompts(path: Path) -> list[str]:
    if not (templates := read_list(path)):
        warn(f"{path} is empty, so it adds no prompt. Without any, the default one is used.")
    return templates


def load_plugins(paths: list[Path] | None) -> None:
    """Runs Python files that the user names. A stored run or model never names code to run."""
    for path in paths or ():
        if not path.is_file():
            raise absent("plugin file", path)
        from icon_core.methods import METHODS  # only now, since it imports PyTorch

        known = set(METHODS.values())
        runpy.run_path(str(path), run_name=path.stem)
        for name, method in METHODS.items():
            if method not in known:
                _DIGESTS[method] = _digest_of_source(method, {path.resolve()})
                _FILES[name] = path.name
        if path.absolute() not in LOADED:
            LOADED.append(path.absolute())


def plugin_file(method: str) -> str | None:
    return _FILES.get(method)


def plugin_digest(name: str) -> str | None:
    """Changes when the source of the method does. None for a built-in one, which has a revision for that."""
    from icon_core.methods import BUILT_IN, method_named

    if name in BUILT_IN:
        return None
    method = method_named(name)
    if method not in _DIGESTS:
        _DIGESTS[method] = _digest_of_source(method, set())
    return _DIGESTS[method]


def _digest_of_source(method: type, files: set[Path]) -> str:
    """Of `files` and those that define the method's functions. A function typed at a prompt has only its code."""
    from icon_pipeline.digests import digest

    own_classes = [kind for kind in method.__mro__ if kind.__module__.split(".")[0] not in ("icon_core", "torch")]
    members = (inspect.unwrap(member) for kind in own_classes for member in vars(kind).values())
    typed_in = []
    for code in (member.__code__ for member in members if inspect.isfunction(member)):
        if Path(code.co_filename).is_file():
            files.add(Path(code.co_filename).resolve())
        else:
            typed_in.append(_instructions(code))
    return digest(*sorted(file.read_bytes() for file in files), typed_in)


def _instructions(code: CodeType) -> list[object]:
    constants = [_instructions(value) if isinstance(value, CodeType) else repr(value) for value in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]
