"""Text as people save it."""

import codecs
import io
import re
from pathlib import Path

from icon_core.errors import IconError
from icon_pipeline.storage.pointers import refuse_pointer
from icon_pipeline.storage.presence import absent

ENCODINGS = ["utf-8", "utf-16le", "utf-16be", "windows-1252"]
QUOTED = re.compile(r'"([^"]|"")+"')
EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_text(path: Path) -> str:
    """A text file in UTF-8, Windows-1252 or, with its byte-order mark, UTF-16. Every line ending becomes \\n."""
    from bs4.dammit import UnicodeDammit

    if not path.is_file():
        raise absent("file", path)
    refuse_pointer(path)
    if (raw := path.read_bytes()) in EMPTY_FILES:
        return ""
    # It tries these in order. A detector that weighs likelihoods takes some short UTF-8 files for Windows-1252.
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if decoded.original_encoding not in ENCODINGS or decoded.contains_replacement_characters or "\0" in text:
        raise IconError(f"{path} is not a text file in a known encoding. Save it as UTF-8 text.")
    return io.StringIO(text, newline=None).read().rstrip("\x1a")


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_column(path: Path) -> list[str]:
    """One item on each line, without the quotes and the empty cells that a spreadsheet puts around it."""
    lines = (line.rstrip(",;\t ") for line in read_lines(path))
    return [line[1:-1].replace('""', '"') if QUOTED.fullmatch(line) else line for line in lines if line]
