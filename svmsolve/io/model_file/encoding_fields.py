"""Converts a column encoding to and from the JSON of a model file."""

import math
from typing import Any

from svmsolve.io.column_encoding import NO_FEATURE, Category, ColumnEncoding, NumericInput, OneHotInput
from svmsolve.io.model_file.archive import check_content
from svmsolve.problem import checks

NAN_CATEGORY = {"number": "nan"}  # distinct from the text "nan"


def encode_encoding(encoding: ColumnEncoding) -> dict[str, Any]:
    return {
        "input_count": encoding.input_count,
        "input_names": encoding.input_names,
        "columns": [_encode_column(column) for column in encoding.columns],
    }


def decode_encoding(fields: dict[str, Any], width: int) -> ColumnEncoding:
    input_count = checks.validate_integer("input_count", fields["input_count"])
    names = None if fields["input_names"] is None else tuple(map(str, fields["input_names"]))
    has_valid_names = names is None or len(names) == len(set(names)) == input_count
    check_content(has_valid_names, "expected one unique name in input_names per input column")
    encoding = ColumnEncoding(input_count, names, tuple(map(_decode_column, fields["columns"])))
    check_content(all(column.source < input_count for column in encoding.columns), "a source is out of range")
    check_content(encoding.width == width, f"encoding has {encoding.width} features, expected {width}")
    return encoding


def _encode_column(column: NumericInput | OneHotInput) -> dict[str, Any]:
    if isinstance(column, NumericInput):
        return column._asdict()
    categories = [NAN_CATEGORY if value != value else value for value in column.categories]
    return column._asdict() | {"categories": categories}


def _decode_column(fields: dict[str, Any]) -> NumericInput | OneHotInput:
    source = checks.validate_integer("source", fields["source"], 0)
    if "categories" not in fields:
        fill = None if fields["fill"] is None else checks.validate_number("fill", fields["fill"])
        if fields["missing_value"] == "nan":
            return NumericInput(source, fill)
        return NumericInput(source, fill, checks.validate_number("missing_value", fields["missing_value"]))
    width = checks.validate_integer("width", fields["width"])

    def validate_code(code: Any) -> int:
        check_content(type(code) is int and NO_FEATURE <= code < width, f"the code {code!r} is out of range")
        return int(code)

    categories = tuple(map(_decode_category, fields["categories"]))
    codes = tuple(map(validate_code, fields["codes"]))
    check_content(
        len(set(categories)) == len(categories) == len(codes), "expected one code per unique category"
    )
    unknown_code = None if fields["unknown_code"] is None else validate_code(fields["unknown_code"])
    return OneHotInput(source, categories, codes, width, unknown_code)


def _decode_category(value: Any) -> Category:
    check_content(value == NAN_CATEGORY or not isinstance(value, dict | list), "a category is not a scalar")
    return math.nan if value == NAN_CATEGORY else value
