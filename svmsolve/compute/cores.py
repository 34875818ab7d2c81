"""The number of CPU cores available to this process."""

import os
import sys
from collections.abc import Mapping
from functools import cache


def count_usable_cores() -> int:
    # joblib and Dask set this variable to divide the cores among their worker processes.
    limit = _get_environment().get("OMP_NUM_THREADS", "")
    if limit.isdigit() and int(limit) > 0:
        return min(_count_cpus(), int(limit))
    return _count_cpus()


@cache
def _count_cpus() -> int:
    """The count after CPU affinity and container quotas. Cached because it reads several files."""
    import joblib  # slow to import, and small solves do not need it

    return int(joblib.cpu_count())


def _get_environment() -> Mapping[str, str]:
    """Return the environment without the variables that Dask set for its workers.

    A LocalCluster passes variables to its workers by setting them in this process, and never unsets them.
    """
    if "distributed" not in sys.modules:
        return os.environ
    import dask

    worker_variables = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    if all(name in os.environ for name, value in worker_variables.items() if value is not None):
        return _read_initial_environment()
    return os.environ


@cache
def _read_initial_environment() -> Mapping[str, str]:
    import psutil  # installed with distributed

    return dict(psutil.Process().environ())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_cpus.cache_clear)  # a child may have another CPU affinity
