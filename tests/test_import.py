"""The package imports its dependencies lazily, and exports its public names."""

import subprocess
import sys

import pytest

import svmsolve

SLOW_IMPORTS = {"cvxpy", "numba", "sklearn", "pandas", "matplotlib"}
FUNCTIONS = ["solve", "compare", "formulate", "path", "leave_one_out", "audit", "save", "load", "read_libsvm"]
FUNCTIONS += ["precompile_solvers"]
ESTIMATORS = ["SVC", "NuSVC", "LinearSVC", "SVCCV", "SVR", "NuSVR", "LinearSVR", "SVRCV", "OneClassSVM"]


def list_imported_modules(code):
    command = [sys.executable, "-c", f"import sys, svmsolve; {code}; print(*sys.modules)"]
    return set(
        subprocess.run(command, capture_output=True, text=True, check=True, timeout=180).stdout.split()
    )


def test_import_loads_no_slow_dependency():
    assert list_imported_modules("dir(svmsolve)") & SLOW_IMPORTS == set()


@pytest.mark.extended
def test_default_solve_imports_only_numba():
    assert list_imported_modules("repr(svmsolve.solve([[0], [1]], [0, 1]))") & SLOW_IMPORTS <= {"numba"}


@pytest.mark.parametrize("name", [*FUNCTIONS, *ESTIMATORS, "Zone", "plot"])
def test_public_name_is_listed_and_resolves(name):
    assert name in dir(svmsolve)
    assert getattr(svmsolve, name).__name__.endswith(name)


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'slove'"):
        _ = svmsolve.slove


def test_prediction_from_a_file_imports_no_solver(tmp_path):
    file = tmp_path / "model"
    svmsolve.save(svmsolve.SVC().fit([[0], [1], [2]], [0, 1, 2]), file)
    modules = list_imported_modules(f"assert svmsolve.load({str(file)!r}).predict([[2]]) == [2]")
    assert modules & {*SLOW_IMPORTS, "scipy.sparse", "scipy.linalg"} == {"numba"}
    assert [name for name in modules if name.startswith(("svmsolve.solvers", "svmsolve.engine.batch"))] == []
