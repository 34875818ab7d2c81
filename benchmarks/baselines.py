"""Baseline estimators: scikit-learn's, and scikit-learn-intelex's on float64 and on float32."""

from functools import partial

import numpy as np
import scipy.sparse as sp
import sklearn.svm
import sklearnex.svm

from benchmarks.harness import BASELINE_CACHE_MEGABYTES, format_time, time_best

SCIKIT_LEARN = "scikit-learn"
LIBSVM_MAX_ROWS = 12_000  # above this it takes minutes, and runs only if intelex lacks the estimator


def time_baselines(class_name, X, y, **options):
    """Map each baseline's name to the fit time of its estimator `class_name`."""
    if not class_name.startswith("Linear"):
        options["cache_size"] = BASELINE_CACHE_MEGABYTES
    intel_class = getattr(sklearnex.svm, class_name, None)
    baselines = {}
    if not intel_class or len(y) <= LIBSVM_MAX_ROWS:
        baselines[SCIKIT_LEARN] = getattr(sklearn.svm, class_name), X
    if intel_class:
        baselines["intelex"] = intel_class, X
        baselines["intelex, float32"] = intel_class, X.astype(np.float32)
    return {
        name: time_best(partial(cls(**options).fit, rows, y))[0] for name, (cls, rows) in baselines.items()
    }


def compare_with_fastest(table, estimator, X, y, **options):
    """Time `estimator.fit` and the same-named baselines with `options`. Record the speedup in `table`.

    Returns the cells for svmsolve's time, its gap, the fastest baseline and the speedup.
    """
    fit_time, _ = time_best(partial(estimator.fit, X, y))
    baseline_times = time_baselines(type(estimator).__name__, X, y, **options)
    fastest = min(baseline_times, key=baseline_times.get)
    return (
        format_time(fit_time),
        f"{estimator.gap_:.0e}",
        f"{format_time(baseline_times[fastest])} ({fastest})",
        table.record_speedup(baseline_times[fastest] / fit_time),
    )


def pad_support_vectors(model, feature_count):
    """Restore the trailing empty columns that intelex drops from sparse support vectors."""
    if sp.issparse(model.support_vectors_):
        model.support_vectors_.resize(len(model.support_), feature_count)
