"""Machine code on disk: what a wheel ships, and what this host has compiled.

Each signature of a function is one file. Its name is a digest of everything that the code depends on, so code
for other sources, types, versions or processors is never found.
"""

import hashlib
import inspect
import os
import pickle
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import serialize
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.types.containers import BaseNamedTuple, BaseTuple

from svmsolve.compute.instruction_sets import SHIPPED_DIRECTORY, find_shipped_level, get_native_target
from svmsolve.compute.llvm.intrinsics import BLAS_SYMBOL_PREFIX, link_blas

PACKAGE_DIRECTORY = Path(__file__).parents[1]
PACKAGE_IMPORT = re.compile(rb"\nfrom svmsolve([\w.]*) import (\([^)]*\)|.*)")

type Signature = tuple[Any, ...]  # the numba type of each argument


class CodeCache(NullCache):  # type: ignore[misc]
    """Replaces numba's cache for one function.

    numba's checks only the defining file, but the code also embeds imported functions and constants, and the
    methods of named tuple arguments.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._source_file = Path(function.__code__.co_filename)
        self._digest = _hash_sources(self._source_file)  # now, since an upgrade may replace the files later

    def get_file_name(self, signature: Signature, target: object) -> str:
        """`target` is an instruction set level, or the native target."""
        digests = [self._digest, *map(_hash_sources, _find_named_tuple_files(signature))]
        key = digests, signature, target, numba.__version__, sys.implementation.cache_tag
        suffix = hashlib.sha256(str(key).encode()).hexdigest()[:20]
        return f"{self._source_file.stem}.{self._function.__qualname__}.{suffix}.nbc"

    def contains(self, signature: Signature) -> bool:
        return any(path.exists() for path in self._iter_paths(signature))

    def load_overload(self, signature: Signature, context: Any) -> Any:
        """Return None if every file is missing or corrupt, which causes a compilation."""
        for path in self._iter_paths(signature):
            try:
                payload = zlib.decompress(path.read_bytes())
            except (OSError, zlib.error):  # zlib verifies a checksum
                continue
            if BLAS_SYMBOL_PREFIX.encode() in payload:
                link_blas()
            rtsys.initialize(context)  # numba's cache imports all of its compiler's registries, in 0.2 s
            return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Signature, result: Any) -> None:
        if path := self._get_writable_path(signature):
            with suppress(OSError):  # on a full disk, the next process recompiles
                write_machine_code(path, result)

    @contextmanager
    def lock_compilation(self, signature: Signature) -> Iterator[None]:
        """Wait for any other process that is compiling this signature, so that its file can be loaded."""
        with ExitStack() as stack:
            if not self.contains(signature) and (path := self._get_writable_path(signature)):
                from filelock import FileLock  # slow to import

                with suppress(OSError):
                    stack.enter_context(FileLock(path.with_suffix(".lock")))
            yield

    def _iter_paths(self, signature: Signature) -> Iterator[Path]:
        if level := find_shipped_level():
            yield SHIPPED_DIRECTORY / level / self.get_file_name(signature, level)
        if not numba.config.CACHE_DIR:  # another user may have filled this, and left it read-only
            yield self._source_file.with_name("__pycache__") / self.get_file_name(
                signature, get_native_target()
            )
        if path := self._get_writable_path(signature):
            yield path

    def _get_writable_path(self, signature: Signature) -> Path | None:
        directory = self.writable_directory
        return directory and directory / self.get_file_name(signature, get_native_target())

    @cached_property
    def writable_directory(self) -> Path | None:
        """numba's choice: the first of NUMBA_CACHE_DIR, __pycache__ and the user's cache that is writable."""
        try:
            return Path(CompileResultCacheImpl(self._function).locator.get_cache_path())
        except RuntimeError:
            return None


def write_machine_code(path: Path, result: Any) -> None:
    """A reader may see part of the file. It then fails the checksum, and is compiled again."""
    assert not result.library.has_dynamic_globals, "the code embeds an address of this process"
    (name, kind, (object_code, _)), *fields, environments = result._reduce()
    # Loading an environment imports its module, which for numba's own takes 0.1 s. An empty one is unused.
    fields.append(tuple(environment for environment in environments if environment.consts))
    # numba adds the bitcode, to link it into callers, and parsing it is most of the loading time. Callers
    # here link their own IR, so a module that names the entry points suffices.
    symbols = result.fndesc.llvm_func_name, result.fndesc.llvm_cpython_wrapper_name
    stub = binding.parse_assembly("".join(f'define void @"{symbol}"() {{ ret void }}' for symbol in symbols))
    payload = (name, kind, (object_code, stub.as_bitcode())), *fields
    path.write_bytes(zlib.compress(serialize.dumps(payload)))


def _find_named_tuple_files(value: object) -> Iterator[Path]:
    """Yield the files that define the named tuples in a signature, recursively."""
    if isinstance(value, BaseNamedTuple):
        yield Path(inspect.getfile(value.instance_class))
    if isinstance(value, tuple | BaseTuple):
        for element in value:
            yield from _find_named_tuple_files(element)


@cache
def _hash_sources(file: Path) -> str:
    """Hash `file` and all package files that it imports, transitively."""
    files = [str(file)]  # strings are far faster to compare than paths
    digest = hashlib.sha256()
    for importer in files:  # breadth-first: the list grows during iteration
        source_digest, imports = _scan_source(importer)
        digest.update(source_digest)
        files += [imported for imported in imports if imported not in files]
    return digest.hexdigest()


@cache
def _scan_source(file: str) -> tuple[bytes, list[str]]:
    """The file's digest, and the package files that it imports."""
    source = Path(file).read_bytes()
    imports = (
        path for module, names in PACKAGE_IMPORT.findall(source) for path in _find_modules(module, names)
    )
    return hashlib.sha256(source).digest(), list(dict.fromkeys(imports))


def _find_modules(module: bytes, names: bytes) -> list[str]:
    path = str(PACKAGE_DIRECTORY) + module.decode().replace(".", os.sep)
    if not Path(path).is_dir():
        return [f"{path}.py"]
    candidates = (f"{path}{os.sep}{name.decode()}.py" for name in re.findall(rb"\w+", names))
    return list(filter(os.path.isfile, candidates))  # names imported from a package are modules
