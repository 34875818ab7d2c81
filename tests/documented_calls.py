"""Runs the documented calls, to find the signatures that a wheel must carry.

python documented_calls.py              fail if a call uses a signature that signatures.json lacks
python documented_calls.py --installed  fail if a call compiles anything; for an installed wheel
python documented_calls.py --write      regenerate signatures.json
"""

import contextlib
import importlib.util
import io
import os
import re
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import scipy.sparse as sp
from click.testing import CliRunner
from numba.core.event import install_recorder
from sklearn.datasets import dump_svmlight_file, load_wine, make_classification
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import normalize, scale

import svmsolve
from svmsolve import SVC, SVCCV, SVR, SVRCV, LinearSVC, LinearSVR, NuSVC, NuSVR, OneClassSVM
from svmsolve.cli.main import main as command_line
from svmsolve.compute.jit import DISPATCHERS
from svmsolve.compute.signatures import read_signatures, write_signatures
from svmsolve.problem.validation import MAX_COPY_BYTES

ROOT = Path(__file__).resolve().parents[1]
FORMATS = [
    np.asarray,
    np.float32,
    np.asfortranarray,
    pd.DataFrame,
    sp.csr_matrix,
    lambda X: sp.csc_array(X, dtype=np.float32),
]


def fit_and_predict(estimator, X, y):
    estimator.fit(X, y)
    for rows in X[:1], X[:200]:
        for method in "predict", "decision_function", "predict_proba":
            if hasattr(estimator, method):
                getattr(estimator, method)(rows)


def run_estimators(X, y, is_small):
    for estimator in SVC(), NuSVC(nu=0.3), LinearSVC(), SVC(kernel="linear"), LinearSVC(penalty="l1", C=0.1):
        fit_and_predict(estimator, X, y)
    for estimator in SVR(), NuSVR(), LinearSVR(), OneClassSVM(nu=0.1):
        fit_and_predict(estimator, X, y.astype(float))
    if is_small:
        for estimator in (
            SVC(probability=True, kernel="poly"),
            NuSVC(kernel="linear", multiclass="ovr"),
            LinearSVC(loss="hinge", probability=True),
            SVCCV(Cs=2),
            SVRCV(Cs=2, kernel="linear"),
        ):
            fit_and_predict(estimator, X, y)


def run_small_problems():
    X, y = load_wine(return_X_y=True)
    X = scale(X)
    for convert in FORMATS:
        rows = convert(X)
        run_estimators(rows, y, is_small=True)
        for kernel in "linear", "rbf":
            svmsolve.solve(rows, y == 0, kernel=kernel).predict(rows)
            svmsolve.leave_one_out(rows, y, kernel=kernel)
            model = SVC(kernel=kernel).fit(rows, y)
            svmsolve.save(model, "model")
            for other in FORMATS:
                for queries in other(X[:1]), other(X):
                    model.predict(queries)
                    svmsolve.load("model").predict(queries)
        svmsolve.save(svmsolve.solve(rows, y == 0), "model")
        svmsolve.load("model").predict(rows)
        svmsolve.solve(convert(1e5 * X), y == 0)
        for solver in "primal", "dual", "smooth", "newton", "coordinate", "smo":
            svmsolve.solve(rows, y == 0, solver=solver)
    for dtype in np.float64, np.float32:
        for labels in y, y == 0:
            fit_and_predict(SVC(kernel="precomputed"), (X @ X.T).astype(dtype), labels)


def run_fallbacks():
    """Loops that only some data needs."""
    X, y = make_classification(2100, 6, flip_y=0.2, random_state=0)
    svmsolve.solve(X, y, kernel="rbf", gamma=3, solver="newton")
    svmsolve.solve(X[:300], y[:300], kernel="rbf", nu=0.5, tol=1e-13)
    for nu in None, 0.9:
        svmsolve.solve(1e3 * X[:100], y[:100], nu=nu, kernel="poly", gamma=1, max_iter=5)
    svmsolve.solve(X[:100], y[:100], C=1e9, kernel="rbf", gamma=0.01, max_iter=30)
    for convert in np.asarray, np.float32, sp.csr_matrix:
        svmsolve.solve(convert(1e12 * X[:100]), y[:100])
    joblib.dump(LinearSVC().fit(X, y), "pickle")
    joblib.load("pickle", mmap_mode="r").predict(X)
    for kernel in "linear", "rbf":
        svmsolve.solve(X[:300], y[:300], kernel=kernel, loss="smooth_hinge", power=2)
    NuSVC(kernel="linear", nu=0.6).fit(X, y)
    svmsolve.leave_one_out(X[:300], y[:300], C=100)
    for dtype in np.float64, np.float32:
        K = rbf_kernel(X).astype(dtype)
        svmsolve.solve(K, y, kernel="precomputed").predict(K)
    wide, labels = make_classification(300, 400, random_state=0)
    for convert in np.asarray, np.float32, sp.csr_matrix:
        svmsolve.solve(convert(wide), labels, penalty="l1")
        fit_and_predict(SVC(), convert(wide * (wide > 2)), labels)
        wider = np.random.default_rng(0).normal(size=(40, 4100))
        svmsolve.solve(convert(wider), labels[:40], penalty="l1", solver="newton")
    for source, target in (np.asarray, np.float32), (np.float32, np.asarray):
        SVC().fit(source(wide[:, :60]), labels).predict(target(wide[:, :60]))
    long_indices = sp.csr_array(X)
    long_indices.indices, long_indices.indptr = np.int64(long_indices.indices), np.int64(long_indices.indptr)
    svmsolve.solve(long_indices, y)


def run_large_problems():
    """These sizes are past the limits of the compiled stages, so they reach the driver's loops."""
    for column_count in 10, 120:
        X, y = make_classification(5200, column_count, class_sep=2, random_state=0)
        for convert in np.asarray, np.float32:
            run_estimators(convert(X), y, is_small=False)
    words = sp.random_array((5200, 6000), density=0.003, format="csr", rng=0)
    topics = (words @ np.random.default_rng(0).normal(size=6000) > 0).astype(int)
    run_estimators(normalize(words), topics, is_small=False)
    svmsolve.solve(words, topics, solver="newton", max_iter=2)
    svmsolve.solve(X, y, loss="smooth_hinge", power=2, max_iter=3)
    for estimator in SVC(), SVC(kernel="linear"), LinearSVC():
        fit_and_predict(estimator, words[:600], np.arange(600) % 12)
        estimator.predict(words[:1].toarray())
    dump_svmlight_file(X, y, "large.svm", zero_based=False)
    svmsolve.read_libsvm("large.svm")
    one_hot = sp.csr_matrix(X > 1.5, dtype=float)
    fit_and_predict(LinearSVC(loss="hinge", C=10), one_hot, y)

    # A large data frame is column-major, and is read in place.
    X, y = make_classification(MAX_COPY_BYTES // 800 + 1, 100, class_sep=4, flip_y=0, random_state=0)
    SVC(kernel="laplacian", warm_start=True).fit(
        pd.DataFrame(X), y
    )  # like a narrow X, it copies rows to row-major order
    for estimator in SVC(), LinearSVC(), LinearSVC(C=0.001), LinearSVC(penalty="l1"), LinearSVR(max_iter=3):
        fit_and_predict(estimator, pd.DataFrame(X), y)
        estimator.predict(pd.DataFrame(X))


def run_docs():
    for page in ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")):
        code = "\n".join(
            re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
        )
        packages = re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE)
        if all(map(importlib.util.find_spec, packages)):  # an installed wheel has no extras
            exec(code, {"__name__": "docs"})
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")


def run_commands():
    X, y = load_wine(return_X_y=True, as_frame=True)
    X.assign(target=y).to_csv("wine.csv", index=False)
    dump_svmlight_file(scale(X), y, "wine.svm", zero_based=False)
    for data in "wine.csv", "wine.svm":
        for command in (
            f"train {data} --folds 2 -o linear.model",
            f"train {data} --kernel rbf --probability -o rbf.model",
            f"predict rbf.model {data} --probability",
            f"evaluate linear.model {data}",
            f"zones {data} --model rbf.model",
            f"tune {data} --folds 2",
        ):
            result = CliRunner().invoke(command_line, command)
            assert result.exit_code == 0, result.output


def run_calls():
    os.environ["MPLBACKEND"] = "Agg"
    warnings.simplefilter("ignore")
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        run_small_problems()
        run_fallbacks()
        run_large_problems()
        run_docs()
        run_commands()


def main(arguments):
    with install_recorder("numba:compile") as compilations:
        run_calls()
    used = {name: dispatcher.signatures for name, dispatcher in DISPATCHERS.items() if dispatcher.signatures}
    if arguments == ["--write"]:
        write_signatures(used)
    elif arguments == ["--installed"]:
        names = sorted({event.data["dispatcher"].py_func.__qualname__ for _, event in compilations.buffer})
        assert not names, f"these loops were compiled: {names}"
    else:
        listed = set(read_signatures())
        missing = [(name, each) for name in used for each in used[name] if (name, each) not in listed]
        assert not missing, f"run `make signatures`, since these are not listed: {missing}"


if __name__ == "__main__":
    main(sys.argv[1:])
