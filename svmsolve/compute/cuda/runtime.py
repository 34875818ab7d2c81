"""The boundary with CuPy: device arrays, CUDA kernels, streams and memory.

All other device code goes through a `Runtime`, so the tests can run it on NumPy arrays.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from svmsolve.compute.arrays import Array
from svmsolve.compute.threads import get_max_threads
from svmsolve.errors import TooLargeError, UnsupportedError

type DeviceArray = Any  # a CuPy array; CuPy is optional, so its class cannot be named
type CudaFunction = Callable[[tuple[int, ...], tuple[int, ...], tuple[Any, ...]], None]  # grid, block, args


class Runtime:
    """One GPU."""

    def __init__(self, cupy: Any, device_id: int) -> None:
        self.xp = cupy
        self._device_id = device_id
        device = cupy.cuda.Device(device_id)
        self.compute_capability = int(device.compute_capability)
        self.multiprocessor_count: int = device.attributes["MultiProcessorCount"]
        self._modules: dict[tuple[Path, tuple[str, ...]], Any] = {}

    def load_function(self, source: Path, name: str, **macros: str | int) -> CudaFunction:
        """A kernel of a CUDA source file. CuPy compiles the file on first use, and caches it on disk."""
        options = tuple(f"-D{macro}={value}" for macro, value in macros.items())
        if (source, options) not in self._modules:
            code = source.read_text(encoding="ascii")
            self._modules[source, options] = self.xp.RawModule(code=code, options=options)
        function: CudaFunction = self._modules[source, options].get_function(name)
        return function

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Use this GPU and the calling thread's own stream, so that threads solve problems concurrently."""
        cuda = self.xp.cuda
        with cuda.Device(self._device_id), cuda.Stream.ptds:
            try:
                yield
            except cuda.memory.OutOfMemoryError as error:
                raise TooLargeError(
                    f"device='cuda' has too little free memory ({error}); use fewer rows, or device='cpu'"
                ) from None

    def synchronize(self) -> None:
        """Wait for the calling thread's stream, before another thread reads its results."""
        self.xp.cuda.Stream.ptds.synchronize()

    def to_device(self, array: Array) -> DeviceArray:
        copy = self.xp.empty(array.shape, array.dtype)
        copy.set(np.ascontiguousarray(array))  # `asarray` would first copy it to pinned memory
        return copy

    def to_host(self, array: DeviceArray) -> Array:
        copy: Array = array.get()
        return copy

    def get_free_bytes(self) -> int:
        """Including the blocks that CuPy's pool holds for reuse, and within the pool's limit."""
        pool = self.xp.get_default_memory_pool()
        free_bytes: int = self.xp.cuda.Device(self._device_id).mem_info[0] + pool.free_bytes()
        limit: int = pool.get_limit()
        return min(free_bytes, limit - pool.used_bytes()) if limit else free_bytes

    def get_workspace_bytes(self) -> int:
        """The size of one thread's temporary arrays. All threads together use half of the free memory."""
        return self.get_free_bytes() // (2 * get_max_threads())


def get_runtime() -> Runtime:
    """CuPy's current GPU. Raises UnsupportedError, which names what is missing, if there is none."""
    try:
        import cupy
    except ImportError as error:
        raise UnsupportedError(
            f"device='cuda' needs CuPy ({error}); run pip install 'svmsolve[gpu]', or pass device='cpu'"
        ) from None
    try:
        return _create_runtime(cupy, cupy.cuda.runtime.getDevice())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise UnsupportedError(
            f"device='cuda' needs an NVIDIA GPU and its driver, and CuPy found none ({error}); "
            "pass device='cpu'"
        ) from None


_create_runtime = cache(Runtime)


def is_cuda_available() -> bool:
    try:
        get_runtime()
    except UnsupportedError:
        return False
    return True
