"""Tables of samples, as R, pandas and spreadsheets save them, or as JSON."""

import codecs
import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightsmith.errors import WeightsmithError, listing, suggestion

_JSON = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON)

# Spreadsheets write semicolons where the comma is the decimal sign, and R's write.table writes spaces.
_DELIMITERS = ",;\t| "
# The line with which a file tells Excel its delimiter.
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_QUOTED_WORDS = re.compile(r'"[^"]*"( +"[^"]*")*\s*')
# The header is looked for in this many lines, and one of its cells may be wrapped over a few.
_MOST_TITLE_LINES = 30
_MOST_HEADER_LINES = 4

# The cells of each row that is not blank, by the number of the line that it starts on.
Rows = dict[int, list[Any]]


@dataclass(frozen=True)
class Table:
    """A header, and the rows below it."""

    path: str
    header: list[str]
    rows: Rows
    # What the numbers in `rows` count.
    unit: str = "line"

    def column(self, name: str, key: str) -> dict[str, Any]:
        """A column's cells by their places, such as "line 3". None stands for a cell that a row lacks.

        `key` is where the recipe names the column.
        """
        found = [index for index, title in enumerate(self.header) if title.strip() == name]
        if not found:
            found = [index for index, title in enumerate(self.header) if _folded(title) == _folded(name)]
        if not found:
            titles = [title.strip() for title in self.header if title.strip()]
            raise WeightsmithError(f"{key}: {self.path} has no column '{name}'.{suggestion(name, titles)}")
        if len(found) > 1:
            raise WeightsmithError(
                f"{key}: {self.path} has {len(found)} columns '{name}'. Rename the others."
            )
        (index,) = found
        return {
            f"{self.unit} {number}": cells[index] if index < len(cells) else None
            for number, cells in self.rows.items()
        }


def read_table(path: str, root: Path, columns: Sequence[str]) -> Table:
    """The table in a file. Its header is the line that names `columns`, so titles may stand above it."""
    text = read_text(path, root)
    try:
        if path.lower().endswith(_JSON):
            return _json_table(path, text)
        return _delimited_table(path, text, columns)
    except ValueError as error:
        raise WeightsmithError(f"samples.text: {path} can't be read: {error}") from None


def read_text(path: str, root: Path) -> str:
    """A file in UTF-8, or in UTF-16 with a byte order mark. Its lines end in a line feed."""
    try:
        content = (root / path).read_bytes()
    except OSError as error:
        raise WeightsmithError(f"samples.text: {path} can't be read as one file: {error.strerror}") from None
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    message = f"samples.text: {path} is not UTF-8. Save it with that encoding, as in Excel's 'CSV UTF-8'."
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeDecodeError:
        raise WeightsmithError(message) from None
    # UTF-16 without its mark is often valid UTF-8, with a zero between the letters.
    if "\0" in text[:4]:
        raise WeightsmithError(message)
    return text


def _folded(title: str) -> str:
    return " ".join(title.casefold().split())


def _json_table(path: str, text: str) -> Table:
    """The objects in a JSON array, or in JSON Lines."""
    if text.lstrip().startswith("["):
        unit, records = "row", dict(enumerate(json.loads(text), 1))
    else:
        unit, records = "line", _json_lines(text)
    if not all(isinstance(record, dict) for record in records.values()):
        raise ValueError("each sample must be an object")
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = {number: [record.get(key) for key in header] for number, record in records.items()}
    return Table(path, header, rows, unit)


def _json_lines(text: str) -> dict[int, Any]:
    values = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            values[number] = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}: {error.msg}") from None
    return values


@dataclass(frozen=True)
class _Header:
    """A line that may be the header, as one delimiter splits it."""

    # Its index among the file's lines.
    start: int
    delimiter: str
    titles: list[str]
    may_be_prose: bool

    @property
    def width(self) -> int:
        return _filled(self.titles)


def _delimited_table(path: str, text: str, columns: Sequence[str]) -> Table:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    lines = io.StringIO(text).readlines()
    delimiters = "\t" + _DELIMITERS.replace("\t", "") if path.lower().endswith(".tsv") else _DELIMITERS
    if stated := _SEP_LINE.match(text):
        delimiters = stated[1]
        lines[0] = "\n"

    headers = _possible_headers(lines, delimiters)
    if not headers:
        raise WeightsmithError(f"samples.text: {path} holds no samples")
    wanted = {_folded(name) for name in columns}
    fitting = [header for header in headers if wanted <= set(map(_folded, header.titles))]
    # A title has spaces between its words too. Unless they are quoted, every row must bear the header out.
    fitting = [header for header in fitting if not header.may_be_prose or _fits_every_row(header, lines)]
    if not fitting:
        # The likeliest header, from which the error suggests a name.
        likely = [header for header in headers if not header.may_be_prose] or headers
        return Table(path, _first_headers(likely)[0].titles, {})

    # A header of one column doesn't show the delimiter, so the rows have to.
    errors: list[ValueError] = []
    for header in _first_headers(fitting):
        # With tabs nearly any line can be read, which would hide a CSV file's faults.
        if errors and header.delimiter == "\t" and path.lower().endswith(".csv"):
            continue
        try:
            return Table(path, header.titles, _rows_below(header, lines))
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _possible_headers(lines: list[str], delimiters: str) -> list[_Header]:
    headers = []
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in delimiters:
            reader = csv.reader(
                lines[start : start + _MOST_HEADER_LINES], delimiter=delimiter, skipinitialspace=True
            )
            titles = next(reader)
            if _filled(titles):
                may_be_prose = delimiter == " " and not _QUOTED_WORDS.fullmatch(line)
                headers.append(_Header(start, delimiter, titles, may_be_prose))
    return headers


def _fits_every_row(header: _Header, lines: list[str]) -> bool:
    try:
        rows = _split(header, lines)
    except ValueError:
        return False
    return {len(cells) for cells in rows.values()} == {len(header.titles)}


def _first_headers(headers: list[_Header]) -> list[_Header]:
    """The readings with the most cells, of the first line that has several. A lone cell may be a title."""
    start = next((header.start for header in headers if header.width > 1), headers[0].start)
    of_line = [header for header in headers if header.start == start]
    most = max(len(header.titles) for header in of_line)
    return [header for header in of_line if len(header.titles) == most]


def _rows_below(header: _Header, lines: list[str]) -> Rows:
    has_quoted_titles = lines[header.start].lstrip().startswith('"')
    if has_quoted_titles:
        try:
            return _fitted(_split(header, lines), header, may_have_row_names=True)
        except ValueError:
            # R's write.table puts a backslash before a quotation mark, where the others double it.
            doubled = [line.replace('\\"', '""') for line in lines]
            return _fitted(_split(header, doubled), header, may_have_row_names=True)
    if header.delimiter == "\t":
        return _tab_separated_rows(header, lines)
    return _fitted(_split(header, lines), header)


def _split(header: _Header, lines: list[str], has_quoting: bool = True) -> Rows:
    """The rows below the header, with as many cells as each has."""
    reader = csv.reader(
        lines[header.start :],
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    rows = {}
    number = header.start + 1
    try:
        for cells in reader:
            if number > header.start + 1 and _filled(cells):
                rows[number] = cells
            number = header.start + reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f"line {number} has a quotation mark that doesn't end its cell, or is never closed. "
            'Put such a text in quotes, and write each " in it as "".'
        ) from None
    return rows


def _fitted(rows: Rows, header: _Header, may_have_row_names: bool = False) -> Rows:
    """The rows without the cells that have no title: empty ones at the end, or R's row names at the start."""
    width = len(header.titles)
    too_long = [number for number, cells in rows.items() if _filled(cells[width:])]
    if not too_long:
        return {number: cells[:width] for number, cells in rows.items()}
    # A delimiter in each text would also give each row one more cell, but no quoted or numbered names.
    names = {cells[0] for cells in rows.values() if len(cells) == width + 1}
    if len(names) == len(rows) and (may_have_row_names or all(name.isdecimal() for name in names)):
        return {number: cells[1:] for number, cells in rows.items()}
    raise ValueError(f"line {too_long[0]} has more cells than the header. Put its text in quotes.")


def _tab_separated_rows(header: _Header, lines: list[str]) -> Rows:
    """pandas and spreadsheets quote some cells. In data sets such as GLUE, the marks are part of the text."""
    literal = _split(header, lines, has_quoting=False)
    try:
        quoted = _split(header, lines)
        fitted = _fitted(quoted, header)
    except ValueError:
        pass
    else:
        if _uses_quoting(literal, quoted, len(header.titles)):
            return fitted
    if not any('"' in line.replace('""', "") for line in lines[header.start :]):
        # readr's write_tsv doubles each mark, though it quotes no cell.
        literal = {number: [cell.replace('""', '"') for cell in cells] for number, cells in literal.items()}
    return _fitted(literal, header)


def _uses_quoting(literal: Rows, quoted: Rows, width: int) -> bool:
    """Whether a writer that quotes cells made the file, given both readings of it."""
    lengths = {len(cells) for cells in literal.values()}
    if lengths != {width} and all(len(cells) == width for cells in quoted.values()):
        return True
    # Such a writer leaves no quotation mark in a cell without quoting it.
    bare = [cell for number, cells in quoted.items() for cell in cells if cell in literal.get(number, ())]
    if any('"' in cell for cell in bare):
        return False
    if joined := [str(number) for number in literal if number not in quoted and literal[number] != ['""']]:
        if lengths == {1}:
            raise WeightsmithError(
                f"samples.text: line {listing(joined, 1)} may be a sample, or the rest of a text in quotes "
                "that starts above it. Save the table as CSV or JSON Lines, where that is clear."
            )
        return len(lengths) > 1

    # Nor does it quote without a reason, unless it quotes a whole column. For Excel, a comma is a reason.
    reasons = '"\t' + "".join(mark for mark in ",;" if not any(mark in cell for cell in bare))
    for column in zip(*(literal[number] for number in quoted), strict=False):
        texts = [cell[1:-1] for cell in column if cell.startswith('"')]
        is_all_quoted = len(texts) == _filled(column)
        if not is_all_quoted and not all(set(text) & set(reasons) for text in texts if text):
            return False
    return True


def _filled(cells: Sequence[str]) -> int:
    """How many of the cells are not blank."""
    return sum(bool(cell.strip()) for cell in cells)
