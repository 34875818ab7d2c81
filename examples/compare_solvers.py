"""Compare all solvers, and Rennie's smooth hinge, on one problem. Usage: compare_solvers.py [DIRECTORY]"""

import sys
from pathlib import Path

from sklearn.datasets import load_digits

import svmsolve

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
output_directory.mkdir(parents=True, exist_ok=True)

pixels, digits = load_digits(return_X_y=True)
is_three_or_eight = (digits == 3) | (digits == 8)
X, y = pixels[is_three_or_eight] / pixels.max(), digits[is_three_or_eight]

comparison = svmsolve.compare(X, y, C=0.1, smooth_powers=[1, 10])
print(comparison)

hinge = comparison.solutions["dual"]
print(f"\nThe hinge has {hinge.n_support} support vectors. Smoothing solves another problem:")
for name, fit in comparison.smoothed.items():
    changed_count = (fit.predict(X) != hinge.predict(X)).sum()
    print(f"  {name}: {fit.n_support} support vectors, {changed_count} of {len(X)} predictions changed")

svmsolve.plot.compare(comparison).figure.savefig(output_directory / "compare.png")
