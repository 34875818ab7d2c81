"""A table of numeric and text columns, and the rules that parse text as numbers."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svmsolve.compute.arrays import Array, Floats
from svmsolve.errors import FileFormatError, TooLargeError
from svmsolve.io.class_labels import MAX_EXACT_INTEGER
from svmsolve.io.messages import quote_text
from svmsolve.io.tables.text import MISSING_MARKERS, PADDING, EncodedText, get_default_name, normalize_cell

type Strings = Any  # a pyarrow string array
# Given a table's column names, selects those to read as text even if they are numeric.
type TextSelector = Callable[[Sequence[str]], Collection[str]]

MAX_CELLS = 100_000_000  # about 2 GB while reading
MAX_COLUMNS = 100_000  # wider data is sparse, and belongs in LIBSVM text
PROBE_VALUES = 100  # pyarrow is slow to fail a cast of a long text column, so a prefix is tried first

# Missing in a numeric column, but ordinary values in a text column.
NUMERIC_MISSING_MARKERS = ("-", "--", "–", "—", ".", "None", "none", "na", "n.a.", "NAN", "Null")
# NUMBER and GROUPED_NUMBER are keyed by decimal mark. Two-digit groups are the Indian convention.
NUMBER = {mark: rf"^[-+]?(\d+\{mark}?\d*|\{mark}\d+)([eE][-+]?\d+)?$" for mark in ".,"}
GROUPED_TEMPLATE = r"^[-+]?[1-9]\d{0,2}((%s\d\d)*[%s'’ \xa0\x{202f}]\d{3})+(%s\d*)?$"
GROUPED_NUMBER = {".": GROUPED_TEMPLATE % (",", ",", r"\."), ",": GROUPED_TEMPLATE % (r"\.", ".", ",")}
UNIT = r"[ \xa0]?(?P<unit>[$€£¥%])[ \xa0]?"
SUMMARY_WORD = re.compile(r"((grand |sub-?)?totals?|sum|average|mean):?", re.IGNORECASE)
AMBIGUOUS_NUMBER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
# Text that is meant as a number, valid or not: also $1,200, (3.5), 12%, 5 kg, 1.5mm, <0.1 and inf.
NUMBER_LIKE = re.compile(
    "^[(<>']?[-+−]?[$€£¥]? ?[-+−]?((\\d{1,3}(,\\d\\d)*([.,'’ \xa0\u202f]"
    r"\d{3})+|\d+)([.,]\d*)?|[.,]\d+|[iI]nf(inity)?)([eE][-+]?\d+)?"
    r"([ \xa0]?[%$€£]| [A-Za-z]{1,3})?\)?$|^\d+[.,]\d+[A-Za-z]{1,3}$"
)


def check_shape(file_name: str, row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise TooLargeError(f"{file_name} has {column_count:,} columns, above the limit of {MAX_COLUMNS:,}")
    if row_count * column_count > MAX_CELLS:
        raise TooLargeError(f"{file_name} exceeds the limit of {MAX_CELLS:,} cells")


def normalize_names(header: Sequence[str], location: str) -> list[str]:
    """Return unique column names. An empty cell gets a default name."""
    names = [
        normalize_cell(cell) or cell.strip(PADDING) or get_default_name(k) for k, cell in enumerate(header)
    ]
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise FileFormatError(f"{location}: two columns are named {quote_text(name)}")
    return names


def trim_cells(strings: Strings) -> Strings:
    """Remove padding, and replace missing-value markers with null."""
    return _mask_markers(pc.utf8_trim(strings, PADDING), tuple(MISSING_MARKERS))


def match_pattern(strings: Strings, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(strings, pattern).fill_null(False))


def infer_decimal_mark(strings: Strings) -> str | None:
    """Return the mark that more cells imply, or None. 1,234 and 1.234 imply neither."""
    numbers = _strip_units(strings)
    is_valid = {mark: match_pattern(numbers, f"{NUMBER[mark]}|{GROUPED_NUMBER[mark]}") for mark in ".,"}
    comma_count = np.count_nonzero(is_valid[","] & ~is_valid["."])
    point_count = np.count_nonzero(is_valid["."] & ~is_valid[","])
    return "," if comma_count > point_count else "." if point_count else None


def _strip_units(strings: Strings) -> Strings:
    """Remove a currency or percent sign, and convert −5 and the accounting form (5) to -5."""
    numbers = pc.replace_substring_regex(strings, UNIT, "", max_replacements=1)
    return pc.replace_substring_regex(numbers, r"^−|^\((.*)\)$", r"-\1")


def _mask_markers(strings: Strings, markers: tuple[str, ...]) -> Strings:
    return pc.if_else(pc.is_in(strings, pa.array(markers)), None, strings)


def _cast_to_floats(strings: Strings) -> Floats | None:
    """Return None unless every value is missing or a finite number in standard notation."""
    try:
        strings[:PROBE_VALUES].cast(pa.float64())
        values = np.asarray(strings.cast(pa.float64()), np.float64)
    except pa.ArrowInvalid:
        return None
    return values if np.isfinite(values).sum() == len(strings) - strings.null_count else None


@dataclass(frozen=True)
class TextCells:
    """Row i is `strings[codes[i]]`, which is trimmed, or null if missing."""

    strings: Strings
    codes: Array
    raw_strings: Strings  # `strings` as in the file, with padding and markers such as NA

    @classmethod
    def from_arrow(cls, column: Any) -> Self:
        """`column` has any type that casts to string."""
        if not pa.types.is_dictionary(column.type) or column.null_count:
            column = column.cast(pa.string()).fill_null("").dictionary_encode()
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        raw_strings = column.dictionary.cast(pa.string())
        return cls(trim_cells(raw_strings), np.asarray(column.indices), raw_strings)

    def __getitem__(self, rows: Array) -> Self:
        return replace(self, codes=self.codes[rows])


type Cells = Floats | TextCells  # the floats are finite, or NaN if missing


def convert_arrow_column(column: Any) -> Cells:
    """Return floats if the column is numeric and has no infinity, and otherwise text."""
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        values = np.asarray(column, np.float64)
        if not np.isinf(values).any():
            return values
    return TextCells.from_arrow(column)


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, Cells]
    line_numbers: Array
    line_noun: str = "line"  # what `line_numbers` counts, for messages
    has_header: bool = True
    decimal: str | None = "."  # None if neither given nor inferred
    delimiter: str = ","
    categorical_columns: frozenset[str] = frozenset()  # as declared by the file
    index_columns: frozenset[str] = frozenset()  # a stored data frame index
    notes: list[str] = field(default_factory=list)
    is_typed: bool = False  # whether the format has its own null, so that NA is ordinary text

    def take_rows(self, rows: Array) -> Self:
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, line_numbers=self.line_numbers[rows])

    def get_cell(self, column: str, row: int) -> str:
        cells = self.columns[column]
        if isinstance(cells, TextCells):
            return cells.strings[cells.codes[row]].as_py() or ""
        return str(cells[row])

    def describe_row(self, row: int) -> str:
        return f"{self.line_noun} {self.line_numbers[row]}"

    def describe_cell(self, column: str, row: int) -> str:
        value = quote_text(self.get_cell(column, row))
        return f"{self.name}, {self.describe_row(row)}, column {quote_text(column)}: {value}"

    def get_text(self, column: str, keep_markers: bool = False) -> EncodedText:
        cells = self.columns[column]
        if not isinstance(cells, TextCells):
            cells = TextCells.from_arrow(pa.array(cells))
        text = EncodedText.from_codes(cells.raw_strings.to_pylist(), cells.codes)
        return text if keep_markers or self.is_typed else text.mask_missing_markers()

    def get_verbatim(self, column: str) -> list[str]:
        """Return each cell without padding. Only a column that was read as text retains its formatting."""
        cells = self.columns[column]
        if isinstance(cells, TextCells):
            return list(pc.utf8_trim(cells.raw_strings, PADDING).fill_null("").take(cells.codes).to_pylist())
        is_rounded = np.abs(cells) >= MAX_EXACT_INTEGER
        if is_rounded.any():
            raise FileFormatError(
                f"{self.describe_cell(column, int(is_rounded.argmax()))} has too many digits for a column "
                "that is declared numeric; declare it as text, or save the table as CSV"
            )
        return ["" if math.isnan(number) else repr(number).removesuffix(".0") for number in cells.tolist()]

    def is_numeric(self, column: str) -> bool:
        """Whether at least half of the cells, or most of the distinct values, look like numbers."""
        cells = self.columns[column]
        if not isinstance(cells, TextCells) or _cast_to_floats(cells.strings) is not None:
            return True
        strings = _mask_markers(cells.strings, NUMERIC_MISSING_MARKERS)
        counts = np.bincount(cells.codes, minlength=len(strings))
        is_present = np.asarray(strings.is_valid()) & (counts > 0)
        is_number_like = match_pattern(strings, NUMBER_LIKE.pattern) & is_present
        is_numeric_by_cells = 2 * counts[is_number_like].sum() >= counts[is_present].sum()
        is_numeric_by_values = 2 * is_number_like.sum() > is_present.sum()
        return bool(is_number_like.any() and (is_numeric_by_cells or is_numeric_by_values))

    def parse_numbers(self, column: str, hint: str = "") -> Floats:
        """Return floats, with NaN for missing. An invalid cell raises an error that ends with `hint`."""
        cells = self.columns[column]
        if not isinstance(cells, TextCells):
            return cells
        mark = self.decimal or "."
        if mark == "." and self.delimiter != ";" and (values := _cast_to_floats(cells.strings)) is not None:
            return np.asarray(values[cells.codes])
        strings = _strip_units(_mask_markers(cells.strings, NUMERIC_MISSING_MARKERS))
        digits = pc.replace_substring_regex(strings, rf"[^-\d\{mark}]", "")
        ungrouped = pc.if_else(match_pattern(strings, GROUPED_NUMBER[mark]), digits, strings)
        valid = pc.if_else(match_pattern(ungrouped, NUMBER[mark]), ungrouped, None)
        values = np.asarray(pc.replace_substring(valid, ",", ".").cast(pa.float64()), np.float64)
        units = pc.struct_field(pc.extract_regex(cells.strings, UNIT), "unit")
        is_percent = match_pattern(cells.strings, "%")
        # In a semicolon-delimited file, 1.234 often means 1234.
        is_ambiguous = match_pattern(strings, AMBIGUOUS_NUMBER) & (self.decimal is None)
        is_ambiguous &= match_pattern(strings, ",") | (self.delimiter == ";")
        # A currency sign may be in the first row only, but next to 12%, a plain 5 could mean 5% or 500%.
        has_other_unit = np.asarray(pc.not_equal(units, pc.min(units)).fill_null(False))
        has_other_unit = has_other_unit | is_percent & (~is_percent & np.isfinite(values)).any()
        is_unparsed = np.asarray(strings.is_valid()) & ~np.isfinite(values)
        for is_invalid, reason in (
            (is_ambiguous, "has an ambiguous decimal or thousands separator; pass --decimal"),
            (is_unparsed, f"is not a finite number with decimal mark {mark!r}; fix or clear the cell{hint}"),
            (has_other_unit, f"has a different unit from other rows; convert them to one unit{hint}"),
        ):
            for row in np.flatnonzero(is_invalid[cells.codes])[:1]:
                if SUMMARY_WORD.fullmatch(self.get_cell(column, row)):
                    reason = "marks a totals row; delete the row"
                raise FileFormatError(f"{self.describe_cell(column, row)} {reason}")
        return np.asarray(np.where(is_percent, values / 100, values)[cells.codes])
