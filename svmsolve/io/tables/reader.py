"""Reads a file in any table format into a `Table`."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

import pyarrow as pa

from svmsolve.errors import FileFormatError, InputError
from svmsolve.io.input_file import InputFile
from svmsolve.io.tables.delimited import BLOCK_BYTES, TableOptions, read_delimited
from svmsolve.io.tables.table import Table

MAX_TABLE_BYTES = 1 << 30  # the file is held in memory while it is parsed
SPOOL_BYTES = 1 << 26  # a longer stream is spooled to disk until its size is known
ZIP_NAME_OFFSET = 30  # of the first member's name
UNSUPPORTED_FORMATS = {b"PK\x03\x04": "a workbook or a zip archive", b"\xd0\xcf\x11\xe0": "an Excel workbook"}
ARFF_START = re.compile(rb"(\s|%[^\r\n]*)*+@relation\s", re.IGNORECASE)


def read_table(source: InputFile, options: TableOptions) -> Table:
    if options.decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {options.decimal!r}")
    if source.head.startswith(b"model.json", ZIP_NAME_OFFSET) and source.head.startswith(b"PK"):
        raise FileFormatError(f"{source.name} is a model file; pass a data file instead")
    for signature, description in UNSUPPORTED_FORMATS.items():
        if source.head.startswith(signature):
            raise FileFormatError(f"{source.name} is {description}; save the table as CSV")
    with _open_seekable(source) as file:
        if source.head.startswith(b"PAR1") and b"\0" in source.head:
            from svmsolve.io.tables.parquet import read_parquet

            table = read_parquet(file, source.name, options.select_text_columns)
        elif ARFF_START.match(source.head.removeprefix(codecs.BOM_UTF8)):
            from svmsolve.io.tables.arff import read_arff

            table = read_arff(file, source.name)
        else:
            table = read_delimited(file, source.name, options)
    pa.default_memory_pool().release_unused()  # otherwise it would keep the parser's memory during the solve
    if len(table.line_numbers) == 0 or not table.columns:
        raise FileFormatError(f"{source.name} has no rows of data")
    return table


@contextmanager
def _open_seekable(source: InputFile) -> Iterator[IO[bytes]]:
    """Check the size limit, and yield the content as a seekable file."""
    source.check_size(0, MAX_TABLE_BYTES)
    if source.is_plain_file:
        yield source.stream
        return
    with SpooledTemporaryFile(SPOOL_BYTES) as copy:
        while block := source.stream.read(BLOCK_BYTES):
            source.check_size(copy.tell() + len(block), MAX_TABLE_BYTES)
            copy.write(block)
        copy.seek(0)
        yield copy
