"""Config values from TOML files, `KEY=VALUE` and lists."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from icon_core.errors import IconError, unknown
from icon_pipeline.environment.terminal import note
from icon_pipeline.storage.text_files import read_column, read_text


def read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise IconError(f"{path} is not valid TOML: {error}.") from error
    for key, value in values.items():
        if isinstance(value, dict):
            raise IconError(f"{path} has a section [{key}]. Config keys stand at the top, with no sections.")
    return values


def parse_value(text: str) -> Any:
    """A TOML value, `none`, or else the text itself."""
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
    return {key: parse_value(value) for key, value in map(split_assignment, texts)}


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def read_class_list(text: str) -> list[str]:
    """Names separated by commas, or a file with one on each line."""
    is_file = text.startswith("@") or text.lower().endswith(".txt")
    return read_column(Path(text.removeprefix("@"))) if is_file else split_list(text)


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
    if not (templates := read_column(path)):
        note(f"Warning: {path} is empty, so it adds no prompt. Without any, the default one is used.")
    return templates
