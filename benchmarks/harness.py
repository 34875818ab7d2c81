"""Time and memory measurement, and result tables in Markdown."""

import math
import multiprocessing
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from numba.core.event import install_recorder

REPEAT_SECONDS = 0.4  # a call is repeated for about this long
MAX_REPEATS = 200
SINGLE_RUN_SECONDS = 2.0  # a longer call is timed once
BASELINE_CACHE_MEGABYTES = 4000


def time_once(call):
    """Return the seconds that `call()` takes, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def time_best(call):
    """Return the minimum time of repeated calls, and the last result. Calls that compile are ignored."""
    best_time, total_time = math.inf, 0.0
    for repeat in range(MAX_REPEATS):
        with install_recorder("numba:compile") as compilations:
            elapsed, result = time_once(call)
        if compilations.buffer:
            continue
        best_time, total_time = min(best_time, elapsed), total_time + elapsed
        if elapsed > SINGLE_RUN_SECONDS or (repeat and total_time > REPEAT_SECONDS):
            break
    return best_time, result


@contextmanager
def fork_worker(target, *args):
    """Run `target(sender, *args)` in a forked process, yield the pipe's receiver, and kill it on exit."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=target, args=(sender, *args))
    process.start()
    sender.close()
    try:
        yield receiver
    finally:
        process.kill()
        process.join()


def get_peak_memory():
    """This process's peak resident memory in bytes. On Linux, getrusage would include the parent's peak."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS


def format_time(seconds, accuracy=None):
    """`accuracy` is a relative duality gap or suboptimality, to show in parentheses."""
    text = f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
    return text if accuracy is None else f"{text} ({accuracy:.0e})"


def format_speedup(ratio):
    return f"{ratio:.1f}x" if ratio < 99.5 else f"{ratio:.0f}x"


def format_mean_speedup(ratios):
    """The geometric mean."""
    return format_speedup(math.exp(sum(map(math.log, ratios)) / len(ratios)) if ratios else math.nan)


def format_shape(X):
    return "{:,} × {:,}".format(*X.shape)


def format_options(options):
    return ", ".join(f"{name}={value}" for name, value in options.items())


@dataclass
class Table:
    """`name` is the table's marker in the docs. `speedups` go into its summary note."""

    name: str
    columns: list
    rows: list = field(default_factory=list)
    notes: list = field(default_factory=list)
    speedups: list = field(default_factory=list)

    def add_row(self, *cells):
        self.rows.append([str(cell) for cell in cells])
        print(f"{self.name}: {' | '.join(self.rows[-1])}", file=sys.stderr, flush=True)

    def record_speedup(self, ratio):
        """Include `ratio` in the summary, and return it formatted as a cell."""
        self.speedups.append(ratio)
        return format_speedup(ratio)

    def with_summary(self):
        if self.speedups:
            mean, minimum = format_mean_speedup(self.speedups), format_speedup(min(self.speedups))
            self.notes.append(f"Geometric mean lead {mean}; least {minimum}.")
        return self

    def __str__(self):
        rows = [self.columns, ["---"] * len(self.columns), *self.rows]
        return "\n\n".join(["\n".join(f"| {' | '.join(row)} |" for row in rows), *self.notes])
