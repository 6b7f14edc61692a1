"""Files that hold one JSON object."""

import json
from pathlib import Path
from typing import Any

from icon_core.errors import IconError
from icon_pipeline.storage.atomic import write_file

Json = dict[str, Any]


def write_json(path: Path, content: object) -> None:
    write_file(path, json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise IconError(f"{path} is damaged: {error}.") from error
    if not isinstance(content, dict):
        raise IconError(f"{path} is damaged: it holds no JSON object.")
    return content
