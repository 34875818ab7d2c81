"""The command line against the LIBSVM and LIBLINEAR programs, and `read_libsvm` against scikit-learn."""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import svmsolve
from benchmarks.datasets import has_dataset, load_dataset
from benchmarks.harness import Table, format_speedup, format_time, time_best

COMMAND_PAIRS = [
    ("train {a9a} --kernel rbf --gamma 0.05 -o ours", "svm-train -q -m 4000 -g 0.05 {a9a} theirs"),
    ("predict ours {a9a_t}", "svm-predict {a9a_t} theirs labels"),
    ("train {covtype} -o ours", "liblinear-train -q -s 3 -B 1 {covtype} theirs"),
    ("train {heart_scale} --kernel rbf --gamma auto -o ours", "svm-train -q {heart_scale} theirs"),
]
DATASETS = {"a9a": "a9a", "a9a_t": "a9a.t", "covtype": "covtype", "heart_scale": "heart_scale"}


def run_suite(directory):
    table = Table("commands", ["svmsolve", "its time", "against", "its time", "lead"])
    has_programs = shutil.which("svm-train") and shutil.which("liblinear-train")
    if not has_programs or not all(has_dataset(directory, name) for name in DATASETS.values()):
        table.notes.append(
            "This needs the LIBSVM and LIBLINEAR programs, and " + ", ".join(DATASETS.values())
        )
        return [table]
    with tempfile.TemporaryDirectory() as working_directory:
        for name in DATASETS.values():
            dump_svmlight_file(
                *load_dataset(directory, name), str(Path(working_directory, name)), zero_based=False
            )
        run_command = partial(subprocess.run, cwd=working_directory, check=True, capture_output=True)
        for command_pair in COMMAND_PAIRS:
            arguments, baseline_command = (command.format(**DATASETS) for command in command_pair)
            run_svmsolve = partial(run_command, [sys.executable, "-m", "svmsolve", *arguments.split()])
            run_svmsolve()  # JIT warm-up
            svmsolve_time = time_best(run_svmsolve)[0]
            baseline_time = time_best(partial(run_command, baseline_command.split()))[0]
            cells = format_time(svmsolve_time), f"`{baseline_command}`", format_time(baseline_time)
            table.add_row(f"`{arguments}`", *cells, f"{baseline_time / svmsolve_time:.2g}x")
        path = str(Path(working_directory, "covtype"))
        svmsolve_time, baseline_time = (
            time_best(partial(read, path))[0] for read in (svmsolve.read_libsvm, load_svmlight_file)
        )
        cells = format_time(svmsolve_time), "`load_svmlight_file`", format_time(baseline_time)
        table.add_row("`read_libsvm`, covtype", *cells, format_speedup(baseline_time / svmsolve_time))
    return [table]
