"""Tables in text: CSV and its kin, lists with no header, and JSON lines."""

import csv
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path

from icon_core.errors import IconError
from icon_pipeline.datasets.naming import are_several_splits
from icon_pipeline.datasets.tables.sheet import NoManifest, Sheet, column_for
from icon_pipeline.datasets.tree import EXTENSIONS
from icon_pipeline.storage.text_files import read_text

HEADER_WITHIN_LINES = 20
DELIMITERS = ",;\t|"
LISTED = re.compile(rf"""["']?(.+?(?:{"|".join(map(re.escape, EXTENSIONS))}))["']?(?:( *[,;\t|]| )(.*))?""", re.I)


def read_text_table(path: Path, chosen: Mapping[str, str]) -> Sheet:
    try:
        text = read_text(path)
    except IconError as error:
        raise NoManifest(str(error)) from error
    if text.lstrip().startswith("{"):
        return _json_lines(path, text)
    if re.match(r"\s*\[\s*\{", text):
        raise NoManifest(f"{path} is one JSON array, as Label Studio exports. Export it as CSV, or as JSON lines.")
    top, readings = text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES], possible_headers(text)
    first_image = next((number for number, line in enumerate(top, 1) if LISTED.fullmatch(line[:10_000].strip())), None)
    above = [reading for reading in readings if first_image is None or reading[0] < first_image]
    # A title can have a comma and one such word in it, so the line that has both names goes first.
    for roles, among in ((("path", "label"), readings), (("path",), above[::-1] if first_image else above)):
        for number, delimiter, cells in among:
            if all(column_for(role, cells, chosen) for role in roles):
                return delimited(path, text, number, delimiter, cells)
    if first_image and above and above[-1][0] == first_image - 1 and all(above[-1][2]):
        return delimited(path, text, *above[-1])
    if first_image:
        return _listed(path, text, first_image)
    raise NoManifest(
        f"{path} has no header with the columns 'path' and 'label' in its first {HEADER_WITHIN_LINES} lines. "
        "--column path=NAME and --column label=NAME give other names."
    )


def possible_headers(text: str) -> list[tuple[int, str, list[str]]]:
    """Each line near the top that has several cells: its number, the delimiter and the cells."""
    return [
        (number, delimiter, cells)
        for number, line in enumerate(text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES], 1)
        for delimiter in DELIMITERS
        if len(cells := _cells(line[:10_000], delimiter)) > 1
    ]


def _cells(line: str, delimiter: str) -> list[str]:
    return [" ".join(cell.split()) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def delimited(path: Path, text: str, header_line: int, delimiter: str, header: list[str]) -> Sheet:
    body = io.StringIO(text.split("\n", header_line)[-1] if text.count("\n") >= header_line else "")
    reader, rows, lines = csv.reader(body, delimiter=delimiter, skipinitialspace=True), [], []
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if any(cells[len(header) :]):
                raise csv.Error(f"more cells than the header has. Put quotes around a cell that contains {delimiter!r}")
            if any(cells):
                rows.append(cells + [""] * (len(header) - len(cells)))
                lines.append(header_line + reader.line_num)
    except csv.Error as error:
        raise IconError(f"{path}, line {header_line + reader.line_num}: {error}.") from error
    return Sheet(path, header, rows, lines, "a manifest")


def _listed(path: Path, text: str, first_line: int) -> Sheet:
    """A path and a label on each line. With the path alone, its folder is the label."""
    images, rests, lines = [], [], []
    for number, line in enumerate(text.split("\n")[first_line - 1 :], first_line):
        if not line.strip(DELIMITERS + " "):
            continue
        if not (match := LISTED.fullmatch(line.strip())):
            raise IconError(f"{path}, line {number}: it does not begin with an image's path, as the others do.")
        images.append(match[1])
        rests.append(((match[2] or "")[-1:], (match[3] or "").strip()))
        lines.append(number)
    splits, rows, has_more = _splits_at_the_ends([rest for _, rest in rests]), [], False
    for row, (image, (delimiter, rest)) in enumerate(zip(images, rests, strict=True)):
        rest = rest.removesuffix(splits[row]).rstrip(DELIMITERS + " ") if splits else rest
        is_one_name = delimiter in " " and not re.fullmatch(r"[-\d. ]+", rest)
        label, *more = [rest] if is_one_name else _cells(rest, delimiter) or [""]
        is_bare = not delimiter or (splits and not rest)
        rows.append([image, Path(image.replace("\\", "/")).parent.name if is_bare else label, *splits[row : row + 1]])
        has_more |= any(more)
    if not any(row[1] for row in rows):
        raise NoManifest(f"{path} lists images without labels.")
    header, remarks = ["path", "label", "split"][: len(rows[0])], ["the columns after each label"] * has_more
    return Sheet(path, header, rows, lines, "a list of paths and labels", remarks=remarks)


def _splits_at_the_ends(texts: list[str]) -> list[str]:
    """Their last words, if those name several splits."""
    words = [re.split(f"[{DELIMITERS} ]", text)[-1] for text in texts]
    return words if are_several_splits(words) else []


def _json_lines(path: Path, text: str) -> Sheet:
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records[number] = dict(json.loads(line))
        except (ValueError, TypeError) as error:
            kind = IconError if records else NoManifest
            raise kind(f"{path}, line {number}: it is not one JSON object.") from error
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [[cell_of(record.get(key)) for key in header] for record in records.values()]
    return Sheet(path, header, rows, list(records), "JSON lines")


def cell_of(value: object) -> str:
    """A list of one item is that item, and NaN is empty."""
    if isinstance(value, list) and len(value) == 1:
        return cell_of(value[0])
    return "" if value is None or value != value else str(value).strip()
