"""The ν problems (Schölkopf, Smola, Williamson and Bartlett, 2000), in which ε or ρ is a variable.

    ν-SVR    minimize  ½‖w‖² + Σ C_i max(0, |t_i − f_i| − ε) + M·ε    over the model and ε ≥ 0
    ν-SVC    minimize  ½‖w‖² + Σ C_i max(0, ρ − y_i f_i) − M·ρ        over the model and ρ

M = ν Σ C_i, and ε or ρ is the *margin parameter*. The dual is that of qp_terms.py with ε = 0, and t = 0 for
ν-SVC. It adds the constraint Σ|β| ≤ M (ν-SVR) or Σ|β| ≥ M (ν-SVC), whose multiplier is the margin parameter.

With Σβ = 0, the positive β (the upper *side*) then sum to M/2, and the negative β (the lower side) to −M/2.
The multipliers of those two sums are b + ε and b − ε, or b − ρ and b + ρ.
"""

from typing import NamedTuple

from svmsolve.compute.jit import jitable

MIN_TUBE_WIDTH = 1e-6  # for targets of unit scale; a smaller ε is solver noise around 0


class NuConstraint(NamedTuple):
    """The constraint on Σ|β|. The functions below run in both Python and compiled code."""

    bound: float  # M
    is_regression: bool


@jitable
def compute_margin_parameter(nu: NuConstraint, upper_multiplier: float, lower_multiplier: float) -> float:
    half_width = (upper_multiplier - lower_multiplier) / 2
    return half_width if nu.is_regression else -half_width


@jitable
def compute_margin_cost(nu: NuConstraint, margin_parameter: float) -> float:
    """The primal's last term: M·ε or −M·ρ."""
    return nu.bound * margin_parameter if nu.is_regression else -nu.bound * margin_parameter


@jitable
def compute_nu_scale_factor(nu: NuConstraint, margin_parameter: float) -> float:
    """For ν-SVC, 1/ρ: it scales the margin to 1, and is the C of the equivalent C-SVC."""
    return 1.0 if nu.is_regression else 1 / margin_parameter
