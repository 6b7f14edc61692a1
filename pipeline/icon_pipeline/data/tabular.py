"""The one reader of users' tables: CSV and its kin, lists with no header, JSON lines and parquet."""

import csv
import functools
import io
import json
import re
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, islice, product, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from icon_core.errors import IconError, some
from icon_pipeline.data.folders import EXTENSIONS
from icon_pipeline.data.images import ImageAtHand, RawImage
from icon_pipeline.data.labels import are_several_splits, split_called
from icon_pipeline.environment import explained
from icon_pipeline.io import Json, read_text, refuse_pointer

HEADER_WITHIN_LINES = 20
DELIMITERS = ",;\t|"
LISTED = re.compile(rf"""["']?(.+?(?:{"|".join(map(re.escape, EXTENSIONS))}))["']?(?:( *[,;\t|]| )(.*))?""", re.I)
# Where a table has several of a role's names, the first here is taken.
ALIASES = {
    "path": (
        *("path", "filepath", "imagepath", "file", "filename", "image", "filepaths", "imgpath", "img", "fname"),
        *("imagename", "imagefile", "imageid", "imgid", "idcode", "id"),
    ),
    "label": (
        *("label", "class", "classname", "category", "labels", "labelname", "finelabel", "target", "classid"),
        *("labelid", "categoryid", "species", "breed", "diagnosis", "tags", "tag"),
    ),
    "corrected": ("correctedlabel", "correctlabel", "newlabel", "fixedlabel", "corrected", "correction"),
    "task": ("task",),
}
_READING = threading.Lock()  # or every decoding thread would read the same group of a parquet file's rows


class NoManifest(IconError):
    """A file that is no table of images and labels, as against one that has a fault."""


@dataclass
class TableFile:
    """A table's cells as text, whatever kind of file they came from."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    lines: Sequence[int]  # that each row stands on
    kind: str = "a manifest"
    embedded: list[RawImage] | None = None  # where the images are in the file itself
    passed_over: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        keys = Counter(" ".join(name.casefold().split()) for name in self.header if name)
        if twice := sorted(key for key, count in keys.items() if count > 1):
            raise IconError(f"{self.path} has more than one column named {some(twice)}.")

    @classmethod
    def of_columns(cls, path: Path, columns: Mapping[str, Iterable[object]], count: int) -> "TableFile":
        rows = list(map(list, zip(*(map(cell_of, values) for values in columns.values()), strict=True)))
        return cls(path, list(columns), rows, range(count), "parquet")

    def fault(self, row: int, problem: str) -> IconError:
        return IconError(f"{self.path}, {'row' if self.kind == 'parquet' else 'line'} {self.lines[row]}: {problem}.")

    def where(self, chosen: Sequence[object]) -> "TableFile":
        embedded = self.embedded and list(compress(self.embedded, chosen))
        lines = list(compress(self.lines, chosen))
        return replace(self, rows=list(compress(self.rows, chosen)), lines=lines, embedded=embedded)

    def cells(self, column: str | None) -> list[str]:
        position = None if column is None else self.header.index(column)
        return ["" if position is None else row[position] for row in self.rows]


def key_of_column(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def column_for(role: str, header: Sequence[str], chosen: Mapping[str, str]) -> str | None:
    """The column that `--column` names for a role, or else the one that has a usual name for it."""
    by_key = {key_of_column(name): name for name in reversed(header)}
    if role in chosen:
        return by_key.get(key_of_column(chosen[role]))
    taken = set(map(key_of_column, chosen.values()))
    return next((by_key[key] for key in ALIASES.get(role, ()) if key in by_key and key not in taken), None)


def cell_of(value: object) -> str:
    value = value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple | set) else value
    if isinstance(value, list) and len(value) == 1:
        return cell_of(value[0])
    return "" if value is None or value != value else str(value).strip()


def read_table(path: Path, chosen: Mapping[str, str]) -> TableFile:
    """One of images and their labels."""
    if path.suffix.lower() == ".parquet":
        return _read_parquet(path)
    try:
        text = read_text(path)
    except IconError as error:
        raise NoManifest(str(error)) from error
    if text.lstrip().startswith("{"):
        return _read_json_lines(path, text)
    if re.match(r"\s*\[\s*\{", text):
        raise NoManifest(f"{path} is one JSON array, as Label Studio exports. Export it as CSV, or as JSON lines.")
    top = text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES]
    first_image = next((number for number, line in enumerate(top, 1) if LISTED.fullmatch(line[:10_000].strip())), None)
    headers = possible_headers(text)
    above = [header for header in headers if first_image is None or header.line < first_image]
    # A title can have a comma and one such word in it, so the line that has both names goes first.
    for roles, among in ((("path", "label"), headers), (("path",), above[::-1] if first_image else above)):
        for header in among:
            if all(column_for(role, header.cells, chosen) for role in roles):
                return read_delimited(path, text, header)
    if first_image and above and above[-1].line == first_image - 1 and all(above[-1].cells):
        return read_delimited(path, text, above[-1])
    if first_image:
        return _read_unnamed_columns(path, text, first_image) or _read_list(path, text, first_image)
    for header in above[:1]:  # of images' names without their extensions, and a column for each tag
        if len(header.cells) > 2 and set(_cells("".join(top[header.line :][:1]), header.delimiter)[1:]) & {"0", "1"}:
            return read_delimited(path, text, header)
    raise NoManifest(
        f"{path} has no header with the columns 'path' and 'label' in its first {HEADER_WITHIN_LINES} lines. "
        "--column path=NAME and --column label=NAME give other names."
    )


class HeaderLine(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def possible_headers(text: str) -> list[HeaderLine]:
    """Each line near the top that has several cells."""
    lines = product(enumerate(text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES], 1), DELIMITERS)
    found = (HeaderLine(number, delimiter, _cells(line[:10_000], delimiter)) for (number, line), delimiter in lines)
    return [header for header in found if len(header.cells) > 1]


def read_delimited(path: Path, text: str, header: HeaderLine) -> TableFile:
    body = islice(io.StringIO(text), header.line, None)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    rows = {}
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if any(cells[len(header.cells) :]):
                raise csv.Error(f"more cells than the header has. Put quotes around a cell with {header.delimiter!r}")
            if any(cells):
                rows[header.line + reader.line_num] = cells + [""] * (len(header.cells) - len(cells))
    except csv.Error as error:
        raise IconError(f"{path}, line {header.line + reader.line_num}: {error}.") from error
    return TableFile(path, header.cells, list(rows.values()), list(rows))


def _cells(line: str, delimiter: str) -> list[str]:
    return [" ".join(cell.split()) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _read_unnamed_columns(path: Path, text: str, first_line: int) -> TableFile | None:
    """Of a table with no header in which the path is not first, as in TRAIN,path,label."""
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if number >= first_line and line.strip()}
    for delimiter in DELIMITERS:
        rows = {number: cells for number, line in lines.items() if any(cells := _cells(line, delimiter))}
        columns = list(zip_longest(*rows.values(), fillvalue=""))
        at = next((at for at, cells in enumerate(columns) if all(c.lower().endswith(EXTENSIONS) for c in cells)), 0)
        if at:
            break
    else:
        return None
    others = [*columns[at + 1 :], *columns[at - 1 :: -1]]
    # Google's tools write UNASSIGNED, or nothing, where the split is to be drawn.
    splits = [one for one in others if all(split_called(cell) or cell.upper() in ("", "UNASSIGNED") for cell in one)]
    labels, *rest = [one for one in others if one not in splits] or [("",) * len(rows)]
    names = {label for label in labels if label and not label.isdecimal()}
    if any(cell in names for cells in rest for cell in cells):
        labels, rest = (
            tuple(json.dumps([*filter(None, row)], ensure_ascii=False) for row in zip(labels, *rest, strict=True)),
            [],
        )
    table = {"path": columns[at], "label": labels}
    if given := next((one for one in splits if any(map(split_called, one))), None):
        table["split"] = tuple(split_called(cell) or "train" for cell in given)
    file = TableFile(path, list(table), list(map(list, zip(*table.values(), strict=True))), list(rows))
    file.kind = "a list of paths and labels"
    file.passed_over = ["the other columns"] * bool(rest)
    return file


def _read_list(path: Path, text: str, first_line: int) -> TableFile:
    """A path and a label on each line, and perhaps a split. With the path alone, its folder is the label."""
    matches = {}
    for number, line in enumerate(text.split("\n")[first_line - 1 :], first_line):
        if match := LISTED.fullmatch(line.strip()):
            matches[number] = match.groups("")
        elif line.strip(DELIMITERS + " "):
            raise IconError(f"{path}, line {number}: it does not begin with an image's path, as the others do.")
    last_words = [re.split(f"[{DELIMITERS} ]", rest.strip())[-1] for _, _, rest in matches.values()]
    has_splits = are_several_splits(last_words)
    header = ["path", "label", "split"][: 2 + has_splits]
    file = TableFile(path, header, [], list(matches), "a list of paths and labels")
    for (image, delimiter, rest), split in zip(matches.values(), last_words, strict=True):
        rest = rest.removesuffix(split).rstrip(DELIMITERS + " ").strip() if has_splits else rest.strip()
        is_one_name = delimiter[-1:] in " " and not re.fullmatch(r"[-\d. ]+", rest)
        label, *more = [rest] if is_one_name else _cells(rest, delimiter[-1]) or [""]
        if not delimiter or (has_splits and not rest):
            label = Path(image.replace("\\", "/")).parent.name
        file.rows.append([image, label, split][: len(header)])
        if any(more):
            file.passed_over = ["the columns after each label"]
    if not any(file.cells("label")):
        raise NoManifest(f"{path} lists images without labels.")
    return file


def _read_json_lines(path: Path, text: str) -> TableFile:
    records: dict[int, Json] = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records |= {number: dict(json.loads(line))} if line.strip() else {}
        except (ValueError, TypeError) as error:
            kind = IconError if records else NoManifest
            raise kind(f"{path}, line {number}: it is not one JSON object.") from error
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [[cell_of(record.get(key)) for key in header] for record in records.values()]
    return TableFile(path, header, rows, list(records), "JSON lines")


def open_parquet(path: Path) -> Any:
    import pyarrow.parquet

    refuse_pointer(path)
    with explained(f"read {path}", "It is not a parquet file, or it is cut short."):
        return pyarrow.parquet.ParquetFile(path)


def label_names(file: Any, column: str) -> list[str]:
    """Those that Hugging Face keeps in a parquet file for a column of numbers."""
    stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    feature = stored.get("info", {}).get("features", {}).get(column)
    feature = feature.get("feature", feature) if isinstance(feature, dict) else {}  # that of a list's items
    return list(feature.get("names") or ())


def with_names(value: Any, names: Sequence[str]) -> Any:
    """In place of their numbers, in lists of any depth."""
    if isinstance(value, list):
        return [with_names(one, names) for one in value]
    return names[int(value)] if isinstance(value, int | float) and value in range(len(names)) else value


def _read_parquet(path: Path) -> TableFile:
    """With the images in it, as Hugging Face stores them, or with their paths."""
    parquet = open_parquet(path)
    kinds = {field.name: field.type for field in parquet.schema_arrow}
    binary = "binary", "large_binary"
    pictures = [name for name, kind in kinds.items() if kind in binary or "bytes" in getattr(kind, "names", ())]
    columns = parquet.read(columns=[name for name in kinds if name not in pictures]).to_pydict()
    for name, values in columns.items():
        columns[name] = with_names(values, label_names(parquet, name))
    file = TableFile.of_columns(path, columns, parquet.metadata.num_rows)
    if pictures:
        opened = time.time_ns()  # so that rows which were read from an earlier file of this name are not taken
        sizes = (parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups))
        places = ((group, row) for group, size in enumerate(sizes) for row in range(size))
        file.embedded = [partial(_embedded_image, path, opened, pictures[0], *place) for place in places]
        file.passed_over += [f"the images in the column {name!r}" for name in pictures[1:]]
    return file


def _embedded_image(path: Path, opened: int, column: str, group: int, row: int) -> ImageAtHand:
    with _READING:
        image = _row_group(path, opened, column, group)[row].as_py()
    if isinstance(image, dict):
        image = image["bytes"] or str(path.parent / (image.get("path") or ""))
    return image or b""


@functools.lru_cache(maxsize=4)
def _row_group(path: Path, opened: int, column: str, group: int) -> Any:
    return open_parquet(path).read_row_group(group, columns=[column], use_threads=False)[column]
