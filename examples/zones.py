"""The four zones in a table and in plots. Usage: zones.py [DIRECTORY]"""

import sys
from pathlib import Path

from sklearn.datasets import load_breast_cancer, make_moons
from sklearn.preprocessing import scale

import svmsolve

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
output_directory.mkdir(parents=True, exist_ok=True)

# With two features, the plot shows the feature plane.
X, y = make_moons(80, noise=0.25, random_state=3)
fit = svmsolve.solve(X, y, C=3.0, kernel="rbf", gamma=1.0)
print(fit)
print("\nThe first two rows of each zone")
print(fit.to_frame().groupby("zone").head(2).sort_values("zone").round(3))
svmsolve.plot.zones(fit, X, y).figure.savefig(output_directory / "zones-kernel.png")

# With thirty, it shows each row's margin against its α.
data = load_breast_cancer()
X, y = scale(data.data), data.target_names[data.target]
fit = svmsolve.solve(X, y, C=0.1)
print(f"\n{fit}")
svmsolve.plot.zones(fit, X, y).figure.savefig(output_directory / "zones-margins.png")
