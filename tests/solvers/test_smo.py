"""SMO's working-set loop and its pair steps, called directly because a fallback would mask a stall."""

import numpy as np
import pytest
from samples import make_two_blobs
from sklearn.metrics.pairwise import rbf_kernel

from svmsolve.compute.kernel.caches import CacheBuffer
from svmsolve.compute.matrix.rows import Rows
from svmsolve.problem.kernels import Kernel
from svmsolve.problem.qp_terms import QPTerms
from svmsolve.solvers.smo import working_sets
from svmsolve.solvers.smo.pair_steps import solve_working_set
from svmsolve.solvers.smo.state import DualState, NuState

ROW_COUNT = 3000  # more than one working set holds
MAX_STEPS = 50_000


def run_outer_iteration(state, kkt_tolerance, seed=0):
    """Optimize `state` to a KKT violation of `kkt_tolerance`, and return the number of working sets."""
    X, _ = make_two_blobs(ROW_COUNT, 30, seed=seed)
    gram = Kernel("rbf", gamma=0.1).create_cpu_gram(Rows.from_matrix(X)).to_float32()
    return len(
        list(
            working_sets.optimize_active_set(gram, state, kkt_tolerance, CacheBuffer(1e8), lambda work: False)
        )
    )


def make_regression_state(targets):
    cost = np.full(ROW_COUNT, 1000.0)
    terms = QPTerms(targets, -cost, cost, cost, epsilon=0.1)
    return DualState(np.arange(ROW_COUNT), terms, np.zeros(ROW_COUNT), targets.copy())


@pytest.mark.parametrize("seed", range(4))
def test_outlier_target_does_not_stall_outer_iteration(seed):
    targets = np.random.default_rng(seed).normal(scale=5, size=ROW_COUNT)
    targets[seed] = 500
    state = make_regression_state(targets)
    state.beta[-2:] = 1, -1  # free variables, which keep b within the range of the other targets
    run_outer_iteration(state, 0.3, seed)
    assert state.find_max_violation()[0] <= 0.3


def test_nu_outer_iteration_finds_violating_pair_within_one_class():
    """Only the positive class has a violating pair, and the row that must decrease ranks last."""
    y = np.repeat([1.0, -1.0], ROW_COUNT // 2)
    beta = y * (np.arange(ROW_COUNT) % 2)
    beta[1] = 0.5
    gradient = np.where(y > 0, np.where(beta > 0, 1.0, 30.0), np.where(beta < 0, 0.4, -0.4))
    gradient[1] = 0
    gradient[3 : ROW_COUNT // 2 : 2] = 29.5
    terms = QPTerms(np.zeros(ROW_COUNT), np.minimum(y, 0), np.maximum(y, 0), np.ones(ROW_COUNT))
    state = NuState(np.arange(ROW_COUNT), terms, beta, gradient, is_regression=False)
    run_outer_iteration(state, 5.0)
    assert state.find_max_violation()[0] <= 5.0


@pytest.mark.extended
def test_outer_iteration_terminates_under_gradient_noise(monkeypatch):
    state = make_regression_state(np.random.default_rng(0).normal(size=ROW_COUNT))
    rng = np.random.default_rng(1)
    original_step = working_sets.MultipleWorkingSets.optimize_working_set

    def step_with_noise(*arguments):
        work = original_step(*arguments)
        state.gradient += 1e-4 * rng.normal(size=ROW_COUNT)
        return work

    monkeypatch.setattr(working_sets.MultipleWorkingSets, "optimize_working_set", step_with_noise)
    assert run_outer_iteration(state, 1e-6) < 1000
    assert state.find_max_violation()[0] < 0.01


@pytest.mark.parametrize("seed", range(10))
def test_pair_step_count_is_bounded_on_duplicate_regression_rows(seed):
    rng = np.random.default_rng(seed)
    indices = np.arange(100) % 50
    K = rbf_kernel(rng.normal(size=(50, 4))).astype(np.float32)[indices][:, indices]
    targets = rng.normal(size=50)[indices]
    ones = np.ones(100)
    terms = QPTerms(targets, -ones, ones, ones, epsilon=0.1)
    _, step_count = solve_working_set(np.ascontiguousarray(K), terms, np.zeros(100), targets, 1e-4, MAX_STEPS)
    assert step_count < MAX_STEPS
