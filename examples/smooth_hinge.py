"""A walkthrough of Jason Rennie's note "Smooth Hinge Classification". Usage: smooth_hinge.py [DIRECTORY]"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import svmsolve

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
output_directory.mkdir(parents=True, exist_ok=True)
svmsolve.plot.losses(powers=[3, 1]).figure.savefig(output_directory / "losses.png")  # his Figure 1

data = load_breast_cancer()
X, y = scale(data.data), 2 * data.target - 1
lam = 10.0
rennie_options = {"C": 1 / lam, "fit_intercept": False}  # his objective is then ours, divided by C


def compute_objective_and_gradient(w):
    """Equations 2 to 5 of the note."""
    z = y * (X @ w)
    h = np.where(z <= 0, 0.5 - z, np.maximum(1 - z, 0) ** 2 / 2)
    slope = np.clip(z, 0, 1) - 1
    return h.sum() + lam / 2 * w @ w, X.T @ (y * slope) + lam * w


fit = svmsolve.solve(X, y, solver="smooth", loss="smooth_hinge", tol=1e-12, **rennie_options)
objective, gradient = compute_objective_and_gradient(fit.w)
gradient_at_zero = compute_objective_and_gradient(np.zeros(X.shape[1]))[1]
print(f"Rennie's objective: {objective:.6f}; ours over C: {fit.primal / fit.C:.6f}")
print(
    f"Norm of his gradient: {np.linalg.norm(gradient):.1e} here, "
    f"{np.linalg.norm(gradient_at_zero):.1e} at w = 0"
)

print("\nThe Generalized Smooth Hinge against the hinge, as its power (his α) grows")
hinge = svmsolve.solve(X, y, **rennie_options)
print("power  objective  ‖w − w of the hinge‖  support vectors")
for power in (1, 3, 10, 100):
    fit = svmsolve.solve(X, y, solver="smooth", loss="smooth_hinge", power=power, **rennie_options)
    print(f"{power:5} {fit.primal:10.5f} {np.linalg.norm(fit.w - hinge.w):21.4f} {fit.n_support:16}")
print(f"hinge {hinge.primal:10.5f} {'':21} {hinge.n_support:16}")
