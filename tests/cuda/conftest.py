import shutil

import pytest
from emulator import EmulatedRuntime

from svmsolve.compute.cuda import gram
from svmsolve.compute.cuda import runtime as cuda


@pytest.fixture(autouse=True)
def offload_every_size(monkeypatch):
    monkeypatch.setattr(gram, "MIN_DEVICE_WORK", 0)


@pytest.fixture
def gpu():
    if not cuda.is_cuda_available():
        pytest.skip("no GPU is available")
    return cuda.get_runtime()


@pytest.fixture
def emulator(monkeypatch):
    if shutil.which("g++") is None:
        pytest.skip("the CUDA emulator needs g++")
    emulated = EmulatedRuntime()
    monkeypatch.setattr(cuda, "get_runtime", lambda: emulated)
    return emulated


@pytest.fixture(params=["emulator", "gpu"])
def runtime(request):
    return request.getfixturevalue(request.param)
