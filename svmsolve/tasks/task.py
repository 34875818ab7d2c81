"""The base class of tasks, which build a problem of the general form and then its `Solution`."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from svmsolve.certificate.bounds import Certificate, get_dual_weights
from svmsolve.certificate.kkt import compute_stationarity_residual
from svmsolve.certificate.zones import compute_zone_tolerance
from svmsolve.compute.arrays import EPSILON, Array, Floats, RowIndex
from svmsolve.compute.matrix.rows import Rows
from svmsolve.engine.reporting import SolveInfo
from svmsolve.engine.solve import solve_problem
from svmsolve.problem.data import PreparedData
from svmsolve.problem.problem import Problem
from svmsolve.problem.spec import ProblemSpec, validate_spec
from svmsolve.results.row_results import RowResults
from svmsolve.results.scorers import KernelScorer, LinearScorer, Scorer
from svmsolve.results.solution import Solution, build_solution
from svmsolve.solvers.protocol import Settings


class ScoreScale(NamedTuple):
    """The solvers' tolerances assume scores of order 1. A score in user units is center + unit × theirs."""

    center: float
    unit: float  # a power of two, so that scaling is exact

    @classmethod
    def from_magnitude(cls, center: float, magnitude: float) -> "ScoreScale":
        return cls(center, 2.0 ** round(math.log2(magnitude)) if magnitude > 0 else 1.0)

    def unscale_certificate(self, certificate: Certificate) -> Certificate:
        if self == IDENTITY_SCALE:
            return certificate
        unit = self.unit
        return replace(
            certificate,
            beta=unit * certificate.beta,
            w=None if certificate.w is None else unit * certificate.w,
            b=self.center + unit * certificate.b,
            products=unit * certificate.products,
            norm_squared=unit**2 * certificate.norm_squared,
            primal=unit**2 * certificate.primal,
            dual=unit**2 * certificate.dual,
            margin_parameter=None
            if certificate.margin_parameter is None
            else unit * certificate.margin_parameter,
        )

    def unscale_tolerance(self, tolerance: float) -> float:
        """Adding the center rounds each score once more."""
        return self.unit * tolerance + 4 * EPSILON * abs(self.center)


IDENTITY_SCALE = ScoreScale(0.0, 1.0)


@dataclass(frozen=True, eq=False)
class Task(ABC):
    data: PreparedData
    weights: Floats
    form: ProblemSpec
    _: KW_ONLY
    scale: ScoreScale = IDENTITY_SCALE
    # Without rows, a kernel solution has no scorer. The multiclass model that contains it supplies one.
    rows: Rows | None = None
    columns: tuple[str, ...] | None = None
    index: RowIndex | None = None

    @abstractmethod
    def build_problem(self, C: float) -> Problem:
        """On the solvers' scale."""

    @abstractmethod
    def _get_classes(self) -> Array:
        """The model's `classes`."""

    def _get_margin_parameter(self, certificate: Certificate) -> float | None:
        """The fitted ε or ρ, from a certificate in user units."""
        return certificate.margin_parameter

    @abstractmethod
    def _build_row_results(
        self, tolerance: float, beta: Floats, scores: Floats, margin_parameter: float | None
    ) -> RowResults: ...

    @cached_property
    def problem(self) -> Problem:
        return self.build_problem(self.form.C)

    def get_problem(self, C: float) -> Problem:
        return self.problem if C == self.form.C else self.build_problem(C)

    def with_parameters(self, **changes: float) -> Self:
        """The same task with another C, epsilon or nu. It shares the prepared data."""
        form = replace(self.form, **changes)  # type: ignore[arg-type]
        validate_spec(form)
        return replace(self, form=form)

    def solve(self, settings: Settings) -> Solution:
        return self.create_solution(*solve_problem(self.problem, settings))

    def create_solution(self, certificate: Certificate, run: SolveInfo) -> Solution:
        tolerance = self.scale.unscale_tolerance(compute_zone_tolerance(self.problem, certificate))
        certificate = self.scale.unscale_certificate(certificate)
        margin_parameter = self._get_margin_parameter(certificate)
        return build_solution(
            certificate,
            self._build_row_results(tolerance, certificate.beta, certificate.scores, margin_parameter),
            self.data.doubt,
            form=self.form,
            classes=self._get_classes(),
            n_features=0 if self.rows is None else self.rows.d,
            run=run,
            margin_parameter=margin_parameter,
            columns=self.columns,
            scorer=self._build_scorer(certificate),
            index=self.index,
            weights=1.0 if (self.weights == 1).all() else self.weights.copy(),
            stationarity=self._compute_stationarity(certificate),
        )

    def _compute_stationarity(self, certificate: Certificate) -> float:
        if certificate.w is None:
            return 0.0
        dual_weights = get_dual_weights(self.problem, certificate)
        return compute_stationarity_residual(certificate.w, dual_weights, self.form.l1_ratio)

    def _build_scorer(self, certificate: Certificate) -> Scorer | None:
        if certificate.w is not None:
            return LinearScorer(certificate.w[None], np.array([certificate.b]))
        if self.rows is None:
            return None
        has_zero_w = self.form.task == "one_class" and certificate.degenerate  # Σβφ(x) is rounding error
        support = np.empty(0, np.intp) if has_zero_w else np.flatnonzero(certificate.beta)
        coef = certificate.beta[support, None]
        return KernelScorer.from_support(self.form.kernel, self.rows, support, coef, certificate.b)
