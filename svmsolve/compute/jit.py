"""The numba decorators."""

from collections.abc import Callable
from functools import cached_property, wraps
from importlib import import_module
from typing import Any, cast

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import overload, register_jitable

from svmsolve.compute.code_cache import CodeCache, Signature
from svmsolve.compute.compiler import EntryCompiler, LinkOnlyCompiler
from svmsolve.errors import UnsupportedError

if numba.config.DISABLE_JIT:
    raise UnsupportedError(
        "NUMBA_DISABLE_JIT is set, but svmsolve's SIMD loops require compilation; unset NUMBA_DISABLE_JIT"
    )

# The fast-math flags that vectorize sums. "nnan" and "ninf" would optimize away the NaN and infinity checks.
FAST_MATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}
BASE_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Without reference counting, functions compile faster and array views have no overhead.
FAST_OPTIONS: dict[str, Any] = {"fastmath": FAST_MATH_FLAGS, "_nrt": False}


class Dispatcher(CPUDispatcher):  # type: ignore[misc]
    """Python calls this dispatcher's machine code; compiled callers link the IR of `link_only`."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions={"nopython": True, **options}, pipeline_class=EntryCompiler)
        self._options = options
        self._cache = self.code_cache = CodeCache(function)

    @cached_property
    def link_only(self) -> Any:
        # A callee would otherwise inherit `forceinline` from an `inlined` caller.
        return numba.njit(**self._options, **LINK_OPTIONS, forceinline=False)(self.py_func)

    @property
    def _numba_type_(self) -> Any:
        return self.link_only._numba_type_

    def compile(self, signature: Signature) -> Any:
        with self.code_cache.lock_compilation(signature):
            return super().compile(signature)

    def compile_uncached(self, signature: Signature) -> Any:
        """Return numba's `CompileResult`."""
        with global_compiler_lock:
            return self._compiler.compile(signature, None)


DISPATCHERS: dict[str, Dispatcher] = {}  # by "module:qualified name"


def get_dispatcher(name: str) -> Dispatcher:
    import_module(name.partition(":")[0])
    return DISPATCHERS[name]


LINK_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "pipeline_class": LinkOnlyCompiler}
INLINE_OPTIONS: dict[str, Any] = FAST_OPTIONS | LINK_OPTIONS | {"forceinline": True}


def _compile_function[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    dispatcher = Dispatcher(function, BASE_OPTIONS | options)
    DISPATCHERS[f"{function.__module__}:{function.__qualname__}"] = dispatcher
    return cast(Function, dispatcher)


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that releases the GIL, may reorder its sums, and cannot allocate."""
    return _compile_function(function, **FAST_OPTIONS)


def compiled_strict[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that releases the GIL and keeps strict IEEE 754 semantics."""
    return _compile_function(function, fastmath=False)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small function that only compiled code calls. LLVM inlines it."""
    return cast(Function, numba.njit(**BASE_OPTIONS, **INLINE_OPTIONS)(function))


def numba_inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `inlined`, but inlined in numba's IR, so it is optimized only once and may return a view."""
    return cast(Function, numba.njit(inline="always")(function))


def overloaded(select: Callable[..., Any]) -> Any:
    """Create an inlined function from `select`, which maps the argument types to an implementation."""

    def reject_python_call(*arguments: Any) -> None:
        raise TypeError(f"{select.__name__} can only be called from compiled code")

    overload(reject_python_call, jit_options=BASE_OPTIONS | INLINE_OPTIONS, strict=False)(select)
    return reject_python_call


def jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Leave `function` as plain Python, and also let compiled code call it."""
    return cast(Function, register_jitable(**BASE_OPTIONS, **INLINE_OPTIONS)(function))


def jitable_method[Function: Callable[..., Any]](call: Function) -> Function:
    """Let compiled code call the method that `call` forwards to, on any named tuple that defines it.

    `call` has the method's name and parameters. From Python it runs unchanged, on any object.
    """

    @wraps(call)  # numba reads the arguments from the signature
    def select(record: Any, *arguments: Any) -> Any:
        return getattr(record.instance_class, call.__name__)

    overload(call, jit_options=BASE_OPTIONS | INLINE_OPTIONS, strict=False)(select)
    return call
