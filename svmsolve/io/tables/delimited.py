"""Reads delimited text. The first rows determine the layout, and pyarrow parses and converts the cells.

pyarrow reports no line numbers and tolerates unbalanced quotes. So unless each row is exactly one line, the
slower `csv` module counts the lines and checks the quotes. It is also the fallback for files that pyarrow
cannot read, and the source of all syntax errors.
"""

import csv
import io
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import IO, Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from svmsolve.compute.arrays import Array
from svmsolve.compute.threads import get_max_threads
from svmsolve.errors import FileFormatError, TooLargeError
from svmsolve.io.messages import quote_text
from svmsolve.io.tables import dialect
from svmsolve.io.tables.dialect import DELIMITERS, WHITESPACE, Record
from svmsolve.io.tables.table import (
    NUMBER,
    NUMERIC_MISSING_MARKERS,
    Cells,
    Strings,
    Table,
    TextCells,
    TextSelector,
    check_shape,
    infer_decimal_mark,
    match_pattern,
    trim_cells,
)
from svmsolve.io.tables.text import MISSING_MARKERS, PADDING

MAX_SAMPLE_ROWS = 200  # to infer the header, the decimal mark and the numeric columns
MAX_SAMPLE_CELLS = 1 << 19  # limits the sample of a wide table, since Python processes each cell
MIN_SAMPLE_ROWS = 30  # extends well past any title
DECIMAL_SAMPLE_VALUES = 1_000  # per column, if the first rows imply no decimal mark
BLOCK_BYTES = 1 << 20  # fits in cache
MIN_BLOCK_LINES = 256  # pyarrow allocates an array for each column of each block
CELLS_PER_BATCH = 1 << 18  # bounds the memory of Python strings
TEXT_TYPE = pa.dictionary(pa.int32(), pa.string())
QUOTE_AFTER_SPACE = r'^ +"'  # pyarrow treats such a quote as part of the cell


class TableOptions(NamedTuple):
    select_text_columns: TextSelector
    header: bool | None = None  # this and `decimal` are inferred if None
    decimal: str | None = None
    min_columns: int = 0  # retained even if they are empty
    splits_mixed_whitespace: bool = True


class FileStatistics(NamedTuple):
    line_lengths: Array  # in bytes, without the line terminator
    quote_count: int


class Layout(NamedTuple):
    delimiter: str
    decimal: str | None
    first_line: int  # of the data
    is_numeric: list[bool]  # for each column


def read_delimited(file: IO[bytes], file_name: str, options: TableOptions) -> Table:
    head = file.read(BLOCK_BYTES).decode("utf-8-sig", "replace")
    delimiter = dialect.infer_delimiter(head, options.splits_mixed_whitespace)
    statistics = _scan_file(file, delimiter, file_name)
    with closing(_iter_records(file, delimiter, file_name)) as records:
        sample = list(islice(records, MIN_SAMPLE_ROWS))
        max_rows = min(
            MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // max((len(row.cells) for row in sample), default=1)
        )
        sample += islice(records, max(0, max_rows - len(sample)))
    width = dialect.infer_width(sample, file_name)
    start, has_header = dialect.find_start(sample, width, options.header, file_name)
    first = sample[start]
    names = dialect.parse_header(first if has_header else None, width, file_name)
    body = sample[start + has_header :]
    if not body:
        raise FileFormatError(f"{file_name} has no rows of data")

    # Trailing delimiters produce empty, unnamed columns.
    used_count = width
    while used_count > options.min_columns and not any(
        "".join(row.cells[used_count - 1 :]).strip() for row in sample[start:]
    ):
        used_count -= 1
    text_names = set(options.select_text_columns(names[:used_count]))
    layout = _infer_layout(
        body, [name in text_names for name in names], delimiter, options.decimal, file_name
    )
    parsed = _parse_with_arrow(file, layout, statistics, file_name)
    if parsed is None:
        with closing(_iter_records(file, delimiter, file_name)) as records:
            parsed = _collect_text_columns(islice(records, start + has_header, None), width, file_name)
    columns, line_numbers = parsed
    if has_header and len(first.cells) < width and not _mask_missing(columns[-1]).all():
        raise FileFormatError(
            f"{file_name}, line {first.line_number}: the header is one cell shorter than the rows"
        )
    while len(columns) > used_count and _mask_missing(columns[-1]).all():
        columns.pop()

    samples = [cells.strings[:DECIMAL_SAMPLE_VALUES] for cells in columns if isinstance(cells, TextCells)]
    decimal = layout.decimal or infer_decimal_mark(pa.chunked_array(samples, pa.string()).combine_chunks())
    notes = [f"Skipped the title above line {first.line_number}."] if start else []
    by_name = dict(zip(names, columns, strict=False))
    return Table(file_name, by_name, line_numbers, "line", has_header, decimal, delimiter, notes=notes)


def _scan_file(file: IO[bytes], delimiter: str, file_name: str) -> FileStatistics:
    """Also rejects invalid UTF-8 and too many cells, before any cell is stored."""
    file.seek(0)
    lengths = [np.empty(0, np.int32)]
    line_count = delimiter_count = quote_count = 0
    while block := file.read(BLOCK_BYTES) + file.readline():
        try:
            block.decode()
        except UnicodeDecodeError as error:
            line = line_count + len(block[: error.start + 1].splitlines())
            raise FileFormatError(f"{file_name}, line {line}: invalid UTF-8; save it as UTF-8") from None
        lengths.append(np.fromiter(map(len, block.splitlines()), np.int32))
        line_count += len(lengths[-1])
        quote_count += block.count(b'"')
        delimiter_count += len(block.split()) if delimiter == WHITESPACE else block.count(delimiter.encode())
        check_shape(file_name, line_count + delimiter_count, 1)
    return FileStatistics(np.concatenate(lengths), quote_count)


def _iter_records(file: IO[bytes], delimiter: str, file_name: str) -> Generator[Record]:
    """Yield each nonempty row from the start of the file, with the number of its first line."""
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    lines: Iterable[str] = text
    if delimiter == WHITESPACE:
        lines = (line.replace("\t", " ").strip() + "\n" for line in text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            if "".join(cells).strip(PADDING):
                yield Record(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        location = f"{file_name}, line {line_number}"
        if "field limit" not in str(error):
            raise FileFormatError(f"{location}: {error}; check for an unbalanced quote") from None
        reason = f"a cell exceeds the limit of {csv.field_size_limit():,} characters"
        if reader.line_num > line_number:
            reason = f"there is an unbalanced quote, or {reason}"
        raise TooLargeError(f"{location}: {reason}") from None
    finally:
        text.detach()  # otherwise it would close the file


def _flatten_cells(records: Iterable[Record], width: int, file_name: str) -> Strings:
    """Return all cells in row-major order."""
    rows = []
    for line_number, cells in records:
        if len(cells) != width:
            reason = f"expected {width} cells, but {quote_text(', '.join(cells))} has {len(cells)}"
            if len(cells) == 1 and any(cells[0].count(mark) == width - 1 for mark in DELIMITERS):
                reason += "; the entire line is quoted, or uses another delimiter"
            raise FileFormatError(f"{file_name}, line {line_number}: {reason}")
        rows.append(cells)
    return pa.array(list(chain.from_iterable(rows)), pa.string())


def _collect_text_columns(records: Iterator[Record], width: int, file_name: str) -> tuple[list[Cells], Array]:
    """Return every column as text, and each row's line number."""
    line_numbers: list[int] = []
    chunks = []
    while batch := list(islice(records, CELLS_PER_BATCH // width)):
        line_numbers += [record.line_number for record in batch]
        chunks.append(_flatten_cells(batch, width, file_name))
    cells = pa.concat_arrays(chunks)
    chunks.clear()
    columns = (cells.take(np.arange(index, len(cells), width)) for index in range(width))
    return [TextCells.from_arrow(column) for column in columns], np.array(line_numbers, np.int64)


def _infer_layout(
    body: list[Record], is_text: list[bool], delimiter: str, decimal: str | None, file_name: str
) -> Layout:
    width = len(is_text)
    cells = trim_cells(_flatten_cells(body, width, file_name))
    decimal = decimal or infer_decimal_mark(cells)
    is_number = match_pattern(cells, NUMBER[decimal or "."]).reshape(-1, width)
    is_missing = np.asarray(pc.is_in(cells, pa.array([None, *NUMERIC_MISSING_MARKERS]))).reshape(-1, width)
    is_numeric = is_number.any(axis=0) & (is_number | is_missing).all(axis=0) & ~np.array(is_text)
    if decimal is None and delimiter == ";":  # a later 1.234 may mean 1234, so its text is needed
        is_numeric[:] = False
    return Layout(delimiter, decimal, body[0].line_number, is_numeric.tolist())


def _parse_with_arrow(
    file: IO[bytes], layout: Layout, statistics: FileStatistics, file_name: str
) -> tuple[list[Cells], Array] | None:
    """Return the columns and each row's line number, or None if pyarrow is unreliable for this file."""
    if layout.delimiter == WHITESPACE:  # pyarrow would split at every space of a run
        return None
    # A cell in a numeric column may need the rules for text.
    text_layout = layout._replace(is_numeric=[False] * len(layout.is_numeric))
    columns = _read_columns(file, layout, statistics) or _read_columns(file, text_layout, statistics)
    if columns is None:
        return None

    is_empty = np.logical_and.reduce([_mask_missing(cells) for cells in columns])
    line_numbers = layout.first_line + np.flatnonzero(statistics.line_lengths[layout.first_line - 1 :])
    is_one_line_per_row = len(line_numbers) == len(is_empty) and statistics.quote_count % 2 == 0
    # A line of only delimiters is not a row, but a line of NA is. Their lengths distinguish them.
    if (
        is_one_line_per_row
        and (statistics.line_lengths[line_numbers[is_empty] - 1] == len(columns) - 1).all()
    ):
        line_numbers = line_numbers[~is_empty]
    else:
        with closing(_iter_records(file, layout.delimiter, file_name)) as records:
            line_numbers = np.array([number for number, _ in records if number >= layout.first_line])
    if len(line_numbers) != np.count_nonzero(~is_empty):
        return None
    return [cells[~is_empty] for cells in columns] if is_empty.any() else columns, line_numbers


def _read_columns(file: IO[bytes], layout: Layout, statistics: FileStatistics) -> list[Cells] | None:
    block_bytes = max(BLOCK_BYTES, MIN_BLOCK_LINES * int(statistics.line_lengths.max()))
    types = {
        str(k): pa.float64() if is_numeric else TEXT_TYPE for k, is_numeric in enumerate(layout.is_numeric)
    }
    nulls = [space + marker for marker in (*MISSING_MARKERS, *NUMERIC_MISSING_MARKERS) for space in ("", " ")]
    read_options = pyarrow.csv.ReadOptions(column_names=list(types), skip_rows=layout.first_line - 1)
    read_options.block_size = min(block_bytes, np.iinfo(np.int32).max)
    read_options.use_threads = statistics.line_lengths.sum() > block_bytes and get_max_threads() > 1
    has_quotes = statistics.quote_count > 0
    parse_options = pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=has_quotes)
    mark = layout.decimal or "."
    convert_options = pyarrow.csv.ConvertOptions(column_types=types, null_values=nulls, decimal_point=mark)
    try:
        arrays = pyarrow.csv.read_csv(
            to_arrow_file(file), read_options, parse_options, convert_options
        ).columns
    except pa.ArrowInvalid:
        return None
    columns: list[Cells] = []
    for column in arrays:
        if column.type == TEXT_TYPE:
            column = column.combine_chunks()
            max_length = pc.max(pc.utf8_length(column.dictionary)).as_py() or 0
            if (
                max_length > csv.field_size_limit()
                or match_pattern(column.dictionary, QUOTE_AFTER_SPACE).any()
            ):
                return None
            columns.append(TextCells.from_arrow(column))
        else:
            values = np.asarray(column)
            if np.count_nonzero(np.isfinite(values)) + column.null_count < len(values):
                return None
            columns.append(values)
    return columns


def to_arrow_file(file: IO[bytes]) -> Any:
    """pyarrow's threads can outlive a failed read, so they must not hold a Python file object."""
    if isinstance(file, io.BufferedReader):
        return pa.OSFile(os.fsencode(file.name))
    buffer = pa.allocate_buffer(file.seek(0, io.SEEK_END), pa.system_memory_pool())
    file.seek(0)
    cast(io.BufferedIOBase, file).readinto(buffer)
    return pa.BufferReader(buffer)


def _mask_missing(cells: Cells) -> Array:
    if isinstance(cells, TextCells):
        return np.asarray(cells.strings.is_null().take(cells.codes))
    return np.isnan(cells)
