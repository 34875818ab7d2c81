"""Reads Weka's ARFF format with liac-arff, which lacks date attributes and trailing comments."""

import re
from collections.abc import Iterator
from typing import IO, Any

import arff
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svmsolve.errors import FileFormatError
from svmsolve.io.tables.table import Table, check_shape, convert_arrow_column

QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
COMMENT = re.compile(rf"({QUOTED})|(?:^|\s)%.*")
SEPARATOR = re.compile(rf"({QUOTED})|\s*,\s*(?=.)|\t\s*")
DATE_OR_INTEGER = re.compile(rf"(@attribute\s+(?:{QUOTED}|\S+))\s+(?:integer|(date)\s*(.*))$", re.IGNORECASE)
JAVA_FIELD = re.compile(r"yyyy|yy|MMM|MM?|dd?|HH?|mm|ss|'")
STRPTIME_FIELDS = {"yyyy": "%Y", "yy": "%y", "MMM": "%b", "mm": "%M", "ss": "%S", "'": ""}
STRPTIME_FIELDS |= {"MM": "%m", "M": "%m", "dd": "%d", "d": "%d", "HH": "%H", "H": "%H"}
TIME_UNITS = {"%S": "s", "%M": "m", "%H": "h", "%d": "D"}


def read_arff(file: IO[bytes], file_name: str) -> Table:
    check_shape(file_name, sum(line.count(b",") + 1 for line in file), 1)
    file.seek(0)
    date_formats: dict[int, str] = {}  # by attribute index
    line_numbers: list[int] = []

    def rewrite_lines() -> Iterator[str]:
        attribute_count = 0
        for line_number, raw_line in enumerate(file.read().splitlines(), 1):
            line = COMMENT.sub(r"\1", raw_line.decode("utf-8-sig")).strip()
            if match := DATE_OR_INTEGER.match(line):  # liac-arff would truncate an integer's fraction
                line = f"{match[1]} {'string' if match[2] else 'numeric'}"
                if match[2]:
                    date_formats[attribute_count] = match[3][1:-1] if match[3][:1] in "'\"" else match[3]
            if line.startswith("@"):
                attribute_count += line.lower().startswith("@attribute")
                line = line.replace("\t", " ")
            elif line:
                line_numbers.append(line_number)
                line = SEPARATOR.sub(lambda part: part[1] or ",", line).removesuffix(",")
            yield line

    try:
        parsed = arff.load(rewrite_lines(), return_type=arff.DENSE_GEN)
        rows = []
        for row in parsed["data"]:
            rows.append(row)
            check_shape(file_name, len(rows), len(row))  # a sparse row has more cells than commas
        columns = {}
        for index, (column, dtype) in enumerate(parsed["attributes"]):
            values = pa.array(
                [row[index] for row in rows], pa.float64() if dtype in ("NUMERIC", "REAL") else None
            )
            if index in date_formats:
                values = _convert_dates(values, date_formats[index] or "yyyy-MM-dd'T'HH:mm:ss")
            columns[column] = convert_arrow_column(values)
    except UnicodeDecodeError:
        raise FileFormatError(f"cannot read {file_name} as ARFF: invalid UTF-8; save it as UTF-8") from None
    except pa.ArrowInvalid as error:
        raise FileFormatError(
            f"cannot read {file_name} as ARFF: a date does not match its format: {error}"
        ) from None
    except arff.ArffException as error:
        error.line = line_numbers[-1] if line_numbers else error.line
        raise FileFormatError(f"cannot read {file_name} as ARFF: {error}") from None
    nominal = frozenset(column for column, dtype in parsed["attributes"] if isinstance(dtype, list))
    return Table(
        file_name, columns, np.array(line_numbers, np.int64), categorical_columns=nominal, is_typed=True
    )


def _convert_dates(values: Any, java_format: str) -> Any:
    """Convert to ISO 8601 text, at the resolution of the format."""
    pattern = JAVA_FIELD.sub(lambda field: STRPTIME_FIELDS[field[0]], java_format)
    unit = next((unit for field, unit in TIME_UNITS.items() if field in pattern), "M")
    times = np.asarray(pc.strptime(values, pattern, "s")).astype(f"datetime64[{unit}]")
    return pa.array(times.astype(str), mask=np.isnat(times))
