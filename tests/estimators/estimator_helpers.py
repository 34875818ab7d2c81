"""Data and accessors that the estimator tests share."""

import numpy as np
import scipy.sparse as sp

TIGHT_TOL = 1e-9  # scikit-learn's kernel values are float32, so at this tol it is still accurate only to 1e-4
STORAGE_TYPES = [np.array, sp.csr_matrix]


def make_clusters(class_count, n=150, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(class_count, size=n)
    return rng.normal(size=(n, 4)) + 2 * np.eye(4)[codes], np.array(["pear", "fig", "lime", "date"])[codes]


def to_dense(values):
    return values.toarray() if sp.issparse(values) else values


def compute_scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)
