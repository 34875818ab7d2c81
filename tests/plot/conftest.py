import pytest
from plot_helpers import create_axes


@pytest.fixture
def ax():
    return create_axes()
