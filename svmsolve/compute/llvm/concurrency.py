"""Intrinsics for threads that cooperate in compiled code: atomic operations, spin waits and closures."""

import ctypes
import platform
import sys
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

if sys.platform == "win32":
    _yield_function = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_function = ctypes.CDLL(None).sched_yield
binding.add_symbol("svmsolve_yield", ctypes.cast(_yield_function, ctypes.c_void_p).value)

HAS_PAUSE_INSTRUCTION = platform.machine().lower() in ("x86_64", "amd64")
ORDERING = "seq_cst"
_WORD = ir.IntType(64)
_TRAMPOLINE = ir.FunctionType(ir.VoidType(), [_WORD, _WORD, _WORD])


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return a pointer to element `arguments[1]` of the int64 array `arguments[0]`."""
    return builder.gep(
        context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]]
    )


def _atomic_load(typing: Any, array: Any, index: Any) -> Any:
    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_get_pointer(context, builder, signature, arguments), ORDERING, 8)

    return numba.int64(array, numba.int64), generate_ir


def _create_atomic_update(operation: str) -> Any:
    def update_element(typing: Any, array: Any, index: Any, value: Any) -> Any:
        def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = _get_pointer(context, builder, signature, arguments)
            return builder.atomic_rmw(operation, pointer, arguments[2], ORDERING)

        return numba.int64(array, numba.int64, numba.int64), generate_ir

    return intrinsic(update_element)


def _compare_and_swap(typing: Any, array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Store `value` if the element equals `expected`, and return whether it did."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, arguments)
        return builder.extract_value(builder.cmpxchg(pointer, arguments[2], arguments[3], ORDERING), 1)

    return numba.boolean(array, numba.int64, numba.int64, numba.int64), generate_ir


def _create_call(*names: str) -> Any:
    """An intrinsic that calls these functions, which take no arguments."""

    def call(typing: Any) -> Any:
        def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            function_type = ir.FunctionType(ir.VoidType(), [])
            for name in names:
                builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), [])

        return numba.void(), generate_ir

    return intrinsic(call)


def _create_closure(typing: Any, function: Any, captured: Any) -> Any:
    """Return the code and data addresses of `function(captured, i, j)`, valid until the caller returns."""
    callee_signature = function.get_call_type(typing, (captured, numba.int64, numba.int64), {})
    callee = function.dispatcher.overloads[callee_signature.args]

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        storage = cgutils.alloca_once_value(builder, arguments[1])
        trampoline = ir.Function(builder.module, _TRAMPOLINE, builder.module.get_unique_name("trampoline"))
        trampoline.linkage = "internal"
        body = ir.IRBuilder(trampoline.append_basic_block())
        address, *indices = trampoline.args
        values = [body.load(body.inttoptr(address, storage.type)), *indices]
        context.call_internal_no_propagate(body, callee.fndesc, callee_signature, values)
        context.add_linking_libs([callee.library])
        body.ret_void()
        addresses = [builder.ptrtoint(pointer, _WORD) for pointer in (trampoline, storage)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return numba.types.UniTuple(numba.int64, 2)(function, captured), generate_ir


def _call_closure(typing: Any, code: Any, data: Any, i: Any, j: Any) -> Any:
    """Run the closure whose addresses are `code` and `data`. It must not raise."""

    def generate_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(builder.inttoptr(arguments[0], _TRAMPOLINE.as_pointer()), arguments[1:])

    return numba.void(*[numba.int64] * 4), generate_ir


atomic_load = intrinsic(_atomic_load)
atomic_store = _create_atomic_update("xchg")
atomic_add = _create_atomic_update("add")
compare_and_swap = intrinsic(_compare_and_swap)
pause_processor = _create_call(*["llvm.x86.sse2.pause"] * HAS_PAUSE_INSTRUCTION)  # for a sibling hyperthread
yield_processor = _create_call("svmsolve_yield")  # to any runnable thread
create_closure = intrinsic(_create_closure)
call_closure = intrinsic(_call_closure)
