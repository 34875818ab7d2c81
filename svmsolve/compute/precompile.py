"""Compiles the listed signatures in worker processes: into this host's cache, or for a wheel."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from joblib.externals.loky import ProcessPoolExecutor

from svmsolve.compute.code_cache import Signature, write_machine_code
from svmsolve.compute.cores import count_usable_cores
from svmsolve.compute.instruction_sets import REQUIRED_FEATURES, SHIPPED_DIRECTORY, list_supported_levels
from svmsolve.compute.jit import get_dispatcher
from svmsolve.compute.signatures import read_signatures
from svmsolve.errors import UnsupportedError

# Without these settings the code would depend on the build host. LLVM's tuning for x86-64-v4 would keep the
# loops that it vectorizes to 256 bits, for the sake of the first processors with AVX-512.
PORTABLE_ENVIRONMENT = {
    "NUMBA_CPU_FEATURES": "-prefer-256-bit",
    "NUMBA_DISABLE_INTEL_SVML": "1",
    "NUMBA_BOUNDSCHECK": "0",
    "NUMBA_OPT": "3",
}


def precompile_solvers() -> int:
    """Compile every loop of the documented calls that has no machine code yet, on all cores.

    An install from a wheel or from source already has that code on x86-64 with AVX2. Elsewhere, and in an
    editable install, this fills the cache that first calls would otherwise fill one loop at a time. Returns
    the number of loops that were compiled.
    """
    missing = []
    for index, (name, signature) in enumerate(_get_tasks()):
        code_cache = get_dispatcher(name).code_cache
        if not code_cache.contains(signature):
            if code_cache.writable_directory is None:
                raise UnsupportedError("no cache directory is writable; set NUMBA_CACHE_DIR to one that is")
            missing.append(index)
    _run_workers(_compile_for_host, missing, {})
    return len(missing)


def build_wheel_code(levels: Sequence[str]) -> None:
    """Write machine code into this package. The default is the levels that this host supports."""
    for level in levels or list_supported_levels():
        if level not in REQUIRED_FEATURES:
            raise UnsupportedError(f"unknown level {level!r}; choose from {', '.join(REQUIRED_FEATURES)}")
        (SHIPPED_DIRECTORY / level).mkdir(parents=True)
        environment = PORTABLE_ENVIRONMENT | {"NUMBA_CPU_NAME": level}
        _run_workers(partial(_compile_for_level, level), range(len(_get_tasks())), environment)


@cache
def _get_tasks() -> list[tuple[str, Signature]]:
    """The longest signatures come first. Those loops take the longest, so this balances the workers."""
    return sorted(read_signatures(), key=lambda task: -len(str(task[1])))


def _run_workers(
    compile_task: Callable[[int], None], indices: Sequence[int], environment: dict[str, str]
) -> None:
    if indices:
        with ProcessPoolExecutor(min(count_usable_cores(), len(indices)), env=environment) as executor:
            list(executor.map(compile_task, indices))


def _compile_for_host(index: int) -> None:
    name, signature = _get_tasks()[index]
    get_dispatcher(name).compile(signature)


def _compile_for_level(level: str, index: int) -> None:
    name, signature = _get_tasks()[index]
    dispatcher = get_dispatcher(name)
    result = dispatcher.compile_uncached(signature)
    write_machine_code(
        SHIPPED_DIRECTORY / level / dispatcher.code_cache.get_file_name(signature, level), result
    )
