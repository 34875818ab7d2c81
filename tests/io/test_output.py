"""Atomic writes: a failure leaves the old file, and no temporary file."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from svmsolve.io.output import open_atomic

SIGNAL_DURING_WRITE = """
import signal, sys
from svmsolve.io.output import open_atomic

with open_atomic("m.model") as stream, open_atomic("m.model.range"):
    stream.write(b"new")
    signal.raise_signal(int(sys.argv[1]))
"""


@pytest.fixture(autouse=True)
def assert_only_old_file_remains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.model").write_text("old")
    yield
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"m.model": "old"}


def test_write_error_names_file_and_cause():
    cause = os.strerror(errno.ENOSPC)
    with pytest.raises(OSError, match=f"{cause}: 'm.model'$"), open_atomic("m.model"):
        raise OSError(errno.ENOSPC, cause)
    with pytest.raises(FileNotFoundError, match=r"'absent/m\.model'$"), open_atomic("absent/m.model"):
        pass
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.skipif(sys.platform == "win32", reason="Windows terminates a process without a signal")
def test_sigterm_terminates_process_after_cleanup():
    process = subprocess.run(
        [sys.executable, "-c", SIGNAL_DURING_WRITE, str(int(signal.SIGTERM))], check=False
    )
    assert process.returncode == -signal.SIGTERM
