"""Dask input on two worker processes."""

import logging
import os
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import svmsolve

NAMES, FILES = list("abcdefgh"), 6


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # its health page, on any free port
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def parquet_dataset(tmp_path_factory):
    """A directory of Parquet files, and the in-memory solution."""
    directory, rng = tmp_path_factory.mktemp("parquet"), np.random.default_rng(1)
    X = rng.normal(size=(60_000, len(NAMES))).astype(np.float32)
    y = X[:, :3].sum(axis=1) + rng.normal(size=len(X)) > 1
    for k, index in enumerate(np.array_split(np.arange(len(X)), FILES)):
        pd.DataFrame(X[index], columns=NAMES).assign(label=y[index]).to_parquet(directory / f"{k}.parquet")
    return directory, svmsolve.solve(X, y)


@pytest.mark.extended
def test_objective_matches_in_memory(client, parquet_dataset):
    directory, expected = parquet_dataset
    frame, client_pid = dd.read_parquet(directory), os.getpid()

    def assert_on_worker(partition):
        assert os.getpid() != client_pid
        return partition

    frame = frame.map_partitions(assert_on_worker, meta=frame._meta)
    fit = svmsolve.solve(frame[NAMES], frame["label"])
    assert fit.certified and fit.passes <= 8
    assert fit.primal == pytest.approx(expected.primal, rel=fit.tol)
    error_count = (fit.predict(frame[NAMES]) != frame["label"]).sum().compute()
    assert error_count == fit.zone_counts[svmsolve.Zone.MISCLASSIFIED] == (fit.zones == 4).sum().compute()


@pytest.mark.extended
@pytest.mark.parametrize("options", [{}, {"loss": "squared_hinge"}, {"kernel": "rbf", "C": 0.1}], ids=str)
def test_solve_survives_killed_worker(client, parquet_dataset, tmp_path, options):
    directory, _ = parquet_dataset
    client.wait_for_workers(2)
    workers = set(client.run(os.getpid).values())

    def read_partition(log, k):
        if k == FILES // 2:
            with log.open("a") as file:
                file.write(f"{os.getpid()}\n")
            if len(log.read_text().split()) == 3:  # in the third pass, the first that certifies
                os._exit(1)
        return pd.read_parquet(directory / f"{k}.parquet")

    log = tmp_path / "readers"
    frame = dd.from_map(partial(read_partition, log), range(FILES), meta=read_partition(log, 0).iloc[:0])
    frame = frame[frame["a"] > 1]
    fit = svmsolve.solve(frame[NAMES], frame["label"], **options)
    readers = list(map(int, log.read_text().split()))
    rows = pd.read_parquet(directory).query("a > 1")
    expected = svmsolve.solve(rows[NAMES], rows["label"], **options)
    assert len(readers) > fit.passes
    assert readers[2] in workers - set(client.run(os.getpid).values())
    assert fit.certified
    assert fit.primal == pytest.approx(expected.primal, rel=fit.tol)


@pytest.mark.extended
def test_worker_error_propagates_to_caller(client, parquet_dataset):
    frame = dd.read_parquet(parquet_dataset[0])
    with pytest.raises(svmsolve.InputError, match=r"partition \d: X holds NaN at row \d+, column 'c'"):
        svmsolve.solve(frame.assign(c=frame["c"].where(frame["c"] < 3))[NAMES], frame["label"])
