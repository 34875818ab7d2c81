"""signatures.json lists the loops of the documented calls, in a form that can be compiled."""

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from svmsolve.compute import signatures
from svmsolve.compute.jit import get_dispatcher


@pytest.mark.extended
def test_documented_calls_use_only_listed_signatures():
    script = Path(__file__).with_name("documented_calls.py")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_signatures_round_trip_and_match_their_loops(tmp_path, monkeypatch):
    expected_text = signatures.SIGNATURES_FILE.read_text(encoding="utf-8")
    signatures_by_loop = defaultdict(list)
    for name, signature in signatures.read_signatures():
        assert len(signature) == get_dispatcher(name).py_func.__code__.co_argcount
        signatures_by_loop[name].append(signature)
    monkeypatch.setattr(signatures, "SIGNATURES_FILE", tmp_path / "signatures.json")
    signatures.write_signatures(signatures_by_loop)
    assert signatures.SIGNATURES_FILE.read_text(encoding="utf-8") == expected_text
