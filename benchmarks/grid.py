"""The grid of LIBSVM's guide, on 10,000 standardized rows: C from 2⁻⁵ to 2¹⁵, gamma from 2⁻¹⁵ to 2³."""

from functools import partial
from itertools import product

from sklearn.preprocessing import scale
from sklearn.svm import SVC

import svmsolve
from benchmarks.datasets import has_dataset, load_dataset
from benchmarks.harness import (
    BASELINE_CACHE_MEGABYTES,
    Table,
    fork_worker,
    format_speedup,
    format_time,
    time_once,
)

DATASETS = ["magic04", "cod-rna_std", "covtype", "credit_default"]
ROW_COUNT = 10_000
# A grid point is (log₂ C, log₂ gamma).
FULL_GRID = list(product(range(-5, 16, 2), range(-15, 4, 2)))
COARSE_GRID = list(product((-5, 5, 15), (-15, -9, -3, 3)))
TIMEOUT_FACTOR = 3  # the baseline's timeout, as a multiple of svmsolve's time
COLUMNS = ["data", "certified", "all cells", "slowest cell"]


def _iter_datasets(directory):
    for name in DATASETS:
        if has_dataset(directory, name):
            X, y = load_dataset(directory, name, row_count=ROW_COUNT, dense=True)
            X = scale(X)
            svmsolve.SVC(C=2**15).fit(X[:2500], y[:2500])  # JIT warm-up
            yield name, X, y


def _format_point(point):
    return f"C=2^{point[0]}, gamma=2^{point[1]}"


def _time_grid(X, y, grid):
    """Return svmsolve's fit time by grid point, and the summary cells."""
    fit_times, certified_count = {}, 0
    for point in grid:
        model = svmsolve.SVC(C=2.0 ** point[0], gamma=2.0 ** point[1])
        fit_times[point], _ = time_once(partial(model.fit, X, y))
        certified_count += model.solutions_[0].certified
    slowest = max(grid, key=fit_times.get)
    return fit_times, (
        f"{certified_count} of {len(grid)}",
        format_time(sum(fit_times.values())),
        f"{format_time(fit_times[slowest])} ({_format_point(slowest)})",
    )


def _time_baseline(X, y, point, timeout):
    """Return scikit-learn's fit time, or `timeout` if it takes longer."""
    baseline = SVC(C=2.0 ** point[0], gamma=2.0 ** point[1], cache_size=BASELINE_CACHE_MEGABYTES)
    with fork_worker(lambda sender: sender.send(time_once(partial(baseline.fit, X, y))[0])) as receiver:
        return receiver.recv() if receiver.poll(timeout) else timeout


def run_coarse_suite(directory):
    table = Table("grid", [*COLUMNS, "least lead on SVC"])
    for name, X, y in _iter_datasets(directory):
        fit_times, cells = _time_grid(X, y, COARSE_GRID)
        min_speedup, point = min(
            (_time_baseline(X, y, point, TIMEOUT_FACTOR * fit_time) / fit_time, point)
            for point, fit_time in fit_times.items()
        )
        if min_speedup > 0.999 * TIMEOUT_FACTOR:  # the baseline timed out at every point
            table.add_row(name, *cells, f"over {TIMEOUT_FACTOR}x")
        else:
            table.add_row(name, *cells, f"{format_speedup(min_speedup)} ({_format_point(point)})")
    return [table]


def run_full_suite(directory):
    table = Table("grid-whole", COLUMNS)
    for name, X, y in _iter_datasets(directory):
        table.add_row(name, *_time_grid(X, y, FULL_GRID)[1])
    return [table]
