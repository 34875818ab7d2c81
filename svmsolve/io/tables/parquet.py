"""Reads one Parquet file."""

from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from svmsolve.errors import FileFormatError
from svmsolve.io.messages import quote_text
from svmsolve.io.tables.delimited import to_arrow_file
from svmsolve.io.tables.table import (
    Table,
    TextCells,
    TextSelector,
    check_shape,
    convert_arrow_column,
    normalize_names,
)


def read_parquet(file: IO[bytes], file_name: str, select_text_columns: TextSelector) -> Table:
    try:
        parquet = pq.ParquetFile(to_arrow_file(file))
        check_shape(file_name, parquet.metadata.num_rows, parquet.metadata.num_columns)
        data = parquet.read()
        if not data:
            raise FileFormatError(f"{file_name} has no rows of data")
        index = get_index_columns(data.schema)
        data = data.rename_columns(normalize_names(data.column_names, file_name))
        names, notes = select_readable_columns(data.schema)
        text_names = set(select_text_columns([name for name in names if name not in index]))
        text_names |= index.intersection(select_text_columns(names))
        columns = {
            name: TextCells.from_arrow(data[name]) if name in text_names else convert_arrow_column(data[name])
            for name in names
        }
    except pa.ArrowException as error:
        if isinstance(error, MemoryError):
            raise
        raise FileFormatError(f"cannot read {file_name} as Parquet: {str(error).splitlines()[0]}") from error
    row_numbers = np.arange(1, data.num_rows + 1)
    return Table(file_name, columns, row_numbers, "row", index_columns=index, notes=notes, is_typed=True)


def get_index_columns(schema: Any) -> frozenset[str]:
    """Return the columns in which pandas stored a data frame's index."""
    entries = (schema.pandas_metadata or {}).get("index_columns", [])
    return frozenset(entry for entry in entries if isinstance(entry, str))  # a RangeIndex has no column


def select_readable_columns(schema: Any) -> tuple[list[str], list[str]]:
    """Return the names of the numeric and text columns, and a note for each other column."""
    skipped = [field.name for field in schema if _is_nested_or_binary(field.type)]
    notes = [f"Skipped {quote_text(name)}: its type is nested or binary." for name in skipped]
    return [name for name in schema.names if name not in skipped], notes


def _is_nested_or_binary(arrow_type: Any) -> bool:
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)  # of an extension type, such as UUID
    return pa.types.is_nested(arrow_type) or "binary" in str(arrow_type)
