"""What differs between standard, ν and L1 problems when the driver certifies a solver's iterate.

engine/batch/formulations.py is the counterpart for compiled code.
"""

import math
from dataclasses import dataclass

import numpy as np

from svmsolve.certificate.bounds import (
    STALLED_ZERO_WEIGHTS_TOLERANCE,
    ZERO_WEIGHTS_TOLERANCE,
    Certificate,
    KernelProducts,
    certify_iterate,
    compute_kernel_products,
    has_zero_weights,
    require_separable,
)
from svmsolve.certificate.feasibility import build_sparse_feasible_beta, to_feasible
from svmsolve.certificate.l1 import certify_l1, polish_l1_solution
from svmsolve.certificate.nu import certify_nu, estimate_nu_bounds, rescale_nu_certificate, to_nu_feasible
from svmsolve.certificate.objectives import ObjectiveBounds
from svmsolve.certificate.polish.nu_system import polish_nu_solution
from svmsolve.certificate.polish.solution import polish_solution
from svmsolve.certificate.postprocessing import (
    can_have_zero_weights,
    fit_constant_model,
    optimize_intercept,
    optimize_scale,
    postprocess_solution,
)
from svmsolve.certificate.stopping import estimate_bounds
from svmsolve.compute.arrays import Floats
from svmsolve.errors import NotSeparableError
from svmsolve.problem.problem import Iterate, Problem

MAX_NU_POLISH_GAP = 0.1  # with a larger gap, the rows' zones are too uncertain to attempt the polish


@dataclass(frozen=True)
class Formulation:
    """C-SVC, ε-SVR and one-class SVM under the L2 penalty. The subclasses override what differs."""

    problem: Problem

    def project_feasible(self, beta: Floats) -> Floats:
        return to_feasible(self.problem.terms, beta)

    def estimate_bounds(
        self, beta: Floats, residuals: Floats, b: float, margin_parameter: float, norm_squared: float
    ) -> ObjectiveBounds:
        """The objectives of a kernel model, from the solver's own values."""
        return estimate_bounds(self.problem.terms, beta, residuals, b, norm_squared, norm_squared)

    def may_have_no_margin(self, estimate: ObjectiveBounds) -> bool:
        """Whether there may be no margin. Only a certificate can prove that."""
        return (self.problem.is_hard_margin or can_have_zero_weights(self.problem)) and estimate.gap >= 1

    def certify(self, point: Iterate, cached_products: KernelProducts | None) -> Certificate:
        """Raises NotSeparableError if the certificate proves that there is no margin."""
        certificate = certify_iterate(self.problem, point, cached_products)
        if self.problem.is_hard_margin:
            require_separable(self.problem, certificate)
        return postprocess_solution(self.problem, certificate)

    def polish_solution(
        self, point: Iterate, cached_products: KernelProducts | None, tol: float, max_rows: int
    ) -> Certificate:
        """The certificate of the exact solution near `point` if it is found, and otherwise of `point`."""
        if point.w is None:  # reused by `certify` if polishing fails
            cached_products = KernelProducts(
                point.beta, compute_kernel_products(self.problem.data.gram, point.beta, cached_products)
            )
        exact = polish_solution(self.problem, point, cached_products, max_rows)
        return exact if exact is not None and exact.gap <= tol else self.certify(point, cached_products)

    def list_baseline_models(self, certificates: list[Certificate]) -> list[Certificate]:
        """Simpler models that may have a lower objective than `certificates`, for an unconverged solve."""
        if self.problem.is_one_class and certificates:  # its baseline would cost a pass, and is no better
            return []
        return [
            *(optimize_scale(self.problem, certificate) for certificate in certificates),
            fit_constant_model(self.problem),
        ]

    def convert_solution(self, certificate: Certificate, has_limit: bool) -> Certificate:
        """The final certificate. `has_limit` says whether max_iter or time_limit may have ended the solve."""
        return certificate


class L1Formulation(Formulation):
    """The L1 and elastic-net penalties."""

    def certify(self, point: Iterate, cached_products: KernelProducts | None) -> Certificate:
        return certify_l1(self.problem, point)

    def polish_solution(
        self, point: Iterate, cached_products: KernelProducts | None, tol: float, max_rows: int
    ) -> Certificate:
        exact = polish_l1_solution(self.problem, point)
        return exact if exact is not None and exact.gap <= tol else self.certify(point, cached_products)

    def list_baseline_models(self, certificates: list[Certificate]) -> list[Certificate]:
        problem = self.problem
        b = optimize_intercept(problem.terms, problem.terms.target)
        return [certify_l1(problem, Iterate(np.zeros(problem.n), np.zeros(problem.linear.rows.d), b))]


class NuFormulation(Formulation):
    """ν-SVC and ν-SVR."""

    def project_feasible(self, beta: Floats) -> Floats:
        return to_nu_feasible(self.problem, beta)

    def estimate_bounds(
        self, beta: Floats, residuals: Floats, b: float, margin_parameter: float, norm_squared: float
    ) -> ObjectiveBounds:
        return estimate_nu_bounds(self.problem, beta, residuals, margin_parameter, norm_squared)

    def may_have_no_margin(self, estimate: ObjectiveBounds) -> bool:
        return self.problem.is_linear and not self.problem.is_regression and 0 <= estimate.primal < math.inf

    def certify(self, point: Iterate, cached_products: KernelProducts | None) -> Certificate:
        certificate = certify_nu(self.problem, point, cached_products)
        self._require_margin(certificate, ZERO_WEIGHTS_TOLERANCE)
        return certificate

    def polish_solution(
        self, point: Iterate, cached_products: KernelProducts | None, tol: float, max_rows: int
    ) -> Certificate:
        certificate = self.certify(point, cached_products)
        exact = (
            polish_nu_solution(self.problem, certificate, max_rows)
            if certificate.gap < MAX_NU_POLISH_GAP
            else None
        )
        return exact if exact is not None and exact.gap <= max(tol, certificate.gap) else certificate

    def list_baseline_models(self, certificates: list[Certificate]) -> list[Certificate]:
        problem = self.problem
        if certificates and not problem.is_regression:
            return []
        beta = np.zeros(problem.n)
        if not problem.is_regression:  # β = 0 is infeasible for ν-SVC
            beta = np.sum([build_sparse_feasible_beta(side) for side in problem.sides], axis=0)
        return [certify_nu(problem, problem.build_iterate(beta, 0.0))]

    def convert_solution(self, certificate: Certificate, has_limit: bool) -> Certificate:
        """Rescale to the equivalent C-SVC or ε-SVR."""
        if not has_limit:
            self._require_margin(certificate, STALLED_ZERO_WEIGHTS_TOLERANCE)
        kernel = self.problem.data.kernel
        if not self.problem.is_regression and certificate.norm_squared <= 0 and kernel.is_indefinite:
            raise NotSeparableError(
                f"the {kernel.name} kernel leaves these classes no margin (rho <= 0), since it is not "
                "positive semidefinite on them; raise nu, lower gamma, or use another kernel"
            )
        return rescale_nu_certificate(self.problem, certificate)

    def _require_margin(self, certificate: Certificate, threshold: float) -> None:
        problem = self.problem
        if (
            not problem.is_regression
            and certificate.primal >= 0
            and has_zero_weights(problem, certificate, threshold)
        ):
            nu = problem.nu_bound / problem.terms.cost.sum()
            raise NotSeparableError(
                f"the classes overlap too much for nu={nu:g}, which leaves no margin (rho = 0); raise nu"
            )


def get_formulation(problem: Problem) -> Formulation:
    if problem.has_margin_parameter:
        return NuFormulation(problem)
    return L1Formulation(problem) if problem.l1 else Formulation(problem)
