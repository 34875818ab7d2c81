"""The L1 penalty: features enter the model one by one as C grows. Usage: sparse_weights.py [DIRECTORY]"""

import sys
from pathlib import Path

from sklearn.datasets import load_breast_cancer

import svmsolve

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
output_directory.mkdir(parents=True, exist_ok=True)

X, y = load_breast_cancer(return_X_y=True, as_frame=True)
X = (X - X.mean()) / X.std()
path = svmsolve.path(X, y, penalty="l1", loss="squared_hinge")
svmsolve.plot.path(path, weights=True).figure.savefig(output_directory / "weights.png")

model = svmsolve.LinearSVC(penalty="l1", C=0.01).fit(X, y)
print(model.solutions_[0])
print(f"\n{model.score(X, y):.1%} right with", ", ".join(X.columns[model.coef_[0] != 0]))
