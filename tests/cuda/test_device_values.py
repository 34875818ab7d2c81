"""Kernel values and products on the device, against SciPy's."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from reference import compute_reference_kernel
from samples import make_two_blobs

from svmsolve import TooLargeError
from svmsolve.compute.cuda import matrix
from svmsolve.compute.cuda.gram import DeviceGram
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.kernels import Kernel


@pytest.fixture(params=["scalar", "tensor cores"])
def instruction_set(request, runtime, monkeypatch):
    capability = 75 if request.param == "scalar" else 90
    if runtime.xp is not np and runtime.compute_capability < capability:
        pytest.skip("this GPU lacks the instructions")
    monkeypatch.setattr(runtime, "compute_capability", capability)


def assert_values_match(kernel, X, storage=np.asarray, double_error=1e-13, single_error=1e-5):
    gram = DeviceGram(kernel.formula, Rows.from_matrix(storage(X)))
    K = compute_reference_kernel(kernel, X, X)
    random = np.random.default_rng(0)
    sources, targets = random.permutation(len(X))[:139], random.permutation(len(X))[:131]
    coef = random.normal(size=len(sources))
    expected = K[sources][:, targets]
    for each, error in (gram, double_error), (gram.to_float32(), single_error):
        tolerance = error * abs(K).max()
        assert_allclose(each.compute_block(sources, targets), expected, rtol=0, atol=tolerance)
        assert_allclose(
            each.compute_product(sources, coef, targets), coef @ expected, rtol=0, atol=12 * tolerance
        )
        assert_allclose(
            each.take_subset(targets).compute_square_block(np.arange(3)),
            K[np.ix_(*[targets[:3]] * 2)],
            atol=tolerance,
        )


@pytest.mark.parametrize("name", ["rbf", "laplacian", "poly", "sigmoid"])
@pytest.mark.parametrize("width", [1, 37])
@pytest.mark.extended
def test_values_match_the_formula(instruction_set, name, width):
    assert_values_match(Kernel(name, 1 / width, 3, 0.5), make_two_blobs(150, width)[0])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.sampled(1)
def test_features_outside_the_float16_range(instruction_set, scale):
    assert_values_match(Kernel("rbf", 0.2 / scale**2), scale * make_two_blobs(150, 5)[0])


def test_distances_do_not_cancel_in_clusters_far_from_the_centre(instruction_set):
    X, _ = make_two_blobs(150, 4)
    X[::2] += 1000
    # The error is that of storing a feature near 500. Cancellation would give 1e-10 and 0.1.
    assert_values_match(Kernel("rbf", 0.5), X, double_error=1e-12, single_error=5e-4)


@pytest.mark.parametrize(
    "storage", [sp.csr_array, np.asfortranarray, lambda X: X.astype(np.float32), lambda X: X.astype(np.uint8)]
)
def test_every_storage_is_uploaded_in_chunks(runtime, monkeypatch, storage):
    monkeypatch.setattr(matrix, "CHUNK_CELLS", 1000)
    X = np.random.default_rng(0).poisson(0.3, (150, 20)).astype(float)
    assert_values_match(Kernel("rbf", 0.1), X, storage)


def test_a_small_workspace_gives_the_same_values(runtime, monkeypatch):
    monkeypatch.setattr(matrix, "GROUP_SIZE", 50)
    monkeypatch.setattr(runtime, "get_workspace_bytes", lambda: 2000)
    assert_values_match(Kernel("rbf", 0.3), make_two_blobs(150)[0])


def test_rows_that_do_not_fit_are_rejected_with_their_size(runtime):
    X = sp.eye_array(20_000, 10_000_000, format="csr")
    with pytest.raises(TooLargeError, match=r"needs 2,400,000 MB .* 20,000 rows .* stored dense"):
        DeviceGram(Kernel("rbf").formula, Rows.from_matrix(X))
