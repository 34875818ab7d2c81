"""One-class SVM: a boundary around most of the rows, without labels. Usage: one_class.py [DIRECTORY]"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import make_blobs

import svmsolve

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
output_directory.mkdir(parents=True, exist_ok=True)

X, _ = make_blobs(150, centers=[[-2, 0], [2, 1]], cluster_std=0.7, random_state=0)
fit = svmsolve.solve(X, task="one_class", nu=0.15, kernel="rbf", gamma=0.3)
print(fit)
svmsolve.plot.zones(fit, X).figure.savefig(output_directory / "one-class.png")

outlier_fraction = np.mean(fit.predict(X) == -1)
print(f"\n{outlier_fraction:.1%} outliers ≤ ν = {fit.nu:.0%} ≤ {fit.n_support / len(X):.1%} support vectors")
for point in ([-2, 0], [0, 4]):
    print(f"{point} is an {'inlier' if fit.predict([point])[0] == 1 else 'outlier'}")
