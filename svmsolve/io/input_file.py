"""Opens a plain or compressed data file, and converts read failures to one-line errors."""

import bz2
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from svmsolve.errors import FileFormatError, InputError, TooLargeError

type PathOrFile = str | os.PathLike[str] | IO[bytes]

HEAD_BYTES = 1 << 16  # enough lines to detect the format
DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


@dataclass(frozen=True)
class InputFile:
    name: str
    stream: IO[bytes]
    head: bytes  # the start of `stream`, not yet consumed
    stored_bytes: int  # 0 if unknown
    is_plain_file: bool  # on disk and uncompressed, so it is cheap to reread

    def check_size(self, bytes_read: int, max_bytes: int) -> None:
        if max(bytes_read, self.stored_bytes) > max_bytes:
            raise TooLargeError(f"{self.name} exceeds the size limit of {max_bytes / 2**30:g} GiB")


@contextmanager
def open_input(file: PathOrFile) -> Iterator[InputFile]:
    """Open a path, or wrap a binary file object without closing it. Never seeks, so pipes work."""
    if not isinstance(file, str | os.PathLike) and not hasattr(file, "readinto"):
        raise InputError(f"file must be a path or a file opened in binary mode, not {type(file).__name__}")
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else str(getattr(file, "name", "the file"))
    try:
        with ExitStack() as stack:
            raw: Any = file
            stored_bytes = 0
            if isinstance(file, str | os.PathLike):
                raw = stack.enter_context(Path(file).open("rb"))
                stored_bytes = os.fstat(raw.fileno()).st_size
            stream = io.BufferedReader(raw, HEAD_BYTES)
            stack.callback(stream.detach)  # otherwise it would close the caller's file
            is_plain_file = stored_bytes > 0 and raw.seekable()
            for signature, decompress in DECOMPRESSORS.items():
                if stream.peek().startswith(signature):
                    stream = stack.enter_context(io.BufferedReader(decompress(stream), HEAD_BYTES))
                    is_plain_file = False
                    break
            yield InputFile(name, stream, stream.peek(), stored_bytes, is_plain_file)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise FileFormatError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
