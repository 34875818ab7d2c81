"""Reads LIBSVM text: one `label index:value index:value ...` row per line."""

import codecs
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import scipy.sparse

from svmsolve.compute.arrays import Array, Floats, Matrix
from svmsolve.compute.threads import map_in_threads
from svmsolve.errors import FileFormatError, InputError, TooLargeError
from svmsolve.io.input_file import InputFile, PathOrFile, open_input
from svmsolve.io.libsvm.features import FeatureLayout
from svmsolve.io.libsvm.parser import MAX_FEATURE_INDEX, ParsedChunk, parse_chunk

MAX_TEXT_BYTES = 16 << 30  # the matrix takes one to four times the size of its text
MAX_LINE_BYTES = 1 << 28  # a longer line indicates another file format
CHUNK_BYTES = 1 << 20  # fits in cache, and is cheap to reparse if the scanner fails
CHUNKS_PER_BATCH = 16  # keeps the threads busy, and bounds the work done before an error is reported
MAX_PYTHON_PARSER_BYTES = 1 << 18  # up to this size, parsing in Python is faster than loading the scanner


@dataclass(frozen=True)
class LibsvmRows:
    matrix: Matrix  # CSR; column k is feature k
    labels: Floats
    line_numbers: Array
    label_texts: dict[float, str]  # each label as it first appears


def read_libsvm(
    file: PathOrFile, *, n_features: int | None = None, zero_based: bool = False
) -> tuple[Matrix, Floats]:
    """Read LIBSVM text, plain or compressed (gzip, bzip2, xz), from a path or a binary file object.

    Returns X, a SciPy CSR matrix, and y. Both are float64, and are rounded as by Python's `float`.
    Feature k is always column k − 1, and a feature 0 goes in the last column. With `zero_based=True`,
    feature k is column k. `n_features` sets the column count: for a test file, pass the training file's.
    """
    max_width = MAX_FEATURE_INDEX + 1
    if n_features is not None and not (
        isinstance(n_features, int | np.integer) and 0 < n_features <= max_width
    ):
        raise InputError(f"n_features must be an integer from 1 to {max_width:,}, not {n_features!r}")
    with open_input(file) as source:
        rows = read_rows(source)
    X = rows.matrix
    layout = FeatureLayout.from_matrix(X)
    min_width = X.shape[1] if zero_based else layout.width
    width = min_width if n_features is None else int(n_features)
    if width < min_width:
        raise InputError(f"{source.name} needs {min_width:,} columns, more than n_features={width}")
    if zero_based:
        X.resize(X.shape[0], width)
        return X, rows.labels
    if layout.has_zero and n_features is None:
        warnings.warn(
            f"{source.name} has a feature 0, which goes in the last column. Read related files with "
            f"n_features={width}, or read all of them with zero_based=True.",
            stacklevel=2,
        )
    return FeatureLayout(width - layout.has_zero, layout.has_zero).reorder_columns(X), rows.labels


def read_rows(source: InputFile, needs_labels: bool = True) -> LibsvmRows:
    """If `needs_labels` is False, a label that is absent or `?` is read as NaN."""
    chunks = []
    line_numbers = []
    label_texts: dict[float, str] = {}
    first_line = 1
    texts = _iter_chunks(source)
    while batch := list(islice(texts, CHUNKS_PER_BATCH)):
        for text, chunk in zip(batch, _scan_batch(batch), strict=True):
            if chunk is None or (needs_labels and np.isnan(chunk.labels).any()):
                chunk = parse_chunk(text, source.name, first_line, needs_labels)
            chunks.append(chunk)
            line_numbers.append(chunk.line_offsets + first_line)
            first_line += chunk.line_count
            for label, label_text in chunk.label_texts.items():
                label_texts.setdefault(label, label_text)
    if not any(map(len, line_numbers)):
        raise FileFormatError(f"{source.name} has no rows of data")

    def concatenate_field(field: str) -> Array:
        return np.concatenate([getattr(chunk, field) for chunk in chunks])

    values, indices, y, row_sizes = map_in_threads(
        concatenate_field, ["values", "indices", "labels", "row_sizes"]
    )
    shape = len(y), int(np.max(indices, initial=0)) + 1
    matrix = scipy.sparse.csr_matrix((values, indices, np.append(0, row_sizes.cumsum())), shape=shape)
    return LibsvmRows(matrix, y, np.concatenate(line_numbers), label_texts)


def _scan_batch(batch: list[bytes]) -> list[ParsedChunk | None]:
    if sum(map(len, batch)) <= MAX_PYTHON_PARSER_BYTES:
        return [None] * len(batch)
    from svmsolve.io.libsvm.scanner import scan_chunk  # imports numba

    return map_in_threads(scan_chunk, batch)


def _iter_chunks(source: InputFile) -> Iterator[bytes]:
    """Yield chunks of complete lines, each ending with a newline."""
    if source.head.startswith(codecs.BOM_UTF8):
        source.stream.read(len(codecs.BOM_UTF8))
    bytes_read = 0
    while text := source.stream.read(CHUNK_BYTES):
        source.check_size(bytes_read + len(text), MAX_TEXT_BYTES)
        line_end = source.stream.readline(MAX_LINE_BYTES)
        if len(line_end) == MAX_LINE_BYTES:
            raise TooLargeError(f"{source.name} has a line above the limit of {MAX_LINE_BYTES >> 20} MiB")
        text += line_end
        bytes_read += len(text)
        yield text if text.endswith(b"\n") else text + b"\n"
