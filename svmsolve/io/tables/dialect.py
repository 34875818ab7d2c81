"""Infers a CSV file's delimiter, width and header from its first rows."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from svmsolve.errors import FileFormatError
from svmsolve.io.messages import quote_text
from svmsolve.io.tables.table import (
    NUMBER,
    NUMBER_LIKE,
    NUMERIC_MISSING_MARKERS,
    check_shape,
    normalize_names,
)
from svmsolve.io.tables.text import PADDING, get_default_name, normalize_cell

DELIMITERS = "\t;,|"  # in order of preference: in 1,5;2,5 the commas are decimal marks
WHITESPACE = " "  # as a delimiter: any run of spaces and tabs
SNIFF_LINES = 20
PLAIN_NUMBER = re.compile("|".join(NUMBER.values()))
SPACE_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}( \d{3})+([.,]\d+)?")
MIN_ROWS_PER_VALUE = 5  # if a column's values repeat this often, a unique first cell suggests a header


class Record(NamedTuple):
    line_number: int
    cells: list[str]

    @property
    def nonempty_count(self) -> int:
        return sum(1 for cell in self.cells if cell.strip(PADDING))


def infer_delimiter(text: str, splits_mixed_whitespace: bool = True) -> str:
    """Find a delimiter that occurs equally often in each line. The window slides down past any title."""
    unquoted = re.sub(r'"[^"]*"|["\']', "", text)
    lines = list(islice(filter(lambda line: line.strip(" "), unquoted.splitlines()), 2 * SNIFF_LINES))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(DELIMITERS)
    sniffed = None
    for start in range(min(len(lines), SNIFF_LINES)):
        with suppress(csv.Error):
            sniffed = sniffer.sniff("\n".join(lines[start : start + SNIFF_LINES]), DELIMITERS).delimiter
            break
    is_whitespace = 2 * sum(_is_whitespace_delimited(line, sniffed) for line in lines) > len(lines)
    return WHITESPACE if is_whitespace and (splits_mixed_whitespace or sniffed != "\t") else sniffed or ","


def _is_whitespace_delimited(line: str, sniffed: str | None) -> bool:
    """False if the spaces are part of a cell, such as New York."""
    words = line.split()
    count = sum(1 for word in words if PLAIN_NUMBER.match(word))
    if len(words) < 2:
        return False
    if sniffed is None:
        return count > 0 or len(words) > 2
    if sniffed == "\t":
        cells = [
            cell.split() for cell in line.split("\t") if not SPACE_GROUPED_NUMBER.fullmatch(cell.strip())
        ]
        return any(len(cell) > 1 and all(map(PLAIN_NUMBER.match, cell)) for cell in cells)
    # In 1,5 2,5 0 the commas are decimal marks.
    return sniffed == "," and count >= 2 and all(PLAIN_NUMBER.match(word) for word in words if "," in word)


def infer_width(records: Sequence[Record], file_name: str) -> int:
    """Return the most frequent cell count. The larger wins a tie, since titles are short."""
    if not records:
        raise FileFormatError(f"{file_name} has no rows of data")
    second_half = records[len(records) // 2 :]
    frequencies = Counter(len(record.cells) for record in second_half)
    width = max(frequencies, key=lambda count: (frequencies[count], count))
    check_shape(file_name, 1, width)
    # A spreadsheet that did not split the lines on import saves each as one quoted cell.
    if width == 1 and any(all(mark in record.cells[0] for record in second_half) for mark in DELIMITERS):
        raise FileFormatError(
            f"{file_name}: each entire line is quoted, so it is one cell; "
            "remove the quotes, or split the text into columns in the spreadsheet and save it again"
        )
    return width


def find_start(
    records: Sequence[Record], width: int, header: bool | None, file_name: str
) -> tuple[int, bool]:
    """Return the index of the first record after any title, and whether it is a header."""
    median_count = sorted(record.nonempty_count for record in records)[len(records) // 2]
    # A header may have one empty cell, above a data frame's index.
    min_count = max(min(2, median_count), median_count - 1)
    start = next(k for k, record in enumerate(records) if record.nonempty_count >= min_count)
    while start + 1 < len(records) and _is_short(records[start], width):
        start += 1
    if header is None:
        header = _is_header(records[start], records[start + 1 :], file_name)
    # Without a header, preceding rows with many empty cells are data too.
    while (
        not header
        and start > 0
        and not (_is_short(records[start - 1], width) or _is_title(records[start - 1]))
    ):
        start -= 1
    return start, header


def _is_short(record: Record, width: int) -> bool:
    is_comment = record.cells[0].startswith("#") and len(record.cells) != width
    return is_comment or 2 * len(record.cells) <= width


def _is_title(record: Record) -> bool:
    first_cell = normalize_cell(record.cells[0])
    return record.nonempty_count == 1 and bool(first_cell) and not NUMBER_LIKE.match(first_cell)


def _classify_first_cell(cell: str, column: list[str]) -> str | None:
    """Compare a column's first cell with the cells below it."""
    column = [text for text in column if text and text not in NUMERIC_MISSING_MARKERS]
    if not cell or cell in NUMERIC_MISSING_MARKERS or not column:
        return None
    if 2 * sum(1 for text in column if NUMBER_LIKE.match(text)) >= len(column):
        return "number above numbers" if NUMBER_LIKE.match(cell) else "text above numbers"
    if cell in column:
        return "repeated below"
    return "unique above categories" if len(column) >= MIN_ROWS_PER_VALUE * len(set(column)) else None


def _is_range_header(cells: list[str], number_count: int) -> bool:
    """Whether the row's numbers are 0, 1, 2, ..., which pandas writes for unnamed columns."""
    digits = [cell for cell in cells if cell.isdigit()]
    return 1 < number_count <= len(digits) and digits == list(map(str, range(len(digits))))


def _is_header(first: Record, body: Sequence[Record], file_name: str) -> bool:
    """Each column votes, by whether its first cell resembles the cells below it."""
    cells = [normalize_cell(cell) for cell in first.cells]
    votes = Counter(
        _classify_first_cell(cell, [normalize_cell(row.cells[k]) for row in body if k < len(row.cells)])
        for k, cell in enumerate(cells)
    )
    header_votes = votes["text above numbers"]
    weak_header_votes = votes["unique above categories"]
    data_votes = votes["number above numbers"] + votes["repeated below"]
    if header_votes > data_votes:
        return True
    if header_votes == data_votes == 0:
        return not any(NUMBER_LIKE.match(cell) for cell in cells)
    if votes["repeated below"]:
        if not header_votes and data_votes >= weak_header_votes:
            return False
    elif _is_range_header(cells, votes["number above numbers"]):
        if header_votes or weak_header_votes:
            return True
    elif not header_votes and not weak_header_votes:
        return False
    raise FileFormatError(
        f"{file_name}, line {first.line_number}: cannot infer whether {quote_text(', '.join(cells))} is a "
        "header or data; pass --header or --no-header"
    )


def parse_header(header: Record | None, width: int, file_name: str) -> list[str]:
    if header is None:
        return [get_default_name(index) for index in range(width)]
    location = f"{file_name}, line {header.line_number}"
    cells = [cell.strip(PADDING) for cell in header.cells]
    if len(cells) < width - 1 or any(cells[width:]):
        raise FileFormatError(f"{location}: the header has {len(cells)} cells, but the rows have {width}")
    return normalize_names([*cells, ""][:width], location)
