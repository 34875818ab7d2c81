"""Compiled code is reused between processes, and invalidated when its sources change."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import svmsolve
from svmsolve.compute.instruction_sets import (
    AVX2_LEVEL,
    AVX512_LEVEL,
    get_native_target,
    list_supported_levels,
)

LOOP_SOURCE = """
from svmsolve.compute.jit import compiled
from svmsolve.compute import middle as aliased

@compiled
def loop(x):
    return aliased.scale_value(x)
"""
MIDDLE_SOURCE = """
from svmsolve.compute.jit import inlined
from svmsolve.compute.factor import (
    FACTOR,
)

@inlined
def scale_value(x):
    return FACTOR * x
"""
BUILD_IMPORT = "from svmsolve.compute.precompile import build_wheel_code"
RUN_SCRIPT = "from svmsolve.compute.loop import loop; print(loop(7), sum(loop.stats.cache_hits.values()))"


@pytest.fixture
def compute_directory(tmp_path):
    """A copy of the package, with a loop that imports a constant through an intermediate module."""
    ignore = shutil.ignore_patterns("__pycache__")
    compute = (
        shutil.copytree(Path(svmsolve.__file__).parent, tmp_path / "svmsolve", ignore=ignore) / "compute"
    )
    for name, source in {"loop": LOOP_SOURCE, "middle": MIDDLE_SOURCE, "factor": "FACTOR = 2"}.items():
        (compute / f"{name}.py").write_text(source)
    return compute


def run_script(compute_directory, setup="", script=RUN_SCRIPT, stderr=subprocess.PIPE):
    root = compute_directory.parents[1]
    environment = os.environ | {"PYTHONPATH": str(root), "NUMBA_CACHE_DIR": str(root / "cache")}
    command = [sys.executable, "-B", "-c", setup + script]
    child = subprocess.run(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True
    )
    assert child.returncode == 0, child.stderr
    return tuple(map(int, child.stdout.split()))


@pytest.mark.extended
def test_cache_hit_does_not_import_numba_numpy_support(compute_directory):
    check = "import atexit, sys; atexit.register(lambda: print(int('numba.np.linalg' in sys.modules))); "
    assert run_script(compute_directory, check) == (14, 0, 1)
    assert run_script(compute_directory, check) == (14, 1, 0)


@pytest.mark.extended
def test_change_in_imported_file_invalidates_cache(compute_directory):
    assert run_script(compute_directory) == (14, 0)
    assert run_script(compute_directory) == (14, 1)
    (compute_directory / "factor.py").write_text("FACTOR = 3")
    assert run_script(compute_directory) == (21, 0)


METHOD_LOOP_SOURCE = """
from svmsolve.compute.jit import compiled, jitable_method

@jitable_method
def scale_value(self, x):
    return self.scale_value(x)

@compiled
def run(records, x):
    return scale_value(records[0], x)
"""
RECORD_SOURCE = """
from typing import NamedTuple

class Record(NamedTuple):
    unused: int

    def scale_value(self, x):
        return 2 * x
"""


@pytest.mark.extended
def test_change_in_argument_method_invalidates_cache(compute_directory):
    (compute_directory / "method_loop.py").write_text(METHOD_LOOP_SOURCE)
    script = (
        "from svmsolve.compute.method_loop import run; from svmsolve.compute.record import Record; "
        "print(run((Record(0), 1.0), 7), sum(run.stats.cache_hits.values()))"
    )
    (compute_directory / "record.py").write_text(RECORD_SOURCE)
    assert run_script(compute_directory, script=script) == (14, 0)
    assert run_script(compute_directory, script=script) == (14, 1)
    (compute_directory / "record.py").write_text(RECORD_SOURCE.replace("2 * x", "3 * x"))
    assert run_script(compute_directory, script=script) == (21, 0)


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.extended
def test_unwritable_cache_is_ignored(compute_directory):
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); "
    assert run_script(compute_directory, full_disk) == (14, 0)
    assert run_script(compute_directory) == (14, 0)


@pytest.mark.extended
def test_signatures_use_separate_cache_files(compute_directory):
    def read_cache_files():
        return {file: file.read_bytes() for file in compute_directory.parents[1].glob("cache/**/loop.*.nbc")}

    run_script(compute_directory)
    integer_files = read_cache_files()
    run_script(compute_directory, "from svmsolve.compute.loop import loop; loop(0.5); ")
    assert integer_files
    assert integer_files.items() < read_cache_files().items()


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
@pytest.mark.extended
def test_corrupt_cache_file_is_regenerated(compute_directory, kept_fraction):
    run_script(compute_directory)
    [file] = compute_directory.parents[1].glob("cache/**/loop.*.nbc")
    os.truncate(file, int(kept_fraction * file.stat().st_size))
    assert run_script(compute_directory) == (14, 0)
    assert run_script(compute_directory) == (14, 1)


def test_disabled_jit_raises_unsupported_error():
    command = [sys.executable, "-c", "from svmsolve import solve"]
    child = subprocess.run(
        command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True, text=True
    )
    assert "UnsupportedError: NUMBA_DISABLE_JIT is set" in child.stderr


def test_concurrent_processes_compile_once(compute_directory):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run_script, [compute_directory] * 3))
    assert sorted(results) == [(14, 0), (14, 1), (14, 1)]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.extended
def test_terminal_shows_one_notice_only_when_compiling(compute_directory):
    def count_notices():
        controller, terminal = os.openpty()
        run_script(compute_directory, script=RUN_SCRIPT + "; loop(0.5)", stderr=terminal)
        os.write(terminal, b"end")
        return os.read(controller, 4096).count(b"svmsolve precompile")

    assert count_notices() == 1
    assert count_notices() == 0


@pytest.fixture
def listed_directory(compute_directory):
    """The same copy, in which signatures.json lists only the test's loop."""
    signatures = {"svmsolve.compute.loop:loop": [["int64"]], "types": {}}
    (compute_directory / "signatures.json").write_text(json.dumps(signatures))
    return compute_directory


@pytest.mark.extended
def test_precompile_fills_the_cache_once(listed_directory):
    script = "import svmsolve; print(svmsolve.precompile_solvers(), svmsolve.precompile_solvers())"
    assert run_script(listed_directory, script=script) == (1, 0)
    assert run_script(listed_directory) == (14, 1)


@pytest.mark.skipif(AVX2_LEVEL not in list_supported_levels(), reason="needs x86-64 with AVX2")
def test_shipped_code_needs_its_processor_and_its_sources(listed_directory):
    def build_level(level):
        run_script(listed_directory, script=f"{BUILD_IMPORT}; build_wheel_code([{level!r}])")

    def run_without(feature):
        features = get_native_target()[2].replace(f"+{feature},", f"-{feature},")
        shutil.rmtree(listed_directory.parents[1] / "cache", ignore_errors=True)
        return run_script(listed_directory, f"import os; os.environ['NUMBA_CPU_FEATURES'] = {features!r}; ")

    build_level(AVX512_LEVEL)
    assert run_without("avx512vl") == (14, 0)
    build_level(AVX2_LEVEL)
    assert run_without("avx512vl") == (14, 1)
    assert run_without("fma") == (14, 0)
    (listed_directory / "factor.py").write_text("FACTOR = 3")
    assert run_without("avx512vl") == (21, 0)
