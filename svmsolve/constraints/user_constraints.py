"""User-added constraints: their validation, their violations, and their scaled form for a backend."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from svmsolve.compute.arrays import Floats
from svmsolve.constraints.bounds import ConstraintGradients
from svmsolve.errors import InputError
from svmsolve.solvers.qp.formulation import Expression, Formulation

FEASIBILITY_TOLERANCE = 1e-9  # relative to a constraint's sides, since float64 cannot meet an equality
LOOSE_FEASIBILITY_TOLERANCE = 1e-5  # backends target 1e-7 or less; above this, their status is not trusted
PROBE_COUNT = 4  # random directions, since a single one may be parallel to a constraint
ELEMENTWISE_TYPES = (cp.constraints.Inequality, cp.constraints.Equality)  # violations have the sides' shape
SIGNS = {  # convert each constraint type's `expr` to the g of g ≤ 0 or g = 0
    cp.constraints.Inequality: 1,
    cp.constraints.Equality: 1,
    cp.constraints.Zero: 1,
    cp.constraints.NonNeg: -1,
}
EQUALITIES = (cp.constraints.Equality, cp.constraints.Zero)


@dataclass(frozen=True, eq=False)
class UserConstraints:
    formulation: Formulation
    constraints: list[Expression]
    variables: dict[str, Expression]  # the formulation's variables that the constraints use

    @classmethod
    def from_inputs(cls, inputs: Iterable[Any], formulation: Formulation) -> "UserConstraints":
        """Each of `inputs` is a constraint, or a list of them."""
        constraints = [
            constraint
            for item in inputs
            for constraint in (item if isinstance(item, list | tuple) else [item])
        ]
        for number, constraint in enumerate(constraints, 1):
            _require_convex(constraint, number)
        variables = formulation.variables
        _require_connected(constraints, variables)
        used_ids = set().union(*map(_get_variable_ids, constraints))
        return cls(
            formulation, constraints, {name: each for name, each in variables.items() if each.id in used_ids}
        )

    def compute_violations(self) -> list[float]:
        """At the variables' current values."""
        return [float(np.max(constraint.violation(), initial=0.0)) for constraint in self.constraints]

    def are_satisfied(
        self, magnitudes: dict[str, Floats | float], tolerance: float = FEASIBILITY_TOLERANCE
    ) -> bool:
        """Elementwise. `magnitudes` has each variable's typical magnitude, since its value may be 0."""
        steps = {name: tolerance * magnitudes[name] for name in self.variables}
        allowances = (self._compute_allowance(each, tolerance, steps) for each in self.constraints)
        pairs = zip(self.constraints, allowances, strict=True)
        return all(np.all(each.violation() <= allowance) for each, allowance in pairs)

    def _compute_allowance(
        self, constraint: Expression, tolerance: float, steps: dict[str, Floats | float]
    ) -> Floats:
        """The larger of `tolerance` times its sides, and their change when the variables move by `steps`."""
        sizes = [tolerance * abs(side.value) for side in constraint.args]
        rng = np.random.default_rng(0)
        for _ in range(PROBE_COUNT):
            perturbed = {
                id(each): cp.Constant(each.value + steps[name] * rng.uniform(-1, 1, each.shape))
                for name, each in self.variables.items()
            }
            with np.errstate(all="ignore"):  # a step may leave a function's domain
                changes = [abs(side.tree_copy(perturbed).value - side.value) for side in constraint.args]
            sizes += [np.nan_to_num(change, posinf=0.0) for change in changes]
        if not isinstance(constraint, ELEMENTWISE_TYPES):
            sizes = [np.max(size) for size in sizes]
        return np.asarray(reduce(np.maximum, sizes))


def _get_variable_ids(constraint: Expression) -> set[int]:
    return {variable.id for variable in constraint.variables()}


def _require_convex(constraint: Any, number: int) -> None:
    if not isinstance(constraint, cp.Constraint):
        raise InputError(
            f"constraint {number} must be a cvxpy constraint, such as `formulation.w >= 0`, "
            f"got {type(constraint).__name__}"
        )
    if not constraint.is_dcp():
        raise InputError(
            f"constraint {number} is not convex by cvxpy's rules, "
            "which allow convex <= concave, and affine == affine"
        )
    if any(each.attributes["boolean"] or each.attributes["integer"] for each in constraint.variables()):
        raise InputError(f"constraint {number} has an integer variable, so it is not convex")
    if any(parameter.value is None for parameter in constraint.parameters()):
        raise InputError(f"constraint {number} has a parameter with no value")
    constants = (constant.value for constant in constraint.constants())
    if not all(np.isfinite(each.tocoo().data if sp.issparse(each) else each).all() for each in constants):
        raise InputError(f"constraint {number} has NaN or infinity; omit the unbounded entries")


def _require_connected(constraints: list[Expression], variables: dict[str, Expression]) -> None:
    """A constraint may use auxiliary variables, if other constraints connect them to the formulation's."""
    reached = {variable.id for variable in variables.values()}
    unconnected = dict(enumerate(map(_get_variable_ids, constraints), 1))
    while connected := [number for number, ids in unconnected.items() if ids & reached]:
        reached.update(*(unconnected.pop(number) for number in connected))
    if unconnected:
        raise InputError(
            f"constraint {min(unconnected)} does not involve this formulation's variables "
            f"({', '.join(variables)}); each call of formulate creates new ones"
        )


class LinkedConstraints:
    """Links added constraints to a scaled copy of their problem, whose scores are in multiples of `unit`.

    They are rewritten on auxiliary variables of that scale, each linked to the copy by an equality. A large
    column has a tiny weight, and a backend's tolerances would ignore a constraint on it. So the auxiliary w
    is also divided by `column_sizes`, and each affine constraint is rescaled to match.
    """

    def __init__(
        self,
        added: UserConstraints,
        scaled: Formulation,
        unit: float,
        objective_unit: float,
        column_sizes: Floats | float,
    ) -> None:
        self._added = added
        self._multiplier_unit = objective_unit / unit
        self._link_scales = {name: column_sizes if name == "w" else 1.0 for name in added.variables}
        auxiliaries = {
            name: cp.multiply(unit / self._link_scales[name], cp.Variable(each.shape))
            for name, each in added.variables.items()
        }
        self._links = {
            name: cp.multiply(self._link_scales[name] / unit, scaled.parts[name] - each) == 0
            for name, each in auxiliaries.items()
        }
        replacements = {id(added.variables[name]): each for name, each in auxiliaries.items()}
        w = added.variables.get("w")
        self._row_scales = [_estimate_row_scales(each, w, column_sizes) for each in added.constraints]
        self._rewritten = [
            _rewrite_constraint(constraint, replacements, unit, row_scales)
            for constraint, row_scales in zip(added.constraints, self._row_scales, strict=True)
        ]

    @property
    def constraints(self) -> list[Expression]:
        return [*self._links.values(), *self._rewritten]

    def read_gradients(self) -> ConstraintGradients:
        """From the backend's multipliers. This covers every constraint type, but gives no valid bound."""
        gradients = {name: self._link_scales[name] * link.dual_value for name, link in self._links.items()}
        return ConstraintGradients(
            **{name: self._multiplier_unit * gradient for name, gradient in gradients.items()}
        )

    def compute_tangent(self) -> ConstraintGradients:
        """The tangent to λ·g(z) at the variables' current values, which is a lower bound since g is convex.

        A constraint that has no tangent in the formulation's own variables gets λ = 0. The bound still holds.
        """
        names = {variable.id: name for name, variable in self._added.variables.items()}
        total_gradients: dict[str, Any] = {}
        constant = 0.0
        for constraint, rewritten, row_scales in zip(
            self._added.constraints, self._rewritten, self._row_scales, strict=True
        ):
            if type(constraint) not in SIGNS or not _get_variable_ids(constraint) <= names.keys():
                continue
            multiplier = (
                self._multiplier_unit * row_scales * np.reshape(rewritten.dual_value, constraint.shape)
            )
            if not isinstance(constraint, EQUALITIES):
                multiplier = np.maximum(multiplier, 0)
            term = cp.sum(cp.multiply(SIGNS[type(constraint)] * multiplier, constraint.expr))
            gradients = _compute_gradients(term)
            if gradients:
                constant += float(term.value)
            for variable, gradient in gradients.items():
                name = names[variable.id]
                total_gradients[name] = total_gradients.get(name, 0.0) + gradient
                constant -= float(np.sum(gradient * variable.value))
        return ConstraintGradients(**total_gradients, constant=constant)


def _estimate_row_scales(
    constraint: Expression, w: Expression | None, column_sizes: Floats | float
) -> Floats | float:
    """How much dividing w by `column_sizes` shrinks each row of an affine constraint's Jacobian."""
    if w is None or type(constraint) not in SIGNS or not constraint.expr.is_affine():
        return 1.0
    rng = np.random.default_rng(0)

    def evaluate_at(point: dict[int, Floats]) -> Floats:
        return np.asarray(
            constraint.expr.tree_copy({key: cp.Constant(value) for key, value in point.items()}).value
        )

    origin = evaluate_at({id(each): np.zeros(each.shape) for each in constraint.variables()})
    change = scaled_change = np.zeros(constraint.shape)
    for _ in range(PROBE_COUNT):
        point = {id(each): rng.standard_normal(each.shape) for each in constraint.variables()}
        change = change + abs(evaluate_at(point) - origin)
        if id(w) in point:
            point[id(w)] /= column_sizes
        scaled_change = scaled_change + abs(evaluate_at(point) - origin)
    return np.asarray(
        np.divide(change, scaled_change, out=np.ones(constraint.shape), where=scaled_change > 0)
    )


def _rewrite_constraint(
    constraint: Expression, replacements: dict[int, Expression], unit: float, row_scales: Floats | float
) -> Expression:
    if type(constraint) not in SIGNS:
        return constraint.tree_copy(replacements)
    limit = max((float(np.max(abs(side.value))) for side in constraint.args if side.is_constant()), default=0)
    g = cp.multiply(
        SIGNS[type(constraint)] / unit * row_scales,
        _copy_expression(constraint.expr, replacements, math.sqrt(limit) or unit),
    )
    return g == 0 if isinstance(constraint, EQUALITIES) else g <= 0


def _copy_expression(expression: Expression, replacements: dict[int, Expression], root: float) -> Expression:
    """Copy an expression, with the argument of each square divided by `root`.

    cvxpy's cone for a square compares it with 1, and loses digits unless the two have similar magnitudes.
    """
    if not expression.args:
        return expression.tree_copy(replacements)
    args = [_copy_expression(each, replacements, root) for each in expression.args]
    if isinstance(expression, cp.quad_over_lin):  # the result of sum_squares
        return root**2 * expression.copy([args[0] / root, args[1]])
    return expression.copy(args)


def _compute_gradients(term: Expression) -> dict[Expression, Floats]:
    """Empty if cvxpy has no gradient."""
    try:
        gradients = term.grad
    except NotImplementedError:
        return {}
    if any(gradient is None for gradient in gradients.values()):
        return {}
    return {
        variable: np.reshape(gradient.toarray() if sp.issparse(gradient) else gradient, variable.shape)[()]
        for variable, gradient in gradients.items()
    }
