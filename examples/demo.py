"""Solve a real problem as a primal and as a dual, compare all the solvers, and print the zones."""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import svmsolve

data = load_breast_cancer()
X, y = scale(data.data), data.target_names[data.target]
print(f"Wisconsin breast cancer data, standardised: {len(X)} tumours, {X.shape[1]} measurements of each\n")

primal = svmsolve.solve(X, y, C=1.0, solver="primal")
dual = svmsolve.solve(X, y, C=1.0, solver="dual")
print(f"The primal\n{primal}\n\nThe dual\n{dual}\n")
print(f"Their weight vectors are {np.linalg.norm(primal.w - dual.w):.1e} apart.\n", flush=True)

print(f"Every solver\n{svmsolve.compare(X, y, C=1.0)}\n")

print("The zones")
for zone, count in dual.zone_counts.items():
    margins = dual.margins[dual.zones == zone]
    print(
        f"  {zone.value} {zone.label:13} {count:4} rows, margins {margins.min():.3f} to {margins.max():.3f}"
    )
