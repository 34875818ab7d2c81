"""A large memmap is read in place."""

import tracemalloc

import numpy as np
import pytest

import svmsolve


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.extended
def test_memmap_is_not_copied(tmp_path, order):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60_000, 200), np.float32)
    y = X[:, :5].sum(axis=1) + rng.normal(size=len(X)) > 0
    np.save(tmp_path / "X.npy", np.asarray(X, order=order))
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    expected = svmsolve.solve(np.asarray(X, order=order), y)  # also compiles, outside the traced region
    tracemalloc.start()
    try:
        fit = svmsolve.solve(mapped, y)
        predicted = fit.predict(mapped)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.75 * X.nbytes
    assert fit.certified and fit.primal == pytest.approx(expected.primal, rel=fit.tol)
    assert np.array_equal(predicted != y, fit.zones == svmsolve.Zone.MISCLASSIFIED)


def test_memmap_that_requires_conversion_is_rejected(tmp_path):
    mapped = np.memmap(tmp_path / "X", np.float16, "w+", shape=(100_000, 100))
    with pytest.raises(svmsolve.InputError, match="store it as float32"):
        svmsolve.solve(mapped, np.arange(len(mapped)) % 2)
