"""The model file's container: an uncompressed ZIP archive of one JSON object and some NumPy arrays."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from svmsolve.compute.arrays import Array, Floats
from svmsolve.errors import FileFormatError
from svmsolve.io.output import to_strict_json

FORMAT = "svmsolve-model"
VERSION = 3
BASE_VERSION = 2  # written unless the model needs a later version
HEADER_NAME = "model.json"
ZIP_NAME_OFFSET = 30  # of the first member's name, which identifies a model file even if it is truncated


def write_archive(stream: IO[bytes], header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        fields = to_strict_json({"format": FORMAT, "version": BASE_VERSION, **header})
        archive.writestr(zipfile.ZipInfo(HEADER_NAME), json.dumps(fields))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.ascontiguousarray(array), (1, 0), allow_pickle=False)


def check_content(condition: Any, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


class Archive:
    """Reads members. None can use more memory than its size in the file."""

    def __init__(self, members: zipfile.ZipFile, file_size: int) -> None:
        self._members = members
        self._file_size = file_size
        self.header: dict[str, Any] = json.loads(self._read_member(HEADER_NAME))

    def has_array(self, name: str) -> bool:
        return f"{name}.npy" in self._members.namelist()

    def read_array(self, name: str, kinds: str, *shape: int | None, allow_inf: bool = False) -> Array:
        """Read an array whose `dtype.kind` is in `kinds`. None in `shape` allows any length."""
        content = self._read_member(f"{name}.npy")
        stream = io.BytesIO(content)
        check_content(npy.read_magic(stream) == (1, 0), f"{name} is not in version 1.0 of NumPy's format")
        actual_shape, is_fortran_order, dtype = npy.read_array_header_1_0(stream)
        check_content(
            dtype.kind in kinds and not is_fortran_order, f"{name} has an unexpected dtype or memory order"
        )
        is_valid = len(actual_shape) == len(shape) and all(
            n in (None, m) for n, m in zip(shape, actual_shape, strict=True)
        )
        check_content(is_valid, f"{name} has shape {actual_shape}, expected {shape}")
        array: Array = np.frombuffer(content, dtype, offset=stream.tell()).reshape(actual_shape)
        if dtype.kind == "f":
            check_content(
                (~np.isnan(array) if allow_inf else np.isfinite(array)).all(), f"{name} is not finite"
            )
        return array.astype(dtype.newbyteorder("="))

    def read_floats(self, name: str, *shape: int, allow_inf: bool = False) -> Floats:
        return self.read_array(name, "f", *shape, allow_inf=allow_inf).astype(np.float64, copy=False)

    def _read_member(self, name: str) -> bytes:
        info = self._members.getinfo(name)
        is_stored = info.compress_type == zipfile.ZIP_STORED and info.compress_size <= self._file_size
        check_content(is_stored, f"{name} is compressed or larger than the archive")
        return self._members.read(info)


@contextmanager
def open_archive(stream: IO[bytes], name: str) -> Iterator[Archive]:
    """Any exception in the block is reported as a corrupt file."""
    start = stream.read(ZIP_NAME_OFFSET + len(HEADER_NAME))
    has_signature = start.startswith(b"PK") and start.endswith(HEADER_NAME.encode())
    format_error = FileFormatError(f"{name} is not an svmsolve model file")
    if not zipfile.is_zipfile(stream):
        raise (
            FileFormatError(f"{name} is truncated: the end of the model is missing")
            if has_signature
            else format_error
        )
    try:
        file_size = stream.seek(0, io.SEEK_END)
        with zipfile.ZipFile(stream) as members:
            archive = Archive(members, file_size) if HEADER_NAME in members.namelist() else None
            if archive is None or archive.header.get("format") != FORMAT:
                raise format_error
            if archive.header["version"] > VERSION:
                raise FileFormatError(
                    f"{name} has format version {archive.header['version']}, but this "
                    f"svmsolve reads up to version {VERSION}; upgrade svmsolve"
                )
            yield archive
    except FileFormatError:
        raise
    except Exception as error:  # zipfile, json and NumPy's header parser raise many exception types
        reason = f"{error.args[0]} (missing or unknown)" if isinstance(error, KeyError) else error
        raise FileFormatError(f"{name} is corrupt: {reason}") from error
