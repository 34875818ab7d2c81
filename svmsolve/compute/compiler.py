"""numba's compiler pipeline, changed to compile a large call graph several times faster.

numba optimizes each function and emits its machine code, and then repeats both in every transitive caller.
Here a callee stays LLVM IR. Only an *entry point*, which Python calls, links its callees and is optimized.
"""

import multiprocessing
import sys
from functools import cache
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from svmsolve.compute.garbage_collection import pause_collection

COMPILATION_NOTICE = (
    "svmsolve: compiling loops that have no installed machine code, once; "
    "`svmsolve precompile` does this ahead of time"
)
SYMBOL_PREFIX = "_ZN8svmsolve"  # of this package's functions, as numba mangles their names


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """A function's LLVM IR, which can be linked but not executed."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> "_LinkOnlyLibrary":
        return self

    def set_env(self, name: str, environment: object) -> None:
        """numba passes Python constants through `codegen`. Link-only functions have none."""


class _EntryLibrary(JITCodeLibrary):  # type: ignore[misc]
    _optimize_functions = _LinkOnlyLibrary._optimize_functions

    def finalize(self) -> None:
        """Link the transitive callees. Callers come first, since LLVM drops what nothing references yet."""
        postorder: dict[Any, None] = {}

        def visit_library(library: Any) -> None:
            for callee in library._linking_libraries:
                if callee not in postorder:
                    if isinstance(callee, _LinkOnlyLibrary):
                        visit_library(callee)
                    postorder[callee] = None

        visit_library(self)
        self._linking_libraries = list(reversed(postorder))
        super().finalize()

    def _optimize_final_module(self) -> None:
        """Keep each `compiled` callee one private function. Inlined copies would triple LLVM's time."""
        for function in self._final_module.functions:
            if function.name.startswith(SYMBOL_PREFIX) and not function.is_declaration:
                if function.linkage.name == "linkonce_odr":
                    function.linkage = "internal"
                if not any(b"alwaysinline" in attribute for attribute in function.attributes):
                    function.add_function_attribute("noinline")
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)


class LinkOnlyCompiler(Compiler):  # type: ignore[misc]
    """The `pipeline_class` of a function that only compiled code calls."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class EntryCompiler(Compiler):  # type: ignore[misc]
    """The `pipeline_class` of an entry point."""

    def compile_extra(self, function: Any) -> Any:
        _announce_compilation()
        self.state.library = _EntryLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        with pause_collection():
            return super().compile_extra(function)


@cache
def _announce_compilation() -> None:
    """Once per process. Worker processes share their parent's terminal, and stay silent."""
    if sys.stderr is not None and sys.stderr.isatty() and multiprocessing.parent_process() is None:
        print(COMPILATION_NOTICE, file=sys.stderr)
