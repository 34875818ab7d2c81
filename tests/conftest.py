import os
import random
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import svmsolve
from svmsolve.engine import solution_path
from svmsolve.tasks import task

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(items):
    """Mark all but a seeded sample of each `sampled` test's cases as `extended`."""
    cases_by_test = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            cases_by_test[item.path, item.originalname, marker.args[0]].append(item)
    for (_, name, sample_size), cases in cases_by_test.items():
        random.Random(name).shuffle(cases)
        for item in cases[sample_size:]:
            item.add_marker("extended")


@pytest.fixture
def driver_problems(monkeypatch):
    """The list of problems passed to the driver during the test."""
    problems = []
    solve_problem = solution_path.solve_problem

    def record_problem(problem, settings):
        problems.append(problem)
        return solve_problem(problem, settings)

    for module in (solution_path, task):
        monkeypatch.setattr(module, "solve_problem", record_problem)
    return problems


@pytest.fixture(scope="session")
def data_directory():
    directory = os.environ.get("SVMSOLVE_DATA")
    if not directory:
        pytest.skip("SVMSOLVE_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def load_dataset(data_directory):
    """A cached loader. If `binary`, labels at odd indices in sorted order become +1 and the others -1."""

    @cache
    def load_by_name(name, binary=True):
        X, y = svmsolve.read_libsvm(data_directory / f"{name}.svm.xz")
        return X, np.unique(y, return_inverse=True)[1] % 2 * 2.0 - 1 if binary else y

    return load_by_name
