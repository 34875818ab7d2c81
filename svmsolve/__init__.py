"""Soft-margin support vector machines that certify their accuracy with a duality gap.

Names are imported on first use, so that `import svmsolve` loads no slow dependency.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from svmsolve.compute.garbage_collection import pause_collection
from svmsolve.errors import (
    ConvergenceWarning,
    FileFormatError,
    GridEdgeWarning,
    InputError,
    NotSeparableError,
    TooLargeError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from svmsolve.analysis.comparison import compare
    from svmsolve.api import formulate, solve
    from svmsolve.certificate.zones import OneClassZone, TubeZone, Zone
    from svmsolve.compute.precompile import precompile_solvers
    from svmsolve.estimators.linear import LinearSVC, LinearSVR
    from svmsolve.estimators.one_class import OneClassSVM
    from svmsolve.estimators.search import SVCCV, SVRCV
    from svmsolve.estimators.svc import SVC, NuSVC
    from svmsolve.estimators.svr import SVR, NuSVR
    from svmsolve.io.libsvm.reader import read_libsvm
    from svmsolve.io.model_export import export_model
    from svmsolve.io.model_file.format import load, save
    from svmsolve.io.model_import import import_model
    from svmsolve.model_audit import audit
    from svmsolve.model_selection.leave_one_out import leave_one_out
    from svmsolve.model_selection.paths import path
    from svmsolve.results.solution import Solution

__version__ = "0.2.0"

_MODULES = {
    "solve": "api",
    "formulate": "api",
    "Solution": "results.solution",
    "Zone": "certificate.zones",
    "TubeZone": "certificate.zones",
    "OneClassZone": "certificate.zones",
    "compare": "analysis.comparison",
    "path": "model_selection.paths",
    "leave_one_out": "model_selection.leave_one_out",
    "audit": "model_audit",
    "SVC": "estimators.svc",
    "LinearSVC": "estimators.linear",
    "LinearSVR": "estimators.linear",
    "NuSVC": "estimators.svc",
    "NuSVR": "estimators.svr",
    "OneClassSVM": "estimators.one_class",
    "SVR": "estimators.svr",
    "SVRCV": "estimators.search",
    "SVCCV": "estimators.search",
    "read_libsvm": "io.libsvm.reader",
    "save": "io.model_file.format",
    "load": "io.model_file.format",
    "export_model": "io.model_export",
    "import_model": "io.model_import",
    "precompile_solvers": "compute.precompile",
}

__all__ = [
    "SVC",
    "SVCCV",
    "SVR",
    "SVRCV",
    "ConvergenceWarning",
    "FileFormatError",
    "GridEdgeWarning",
    "InputError",
    "LinearSVC",
    "LinearSVR",
    "NotSeparableError",
    "NuSVC",
    "NuSVR",
    "OneClassSVM",
    "OneClassZone",
    "Solution",
    "TooLargeError",
    "TubeZone",
    "UnsupportedError",
    "Zone",
    "audit",
    "compare",
    "export_model",
    "formulate",
    "import_model",
    "leave_one_out",
    "load",
    "path",
    "precompile_solvers",
    "read_libsvm",
    "save",
    "solve",
]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("svmsolve.plot")
    if name not in _MODULES:
        raise AttributeError(f"module 'svmsolve' has no attribute {name!r}")
    with pause_collection():
        value = globals()[name] = getattr(import_module(f"svmsolve.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "plot"]
