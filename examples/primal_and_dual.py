"""The primal and the dual have the same optimum."""

import numpy as np
from sklearn.datasets import load_iris

import svmsolve

iris = load_iris()
is_overlapping = iris.target > 0  # versicolor and virginica
X, y = iris.data[is_overlapping], np.where(iris.target[is_overlapping] == 2, 1, -1)
C = 1.0

primal = svmsolve.solve(X, y, C, solver="primal")
dual = svmsolve.solve(X, y, C, solver="dual")

w, xi, alpha = primal.w, primal.slack, dual.alpha
w_from_alpha = (alpha * y) @ X
print(f"primal objective, ½‖w‖² + C Σξ:   {w @ w / 2 + C * xi.sum():.8f}")
print(f"dual objective, Σα − ½‖Σαyx‖²:    {alpha.sum() - w_from_alpha @ w_from_alpha / 2:.8f}")
print(f"w of the primal: {w.round(6)}")
print(f"w from Σαyx:     {w_from_alpha.round(6)}")

print("\nEach of these is 0 at the optimum, up to rounding:")
print(f"  balance, |Σαy|:                  {abs(alpha @ y):.1e}")
print(f"  largest α (m − 1 + ξ):           {abs(alpha * (primal.margins - 1 + xi)).max():.1e}")
print(f"  largest (C − α) ξ:               {abs((C - alpha) * xi).max():.1e}")
print(f"  rows in different zones:         {np.count_nonzero(primal.zones != dual.zones)}")
