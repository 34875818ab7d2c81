"""Safe output: atomic writes that never overwrite an input, strict JSON, and CSV without formulas."""

import csv
import math
import os
import re
import secrets
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import IO, Any, NoReturn

from svmsolve.errors import InputError

type PathName = str | os.PathLike[str]

STANDARD_INPUT = "-"  # as an input path
# By default these terminate the process without cleanup. Windows has no SIGHUP.
TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
SIGNED_NUMBER = re.compile(r"[-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
FORMULA_START = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠]")
# A spreadsheet that splits at semicolons or tabs starts a new cell after one, even inside quotes.
EMBEDDED_FORMULA = re.compile(r"""(?<=[;\t\r\n])(?=[ "]*[-+=@＝＋－＠])""")


@contextmanager
def open_atomic(file: PathName, *, text: bool = False) -> Iterator[IO[Any]]:
    """Open a stream whose content replaces `file` if the block exits without an exception."""
    options: dict[str, Any] = {"mode": "w", "encoding": "utf-8", "newline": ""} if text else {"mode": "wb"}
    try:
        if _is_device(Path(file)):
            with Path(file).open(**options) as stream:
                yield stream
            return
        target = Path(file).resolve()  # preserves a symbolic link
        temporary_path = target.with_name(f".svmsolve-{secrets.token_hex(8)}.tmp")
        with _unwind_on_signals():
            try:
                temporary_path.touch(exist_ok=False)
                with temporary_path.open(**options) as stream:
                    if target.exists():
                        shutil.copymode(target, temporary_path)
                    yield stream
                    stream.flush()
                    os.fsync(stream.fileno())
                temporary_path.replace(target)
            finally:
                temporary_path.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(file)) from None  # hides the temporary path


@contextmanager
def _unwind_on_signals() -> Iterator[None]:
    """Run the block's cleanup before an unhandled termination signal takes effect."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread can set handlers
        yield
        return
    received = []

    def handle_signal(signal_number: int, _frame: FrameType | None) -> NoReturn:
        received.append(signal_number)
        raise SystemExit

    unhandled = [number for number in TERMINATION_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in unhandled:
            signal.signal(number, handle_signal)
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def check_outputs(outputs: Iterable[PathName | None], inputs: Iterable[PathName | None]) -> None:
    """Reject, before any work is done, an output path that is unwritable or would overwrite data."""
    input_names = [file for file in inputs if file is not None]
    if input_names.count(STANDARD_INPUT) > 1:
        raise InputError("standard input can be read only once; pass - for one file, and a path for the rest")
    # The shell may have redirected a file to standard input.
    input_paths = [Path("/dev/stdin" if file == STANDARD_INPUT else file) for file in input_names]
    sources = [path for path in input_paths if path.exists()]
    targets: set[Path] = set()
    for path in (Path(file) for file in outputs if file is not None and not _is_device(Path(file))):
        target = path.resolve()
        if any(target.exists() and target.samefile(source) for source in sources):
            raise InputError(f"cannot write {path}: it is an input of this command; choose another path")
        if any(target.is_relative_to(source.resolve()) for source in sources):
            raise InputError(f"cannot write {path}: it is inside the input directory; choose another path")
        if target in targets:
            raise InputError(f"cannot write {path}: two outputs have that path")
        if target.is_dir():
            raise InputError(f"cannot write {path}: it is a directory")
        if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
            raise InputError(f"cannot write {path}: its directory is missing or read-only")
        targets.add(target)


def _is_device(path: Path) -> bool:
    """Whether `path` is a pipe or a device such as /dev/stdout, which must be written in place."""
    return path.exists() and not path.is_file() and not path.is_dir()


def to_strict_json(value: Any) -> Any:
    """Replace infinity and NaN, which JSON lacks, with strings that `float` parses."""
    if isinstance(value, dict):
        return {key: to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_csv(stream: IO[str], header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write to a stream opened with newline="". Text that a spreadsheet would evaluate is prefixed with '."""
    csv.writer(stream).writerows(map(_escape_formula, row) for row in chain([header], rows))


def _escape_formula(cell: object) -> object:
    if not isinstance(cell, str) or SIGNED_NUMBER.fullmatch(cell):
        return cell
    return ("'" if FORMULA_START.match(cell) else "") + EMBEDDED_FORMULA.sub("'", cell)
