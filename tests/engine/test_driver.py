"""The driver and the convergence monitor, with stub solvers."""

import numpy as np
import pytest
from samples import make_binary_problem, make_two_blobs

from svmsolve import ConvergenceWarning, solve
from svmsolve.certificate.objectives import UNKNOWN_BOUNDS, ObjectiveBounds
from svmsolve.engine.driver import Driver, SolverStage, StallDetector
from svmsolve.engine.monitor import CertifyingMonitor
from svmsolve.engine.reporting import ProgressBar
from svmsolve.problem.problem import Iterate
from svmsolve.solvers.protocol import Candidate, Settings
from svmsolve.solvers.smo import pair_steps

X, Y = make_two_blobs()
ZERO_GAP = ObjectiveBounds(1.0, 1.0)


def make_iterate(w_factor=1.0, alpha_factor=1.0):
    optimum = solve(X, Y)
    return Iterate(alpha_factor * optimum.alpha * Y, w_factor * optimum.w, optimum.b)


def make_stage(name, *iterates, estimate=None, max_stall_iterations=99):
    def generate_candidates():
        for iterate in iterates:
            yield None
            yield Candidate(iterate, estimate, name)

    return SolverStage(generate_candidates(), max_stall_iterations)


def run_driver(*stages, **options):
    settings = Settings(1e-6, should_polish=False, **options)
    monitor = CertifyingMonitor(make_binary_problem(X, Y), settings, "first")
    driver = Driver(monitor, settings, ProgressBar(False))
    status = driver.run_stages(stages)
    result = monitor.create_result(is_at_limit=False)
    return result.certificate, driver.create_info(status, result.bounds, result.solver, None)


def test_solver_estimate_is_not_accepted_as_a_certificate():
    certificate, info = run_driver(make_stage("overconfident", make_iterate(0.7, 0.5), estimate=ZERO_GAP))
    assert info.status == "stalled"
    assert info.history[-1].gap == certificate.gap > 0.1


def test_solve_ends_at_the_first_certified_iterate():
    _, info = run_driver(
        make_stage("first", make_iterate(0.9), make_iterate(), make_iterate(0.5)),
        make_stage("unused", make_iterate()),
    )
    assert (info.status, [record.solver for record in info.history]) == ("converged", ["first", "first"])


def test_stalled_stage_falls_back_and_history_names_both():
    _, info = run_driver(
        make_stage("first", *[make_iterate(0.9)] * 50, max_stall_iterations=3),
        make_stage("second", make_iterate()),
    )
    assert [record.solver for record in info.history] == ["first"] * 4 + ["second"]
    assert (info.status, info.solver) == ("converged", "second")


def test_max_iter_counts_the_iterations_of_all_stages():
    _, info = run_driver(
        make_stage("first", make_iterate(0.8)),
        make_stage("second", make_iterate(0.9), make_iterate()),
        max_iter=2,
    )
    assert info.status == "max_iter"


def test_result_combines_best_primal_and_best_dual_candidates():
    certificate, info = run_driver(
        make_stage("first", make_iterate(0.9, 0.1), make_iterate(0.3, 0.9), make_iterate(-1, 0.2))
    )
    assert info.status == "stalled"
    assert np.array_equal(certificate.w, make_iterate(0.9).w)
    assert certificate.beta == pytest.approx(make_iterate(1, 0.9).beta)


def test_diverging_solver_returns_the_best_constant_model():
    certificate, _ = run_driver(make_stage("first", Iterate(np.full(80, np.nan), np.full(3, np.nan), np.nan)))
    assert not certificate.w.any()
    assert (certificate.b, certificate.primal) == pytest.approx((-1, 64))


@pytest.mark.parametrize(
    ("iterations", "is_stall"),
    [
        ([ObjectiveBounds(10, 9), ObjectiveBounds(10, 9.3), ObjectiveBounds(10, 9.4)], True),
        ([ObjectiveBounds(10, 9), ObjectiveBounds(10, 9.3), ObjectiveBounds(10, 9.6)], False),
        ([ObjectiveBounds(1e9, 1), ObjectiveBounds(1e9, 1.2), ObjectiveBounds(1e9, 1.6)], False),
        ([ObjectiveBounds(10, 9), UNKNOWN_BOUNDS, UNKNOWN_BOUNDS], False),
    ],
    ids=["slow progress", "gap halves", "dual grows", "no estimate"],
)
def test_stall_detector_requires_progress_in_gap_or_dual(iterations, is_stall):
    detector = StallDetector(max_stall_iterations=2)
    assert [detector.detect_stall(bounds) for bounds in iterations] == [False, False, is_stall]


def test_result_names_the_fallback_when_smo_makes_no_progress(monkeypatch):
    monkeypatch.setattr(pair_steps, "take_steps", lambda *arguments: 0)
    fit = solve(X, Y, kernel="rbf", solver="smo")
    assert (fit.certified, fit.solver) == (True, "newton")


def test_newton_names_an_indefinite_matrix_as_the_cause_of_its_stall():
    with pytest.warns(ConvergenceWarning, match="needs a positive semidefinite kernel"):
        solve(np.tanh(X @ X.T), Y, 10, kernel="precomputed", solver="newton")


def test_backend_stall_is_not_reported_as_unreached_max_iter():
    badly_scaled = X * [1, 1, 1e15]
    with pytest.warns(ConvergenceWarning, match="CLARABEL stalled"):
        solve(badly_scaled, Y, solver="dual", backend="CLARABEL", max_iter=10**6)
