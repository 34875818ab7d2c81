"""A `Runtime` on NumPy arrays. It compiles the CUDA sources for the CPU, with emulator.h."""

import ctypes
import re
import subprocess
import threading
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from svmsolve.compute.cuda.runtime import Runtime

HEADER = Path(__file__).with_name("emulator.h")
COMPILE_LOCK = threading.Lock()


@cache
def compile_source(source, macros):
    names = re.findall(r"__global__ void __launch_bounds__\(.*?\)\s+(\w+)", source.read_text())
    code = f'#include "{HEADER}"\n#include "{source}"\n' + "".join(
        f"EXPORT_KERNEL({name})\n" for name in names
    )
    with TemporaryDirectory() as directory:
        library = Path(directory) / "kernels.so"
        options = ["-std=c++17", "-O2", "-w", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-gnu-unique"]
        options += ["-fno-strict-aliasing", "-fcf-protection=none"]
        options += [f"-D{name}={value}" for name, value in macros]
        subprocess.run(["g++", *options, "-xc++", "-", "-o", library], input=code, text=True, check=True)
        return ctypes.PyDLL(library)  # which holds the GIL, so that one kernel runs at a time


class EmulatedRuntime(Runtime):
    def __init__(self, compute_capability=75):
        self.xp = np
        self.compute_capability = compute_capability
        self.multiprocessor_count = 4
        self.free_bytes = 2**32
        self.launch_counts = Counter()

    def load_function(self, source, name, **macros):
        with COMPILE_LOCK:
            return partial(self._launch_kernel, compile_source(source, tuple(macros.items())), name)

    def _launch_kernel(self, library, name, grid, block, arguments):
        values, type_codes = [], ""
        for argument in arguments:  # as in CuPy, a Python number becomes a 64-bit value
            value = np.asarray(argument)
            assert value.flags.c_contiguous
            is_pointer = isinstance(argument, np.ndarray)
            type_codes += value.dtype.char.upper() if is_pointer else value.dtype.char
            values.append(np.array(value.ctypes.data, np.uintp) if is_pointer else value)
        addresses = np.array([value.ctypes.data for value in values], np.uintp)
        sizes = np.array([*(*grid, 1)[:2], *block], np.uint32)
        assert sizes.all()
        launch = getattr(library, f"launch_{name}")
        launch.restype = ctypes.c_bool
        assert launch(sizes.ctypes, addresses.ctypes, type_codes.encode()), (
            f"{name} does not take {type_codes}"
        )
        self.launch_counts[name] += 1

    def activate(self):
        return nullcontext()

    def synchronize(self):
        pass

    def to_device(self, array):
        return np.array(array, order="C")

    def to_host(self, array):
        return array.copy()

    def get_free_bytes(self):
        return self.free_bytes
