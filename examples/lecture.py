"""A walkthrough of Nipun Batra's lecture "SVM Soft Margin Classification". Usage: lecture.py [DIRECTORY]"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import svmsolve

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
output_directory.mkdir(parents=True, exist_ok=True)

y = np.repeat([-1, 1], 20)
X = np.random.default_rng(84).normal(size=(len(y), 2)) * [1.2, 1.0] + np.outer(y, [1.2, 0.7])

print("1. Slightly non-separable data has no hard margin.")
try:
    svmsolve.solve(X, y, C=np.inf)
except svmsolve.NotSeparableError as error:
    print(f"NotSeparableError: {error}")

print("\n2. Slack lets rows cross their margin, at a price. Each row falls in one of four zones.")
fit = svmsolve.solve(X, y, C=0.3)
print(fit.to_frame().groupby("zone")[["margin", "slack", "alpha"]].agg(["min", "max"]).round(3))
svmsolve.plot.zones(fit, X, y).figure.savefig(output_directory / "zones.png", dpi=120, bbox_inches="tight")

print("\n3. C trades a wide margin against slack.")
figure, axes = plt.subplots(2, figsize=(8, 8), layout="constrained")
for ax, solution in zip(axes, svmsolve.path(X, y, [0.03, 100]), strict=True):
    print(
        f"C = {solution.C:g}: margin width {solution.margin_width:.3f}, "
        f"total slack {solution.slack.sum():.3f}"
    )
    svmsolve.plot.zones(solution, X, y, ax=ax)
figure.savefig(output_directory / "low-and-high-C.png")

print("\nBias against variance on real data, with every second row held out:")
X_cancer, y_cancer = load_breast_cancer(return_X_y=True)
X_cancer = scale(X_cancer)
Cs = 10.0 ** np.arange(-3, 4)
path = svmsolve.path(X_cancer[::2], y_cancer[::2], Cs, validation=(X_cancer[1::2], y_cancer[1::2]))
print(path)
print(f"Validation error is least at C = {Cs[np.argmin(path.validation_errors)]:g}.")
svmsolve.plot.path(path).figure.savefig(output_directory / "path.png")

print(
    "\n4. Without the rows of zones 3 and 4 the data is separable, and a growing C reaches the hard margin."
)
is_kept = fit.zones <= svmsolve.Zone.ON_MARGIN
hard = svmsolve.solve(X[is_kept], y[is_kept], C=np.inf)
for soft in svmsolve.path(X[is_kept], y[is_kept], [0.01, 0.1, 1000]):
    print(f"C = {soft.C:g}: w is {np.linalg.norm(soft.w - hard.w):.1e} from the hard margin's")
svmsolve.plot.zones(hard, X[is_kept], y[is_kept]).figure.savefig(output_directory / "hard-margin.png")

print("\n5. Divided by C, the objective is the hinge loss plus a penalty.")
loss, penalty = np.maximum(0, 1 - y * (X @ fit.w + fit.b)).sum(), fit.w @ fit.w / (2 * fit.C)
print(f"loss + penalty = {loss + penalty:.6f}, objective / C = {fit.primal / fit.C:.6f}")
