"""Whole processes, with the wheel from `make wheel` installed outside the checkout and no cache."""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from sklearn.datasets import load_wine

from benchmarks.harness import Table, format_time, time_once

DIST_DIRECTORY = Path(__file__).parents[1] / "dist"
RUN_COUNT = 5
SETUP = """
import sys, warnings
warnings.simplefilter("ignore")
import joblib, numpy as np, scipy.sparse as sp
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale
X, y = load_wine(return_X_y=True)
X = scale(X)
import {library} as svm
"""
FIRST_SCRIPT = """
from sklearn.model_selection import GridSearchCV
for rows in X, X.astype(np.float32), np.asfortranarray(X), sp.csr_matrix(X):
    for name in "SVC", "NuSVC", "LinearSVC", "SVR", "NuSVR", "LinearSVR", "OneClassSVM":
        getattr(svm, name)().fit(rows, y).predict(rows)
svm.SVC(probability=True).fit(X, y).predict_proba(X)
svm.LinearSVC(penalty="l1").fit(X, y)
GridSearchCV(svm.SVC(), {{"C": [0.1, 1, 10]}}, n_jobs=2).fit(X, y)
"""
ONE_FIT = "svm.SVC().fit(X, y)"
PREDICT = "import {library}; {library}.load('{library}.model').predict([[0.0] * 13])"
TRAIN = "from svmsolve.cli import main; main('train wine.csv -o trained.model'.split())"
PANDAS_TRAIN = """
import joblib, pandas as pd
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
X = pd.read_csv("wine.csv")
y = X.pop("target")
joblib.dump(make_pipeline(StandardScaler(), SVC(kernel="linear")).fit(X, y), "trained.joblib")
"""


def _run_python(directory, code):
    """Return whether it compiled anything."""
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"HOME": home, "NUMBA_CACHE_DIR": home, "PYTHONPATH": str(directory)}
        command = [sys.executable, "-c", code]
        subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
        return any(Path(home).rglob("*.nbc"))


def run_suite(data_directory):
    wheels = sorted(DIST_DIRECTORY.glob("*.whl"))
    if not wheels:
        return []
    table = Table("start-up", ["a new process that", "svmsolve", "scikit-learn", "ratio", "compiles"])
    with tempfile.TemporaryDirectory() as directory:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", directory]
        subprocess.run([*install, wheels[-1]], check=True)
        load_wine(as_frame=True).frame.to_csv(Path(directory, "wine.csv"), index=False)
        run_python = partial(_run_python, directory)
        run_python(SETUP.format(library="svmsolve") + f"svm.save({ONE_FIT}, 'svmsolve.model')")
        run_python(SETUP.format(library="sklearn.svm") + f"joblib.dump({ONE_FIT}, 'joblib.model')")

        def add_row(task, code, baseline_code, run_count=RUN_COUNT):
            pairs = [
                [time_once(partial(run_python, each)) for each in (code, baseline_code)]
                for _ in range(run_count)
            ]
            (seconds, has_compiled), (baseline_seconds, _) = map(min, zip(*pairs, strict=True))
            times = format_time(seconds), format_time(baseline_seconds)
            table.add_row(task, *times, f"{seconds / baseline_seconds:.2f}", "yes" if has_compiled else "no")

        def format_scripts(code):
            return [(SETUP + code).format(library=library) for library in ("svmsolve", "sklearn.svm")]

        add_row("runs seven estimators on four formats, and a grid search", *format_scripts(FIRST_SCRIPT))
        add_row("fits one `SVC`", *format_scripts(ONE_FIT))
        add_row(
            "loads a model and predicts one row",
            *(PREDICT.format(library=name) for name in ("svmsolve", "joblib")),
        )
        add_row("trains on a small CSV file and saves", TRAIN, PANDAS_TRAIN)
        shutil.rmtree(Path(directory, "svmsolve", "machine_code"))
        add_row("fits one `SVC`, with no installed code", *format_scripts(ONE_FIT), run_count=1)
    return [table]
