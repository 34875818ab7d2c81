"""`device="cuda"` through the estimators, model files and the command line."""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from command_line import run_cli, run_cli_json
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_regression_data, make_two_blobs
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file, make_blobs

import svmsolve
from svmsolve import SVC, SVCCV, SVR, SVRCV, NuSVC, NuSVR, OneClassSVM, TooLargeError, UnsupportedError
from svmsolve.compute.cuda import gram, scoring
from svmsolve.compute.cuda import runtime as cuda
from svmsolve.solvers.smo.cuda.working_sets import DeviceWorkingSets

X3, Y3 = make_blobs(150, 4, centers=3, cluster_std=4, random_state=0)


@pytest.fixture
def device_calls(monkeypatch):
    """The names of the device's entry points, as they are called."""
    calls = []

    def record_calls(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: calls.append(name) or method(*arguments))

    record_calls(DeviceWorkingSets, "optimize_working_set")
    record_calls(scoring.DeviceExpansion, "compute_decision_values")
    return calls


@pytest.mark.parametrize(
    "estimator",
    [
        SVC(decision_function_shape="ovo"),
        SVC(multiclass="ovr"),
        SVC(probability=True),
        NuSVC(),
        SVR(),
        NuSVR(),
        OneClassSVM(),
        SVCCV(Cs=[0.1, 1], gammas=[0.02], cv=2),
        SVRCV(Cs=[0.1, 1], gammas=[0.02], cv=2),
    ],
    ids=repr,
)
@pytest.mark.extended
def test_estimators_match_the_cpu(runtime, device_calls, estimator):
    X, y = make_regression_data(150) if "SVR" in type(estimator).__name__ else (X3, Y3)
    on_cpu = clone(estimator).set_params(tol=1e-8).fit(X, y)
    assert not device_calls
    on_gpu = clone(on_cpu).set_params(device="cuda").fit(X, y)
    assert "optimize_working_set" in device_calls
    assert on_gpu.gap_ <= 1e-8
    method = next(name for name in ("predict_proba", "decision_function", "predict") if hasattr(on_cpu, name))
    device_calls.clear()
    assert_allclose(getattr(on_gpu, method)(X + 0.1), getattr(on_cpu, method)(X + 0.1), atol=1e-3)
    assert device_calls
    if hasattr(on_cpu, "cv_results_"):
        assert_allclose(
            on_gpu.cv_results_["mean_test_score"], on_cpu.cv_results_["mean_test_score"], atol=1e-4
        )


@pytest.mark.parametrize("estimator", [SVC(), SVC(multiclass="ovr"), SVR()], ids=repr)
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_set_params_moves_prediction_to_the_device(runtime, device_calls, monkeypatch, estimator, storage):
    monkeypatch.setattr(scoring, "MAX_TILE_BYTES", 2**14)
    monkeypatch.setattr(scoring, "MAX_CHUNK_ROWS", 70)
    fitted = clone(estimator).fit(storage(X3), Y3)
    expected = fitted.model_.decision_function(X3)
    assert_allclose(
        fitted.set_params(device="cuda").model_.decision_function(storage(X3)), expected, atol=1e-12
    )
    assert len(device_calls) > 2


@pytest.mark.extended
def test_a_device_model_predicts_without_a_device(runtime, device_calls, monkeypatch, tmp_path):
    fitted = SVC(device="cuda").fit(X3, Y3)
    expected = fitted.decision_function(X3)
    svmsolve.save(fitted, tmp_path / "model")
    assert_allclose(
        svmsolve.load(tmp_path / "model", device="cuda").decision_function(X3), expected, atol=1e-12
    )
    pickled = pickle.dumps(fitted)
    assert b"cupy" not in pickled

    def raise_missing_device():
        raise UnsupportedError("no GPU")

    monkeypatch.setattr(cuda, "get_runtime", raise_missing_device)
    device_calls.clear()
    for restored in pickle.loads(pickled), svmsolve.load(tmp_path / "model"):
        assert_allclose(restored.decision_function(X3), expected, atol=1e-12)
    assert not device_calls


def test_small_and_linear_problems_stay_on_the_cpu(runtime, device_calls, monkeypatch):
    SVC(kernel="linear", device="cuda").fit(X3, Y3).predict(X3)
    monkeypatch.setattr(gram, "MIN_DEVICE_WORK", 1e9)
    SVC(device="cuda").fit(X3, Y3).predict(X3)
    assert not device_calls


def test_the_command_line(runtime, device_calls, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    dump_svmlight_file(X3, Y3, "rows.svm", zero_based=False)
    for command in "train", "tune --Cs 1 --gammas 0.02 --folds 2":
        device_calls.clear()
        assert run_cli_json(f"{command} rows.svm --kernel rbf --device cuda -o rows.model")["gap"] <= 1e-4
        assert "optimize_working_set" in device_calls
    for command in (
        "predict rows.model rows.svm",
        "evaluate rows.model rows.svm",
        "zones rows.svm --model rows.model",
    ):
        device_calls.clear()
        assert run_cli(f"{command} --device cuda").stdout == run_cli(command).stdout
        assert device_calls


def test_missing_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(UnsupportedError, match=r"needs CuPy .*svmsolve\[gpu\]"):
        SVC(device="cuda").fit(X3, Y3)


def test_a_missing_gpu_is_named(monkeypatch):
    def get_device():
        raise RuntimeError("cudaErrorNoDevice")

    api = SimpleNamespace(getDevice=get_device, CUDARuntimeError=RuntimeError)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=api)))
    with pytest.raises(UnsupportedError, match=r"needs an NVIDIA GPU .*cudaErrorNoDevice"):
        svmsolve.solve(*make_two_blobs(), kernel="rbf", device="cuda")


def test_a_failed_allocation_gives_its_size(gpu):
    with pytest.raises(TooLargeError, match="8,000,000,000,000 bytes"), gpu.activate():
        gpu.xp.empty(10**12)


def test_a_fit_keeps_within_a_memory_limit(gpu):
    X, y = make_two_blobs(40_000, 8)
    pool = gpu.xp.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.used_bytes() + 100 * 2**20)
    try:
        fitted = SVC(gamma=1, device="cuda").fit(X, y)
        assert_allclose(fitted.decision_function(X), fitted.solutions_[0].scores, atol=1e-9)
    finally:
        pool.set_limit(0)
    assert fitted.gap_ <= 1e-4


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("estimator", [SVC(), SVR(), SVCCV(Cs=[1], gammas=[0.02], cv=2)], ids=repr)
def test_device_arrays_give_the_numpy_result(gpu, library, estimator):
    module = pytest.importorskip(library)
    arrays = X3, Y3, 1.0 + np.arange(150) % 2
    X, y, weights = (
        module.asarray(array, **{"device": "cuda"} if library == "torch" else {}) for array in arrays
    )
    if library == "torch":
        X.requires_grad_()
    expected = clone(estimator).set_params(device="cuda").fit(*arrays)
    fitted = clone(expected).fit(X, y, weights)
    assert_array_equal(fitted.predict(X), expected.predict(X3))
    assert fitted.score(X, y, weights) == expected.score(*arrays)
    fit = svmsolve.solve(X, y == 0, kernel="rbf", sample_weight=weights, device="cuda")
    assert_allclose(fit.decision_function(X), fit.scores, atol=1e-12)
