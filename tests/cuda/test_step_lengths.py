import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

from svmsolve.solvers.smo.cuda.step_lengths import optimize_step_lengths


@given(st.integers(0, 2**32 - 1), st.integers(2, 12))
def test_step_lengths_match_bounded_least_squares(seed, set_count):
    random = np.random.default_rng(seed)
    directions = random.normal(size=(60, set_count))
    residual = directions @ random.uniform(-0.5, 1.5, set_count)
    lengths = np.zeros(set_count)
    optimize_step_lengths(directions.T @ directions, directions.T @ residual, lengths)
    assert lengths == pytest.approx(lsq_linear(directions, residual, (0, 1), "bvls").x, abs=1e-6)


def test_a_direction_without_curvature_is_taken_whole_unless_it_descends():
    lengths = np.zeros(3)
    optimize_step_lengths(np.diag([0.0, -1.0, 0.0]), np.array([1.0, 1.0, -1.0]), lengths)
    assert lengths.tolist() == [1, 1, 0]
