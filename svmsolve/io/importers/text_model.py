"""The text layout that LIBSVM's and LIBLINEAR's model files share: `key values` lines, and then a body."""

import math
from collections.abc import Callable, Collection
from typing import NoReturn

import numpy as np

from svmsolve.compute.arrays import Array, Floats
from svmsolve.errors import FileFormatError
from svmsolve.io.messages import quote_text

MAX_INTEGER = 2**31 - 1  # both tools store integers in a C int


class TextModel:
    """Every error names the file and a line. Line numbers start at 1."""

    def __init__(self, name: str, content: bytes, keys: Collection[str], body_marker: str) -> None:
        self.name = name
        self._lines = content.rstrip().split(b"\n")
        self._fields: dict[str, tuple[int, list[bytes]]] = {}
        for line_number, line in enumerate(self._lines, 1):
            tokens = line.split()
            if not tokens:
                continue
            key = tokens[0].decode(errors="replace")
            if tokens == [body_marker.encode()]:
                self.marker_line = line_number
                break
            if key not in keys or key in self._fields:
                self.raise_error(line_number, f"{quote_text(key)} is an unknown or repeated key")
            self._fields[key] = line_number, tokens[1:]
        else:
            self.raise_error(len(self._lines), f"the file ends before the line {body_marker!r}")
        if not content.rstrip(b" \t").endswith(b"\n"):
            self.raise_error(len(self._lines), "the line has no newline, so the file is truncated")

    def raise_error(self, line_number: int, reason: str) -> NoReturn:
        raise FileFormatError(f"{self.name}, line {line_number}: {reason}")

    def check_field(self, key: str, condition: object, reason: str) -> None:
        if not condition:
            self.raise_error(self._fields[key][0], f"{key} {reason}")

    def has_field(self, key: str) -> bool:
        return key in self._fields

    def _get_field(self, key: str) -> tuple[int, list[bytes]]:
        if key not in self._fields:
            self.raise_error(self.marker_line, f"the header ends without the key {key!r}")
        return self._fields[key]

    def read_choice(self, key: str, choices: Collection[str]) -> str:
        value = b" ".join(self._get_field(key)[1]).decode(errors="replace")
        self.check_field(
            key, value in choices, f"is {quote_text(value)}, expected one of {', '.join(choices)}"
        )
        return value

    def read_floats(self, key: str, count: int) -> Floats:
        return np.array(self.parse_numbers(*self._get_field(key), count), np.float64)

    def read_integers(self, key: str, count: int, minimum: int) -> Array:
        values = self.parse_numbers(*self._get_field(key), count, int)
        is_valid = all(minimum <= value <= MAX_INTEGER for value in values)
        self.check_field(key, is_valid, f"must be from {minimum} to {MAX_INTEGER}")
        return np.array(values, np.int64)

    def read_integer(self, key: str, minimum: int) -> int:
        return int(self.read_integers(key, 1, minimum)[0])

    def read_labels(self) -> Array:
        class_count = self.read_integer("nr_class", 2)
        labels = self.read_integers("label", class_count, -MAX_INTEGER - 1)
        self.check_field("label", len(set(labels)) == class_count, "has a repeated value")
        return labels

    def get_body(self, line_count: int, noun: str) -> list[tuple[int, bytes]]:
        """Return the body's lines with their numbers. `noun` describes the lines in an error."""
        lines = list(enumerate(self._lines[self.marker_line :], self.marker_line + 1))
        if len(lines) != line_count:
            line_number = self.marker_line + min(len(lines), line_count + 1)
            self.raise_error(line_number, f"the file has {len(lines):,} {noun}, expected {line_count:,}")
        return lines

    def parse_numbers(
        self, line_number: int, tokens: list[bytes], count: int, parse: Callable[[bytes], float] = float
    ) -> list[float]:
        if len(tokens) != count:
            self.raise_error(line_number, f"found {len(tokens):,} values, expected {count:,}")
        values = []
        for token in tokens:
            try:
                value = parse(token)
                is_valid = math.isfinite(value) and b"_" not in token
            except (ValueError, OverflowError):
                is_valid = False
            if not is_valid:
                noun = "an integer" if parse is int else "a finite number"
                self.raise_error(line_number, f"{quote_text(token.decode(errors='replace'))} is not {noun}")
            values.append(value)
        return values
