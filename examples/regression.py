"""Regression: ε-SVR on a curve, and ν-SVR, which chooses ε. Usage: regression.py [DIRECTORY]"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

import svmsolve

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
output_directory.mkdir(parents=True, exist_ok=True)

# With one feature, the plot shows the ε-tube. Rows inside it have zero loss, and are not support vectors.
rng = np.random.default_rng(0)
X = rng.uniform(0, 10, size=(70, 1))
y = np.sin(X[:, 0]) + rng.normal(scale=0.25, size=len(X))
fit = svmsolve.solve(X, y, task="regression", epsilon=0.3, kernel="rbf", gamma=0.5)
print(fit)
svmsolve.plot.zones(fit, X, y).figure.savefig(output_directory / "tube.png")

# ν sets the fraction of rows outside the tube, so unlike ε it does not depend on the scale of y.
X, y = load_diabetes(return_X_y=True)
X = scale(X)
nu_fit = svmsolve.solve(X, y, task="regression", nu=0.5)
epsilon_fit = svmsolve.solve(X, y, task="regression", epsilon=nu_fit.epsilon)
print(f"\n{nu_fit}")
print(f"At that ε, ε-SVR predicts the same to within {abs(nu_fit.scores - epsilon_fit.scores).max():.1e}")
svmsolve.plot.zones(nu_fit, X, y).figure.savefig(output_directory / "residuals.png")
