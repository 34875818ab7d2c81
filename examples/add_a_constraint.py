"""Extend the cvxpy problem: with w ≥ 0, no feature can lower the score for malignancy."""

from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import svmsolve

data = load_breast_cancer()
X, y = scale(data.data), data.target_names[data.target]  # "malignant" sorts second, so it is positive

primal = svmsolve.formulate(X, y, C=1.0)
unconstrained = primal.solve()
nonnegative = primal.solve(primal.w >= 0)
print(primal, nonnegative, sep="\n\n", end="\n\n")

for name, fit in {"free": unconstrained, "w ≥ 0": nonnegative}.items():
    error_count = fit.zone_counts[svmsolve.Zone.MISCLASSIFIED]
    print(
        f"{name:6} objective {fit.primal:.4f}, {sum(fit.w < 0)} negative weights, "
        f"{error_count} training errors"
    )
