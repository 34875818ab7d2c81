"""The reference parser for LIBSVM text. It defines the format and reports all syntax errors."""

import math
import re
from typing import NamedTuple

import numpy as np

from svmsolve.compute.arrays import Array, Floats
from svmsolve.errors import FileFormatError, TooLargeError
from svmsolve.io.messages import quote_text

MAX_FEATURE_INDEX = 100_000_000  # a linear model's weights then take 800 MB
MISSING_LABEL = b"?"
SPACED_COLON = re.compile(rb"(?<!\S)\d+\s+:\s*\S*|(?<!\S)\d+:\s+[^\s:]+(?!\S)")
MULTI_LABEL = re.compile(rb"\s*([-+.\d]+(\s*,\s*[-+.\d]+)+)(?!\S)")


class ParsedChunk(NamedTuple):
    labels: Floats  # NaN if missing
    line_offsets: Array  # of each row, from 0
    row_sizes: Array
    indices: Array  # increasing within each row
    values: Floats
    label_texts: dict[float, str]  # each label as it first appears
    line_count: int


def parse_chunk(text: bytes, file_name: str, first_line: int, needs_labels: bool = False) -> ParsedChunk:
    """Parse complete lines, which start at line number `first_line` of the file."""
    labels: list[float] = []
    line_offsets: list[int] = []
    row_sizes: list[int] = []
    indices: list[int] = []
    values: list[float] = []
    label_texts: dict[float, str] = {}
    lines = text.splitlines()
    for line_offset, line in enumerate(lines):
        uncommented = line.partition(b"#")[0]
        tokens = uncommented.split()
        if not tokens:
            continue
        if b":" in tokens[0] and not needs_labels:
            tokens.insert(0, MISSING_LABEL)
        token = tokens[0]
        row: dict[int, float] = {}
        try:
            label = math.nan if token == MISSING_LABEL and not needs_labels else _parse_label(token)
            has_qid = len(tokens) > 1 and tokens[1].startswith(b"qid:") and tokens[1][4:].isdigit()
            for token in tokens[1 + has_qid :]:
                _add_entry(row, token)
        except (FileFormatError, TooLargeError) as error:
            invalid_text, reason = _find_multi_token_error(uncommented) or (token, str(error))
            quoted = quote_text(invalid_text.decode(errors="replace"))
            raise type(error)(f"{file_name}, line {first_line + line_offset}: {quoted} {reason}") from None
        if not math.isnan(label):
            label_texts.setdefault(label, tokens[0].decode())
        labels.append(label)
        line_offsets.append(line_offset)
        row_sizes.append(len(row))
        row_indices = sorted(row)
        indices += row_indices
        values += map(row.__getitem__, row_indices)
    return ParsedChunk(
        np.array(labels, np.float64),
        np.array(line_offsets, np.int64),
        np.array(row_sizes, np.int64),
        np.array(indices, np.int32),
        np.array(values, np.float64),
        label_texts,
        len(lines),
    )


def _find_multi_token_error(line: bytes) -> tuple[bytes, str] | None:
    """Return the text and the reason of an error that spans whitespace."""
    if b":" not in line:
        return None
    if match := MULTI_LABEL.match(line):
        return match[1], "has multiple labels; multi-label rows are not supported"
    if match := SPACED_COLON.search(line):
        return match[0], "has whitespace next to its colon; write index:value"
    return None


def _parse_number(text: bytes) -> float:
    """Return NaN if `text` is not a number. `float` alone would accept 1_0."""
    try:
        return math.nan if b"_" in text else float(text)
    except ValueError:
        return math.nan


def _parse_label(token: bytes) -> float:
    label = _parse_number(token)
    if math.isfinite(label):
        return label
    if b":" in token:
        raise FileFormatError("is a feature, but the row must start with a label")
    raise FileFormatError("is not a valid label; a row of LIBSVM text must start with a finite number")


def _add_entry(row: dict[int, float], token: bytes) -> None:
    index_text, colon, value_text = token.partition(b":")
    if not (colon and index_text.isdigit()):
        raise FileFormatError("is not index:value with a non-negative integer index")
    index = float(index_text)  # int() raises its own error for thousands of digits
    if index > MAX_FEATURE_INDEX:
        raise TooLargeError(f"has an index above the limit of {MAX_FEATURE_INDEX:,}")
    if index in row:
        raise FileFormatError("repeats an index of its row")
    value = _parse_number(value_text)
    if not math.isfinite(value):
        raise FileFormatError("has a value that is not a finite number")
    row[int(index)] = value
