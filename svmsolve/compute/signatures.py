"""The signatures that are compiled ahead of time, and their text form in signatures.json.

`make signatures` writes that file, from the loops that the documented calls use. It maps each loop's name to
a list of signatures. A type is one of:

    "float64"                          a scalar, or "none"
    "float64[2C]", "int32[1C,const]"   an array: dimensions, layout, and whether it is read-only
    ["int64", "int64"]                 a tuple
    "QPTerms#0"                        a named tuple or a record dtype, defined under the key "types"
"""

import json
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype

from svmsolve.compute.code_cache import Signature

SIGNATURES_FILE = Path(__file__).with_name("signatures.json")
ARRAY_PATTERN = re.compile(r"(?P<dtype>.+)\[(?P<ndim>\d)(?P<layout>[ACF])(?P<readonly>,const)?\]")
RECORD = "record"


def read_signatures() -> list[tuple[str, Signature]]:
    """Each loop's name, as `jit.get_dispatcher` takes it, with each of its signatures."""
    document = json.loads(SIGNATURES_FILE.read_text(encoding="utf-8"))
    definitions = document.pop("types")

    def parse_type(text: Any) -> Any:
        if isinstance(text, list):
            return types.Tuple([*map(parse_type, text)])
        if match := ARRAY_PATTERN.fullmatch(text):
            return types.Array(
                parse_type(match["dtype"]), int(match["ndim"]), match["layout"], bool(match["readonly"])
            )
        if text not in definitions:
            return getattr(types, text)
        module, *fields = definitions[text]
        if module == RECORD:
            is_aligned, *fields = fields
            return numba.from_dtype(np.dtype([*map(tuple, fields)], align=is_aligned))
        named_tuple = getattr(import_module(module), text.partition("#")[0])
        return types.BaseTuple.from_types([*map(parse_type, fields)], named_tuple)

    return [
        (name, tuple(map(parse_type, signature)))
        for name, signatures in document.items()
        for signature in signatures
    ]


def write_signatures(signatures_by_loop: dict[str, list[Signature]]) -> None:
    names: dict[Any, str] = {}
    definitions: dict[str, list[Any]] = {}

    def define_type(numba_type: Any, name: str, definition: list[Any]) -> str:
        if numba_type not in names:
            names[numba_type] = f"{name}#{sum(key.startswith(f'{name}#') for key in definitions)}"
            definitions[names[numba_type]] = definition
        return names[numba_type]

    def format_type(numba_type: Any) -> Any:
        if isinstance(numba_type, types.Array):
            flags = f"{numba_type.ndim}{numba_type.layout}{'' if numba_type.mutable else ',const'}"
            return f"{format_type(numba_type.dtype)}[{flags}]"
        if isinstance(numba_type, types.Record):
            fields = [field for field in as_dtype(numba_type).descr if field[0]]  # padding has no name
            return define_type(numba_type, RECORD, [RECORD, numba_type.aligned, *fields])
        if isinstance(numba_type, types.BaseNamedTuple):
            cls = numba_type.instance_class
            return define_type(numba_type, cls.__name__, [cls.__module__, *map(format_type, numba_type)])
        return [*map(format_type, numba_type)] if isinstance(numba_type, types.BaseTuple) else str(numba_type)

    def format_section(name: str, lines: list[str], brackets: str) -> str:
        """One entry per line, which keeps diffs readable."""
        return f'"{name}": {brackets[0]}\n  ' + ",\n  ".join(lines) + f"\n{brackets[1]}"

    sections = [
        format_section(name, [json.dumps([*map(format_type, each)]) for each in sorted(found, key=str)], "[]")
        for name, found in sorted(signatures_by_loop.items())
    ]
    lines = [f'"{name}": {json.dumps(definition)}' for name, definition in sorted(definitions.items())]
    text = ",\n".join([*sections, format_section("types", lines, "{}")])
    SIGNATURES_FILE.write_text(f"{{\n{text}\n}}\n", encoding="utf-8")
