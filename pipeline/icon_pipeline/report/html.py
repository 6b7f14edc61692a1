"""What all pages share: self-contained HTML in which users' text stays text."""

import base64
from pathlib import Path

import jinja2

from icon_core.errors import IconError, plural
from icon_pipeline.report.summaries import number

SIGNATURE = b'<meta name="generator" content="icon">'


def require_free(page: Path) -> None:
    """Only a page of ours may be replaced."""
    if page.is_file():
        with page.open("rb") as file:
            if SIGNATURE not in file.read(500):
                raise IconError(f"{page} exists and is not an icon report or review. Choose another --out.")


def data_url(content: bytes, kind: str = "jpeg") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(data_url=data_url, number=number, plural=plural)
    return environment
