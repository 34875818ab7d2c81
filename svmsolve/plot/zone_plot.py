"""`plot.zones`: input validation and the choice of view."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from svmsolve.compute.arrays import Features, Indices
from svmsolve.compute.matrix.rows import Rows
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.plot.axes import View, ensure_axes, is_narrow, resolve_feature_names, set_axis_labels
from svmsolve.plot.captions import add_captions, describe_problem
from svmsolve.plot.dual_views import draw_dual_view
from svmsolve.plot.feature_views import draw_number_line, draw_plane, draw_tube
from svmsolve.plot.markers import MarkerData, draw_markers, select_shown_rows
from svmsolve.problem import checks
from svmsolve.problem.validation import get_column_names
from svmsolve.results.solution import LinearSummary, Solution
from svmsolve.results.summary import SolveSummary
from svmsolve.tasks.labels import validate_labels, validate_targets

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

    from svmsolve.io.model_file.saved_model import SavedModel

SCORE_RTOL = 1e-4  # allows for rounding, and for a float32 copy of X
AUDITS_WITHOUT_ALPHA = (
    "audit",
    "LinearSVC",
    "LinearSVR",
)  # `Solution.solver` of an audited model with only w
MISMATCH_MESSAGE = "X and y must be the training data of fit, in the same order"


def zones(
    fit: "Solution | BaseEstimator | SavedModel",
    X: Features,
    y: ArrayLike | None = None,
    *,
    dual: bool = False,
    ax: Axes | None = None,
    feature_names: Sequence[str] | None = None,
) -> Axes:
    """Plot each row with a marker that shows its zone.

    Classifiers and one-class models are drawn on a number line for one feature, and in the plane for two. A
    regression on one feature shows its tube. Otherwise, and for a precomputed kernel, the dual view plots
    each row's margin, score or residual against its dual variable; for multiclass, its least margin by class.

    Args:
        fit: A result of `solve` or `audit`, a fitted svmsolve estimator, a loaded model, or a pipeline of
            scalers.
        X, y: The training data; for a multiclass model, a loaded model or a pipeline, any labeled rows. A
            one-class model needs no y. Large data is subsampled, and a note says so.
        dual: Draw the dual view for any number of features.
        ax: The Axes to draw on. Defaults to a new pyplot figure.
        feature_names: One name per feature. Defaults to the data frame's column names.
    """
    dual = checks.validate_bool("dual", dual)
    solution = _resolve_fit(fit)
    has_alpha = isinstance(solution, Solution)
    is_preprocessed = False
    if not isinstance(solution, Solution):
        from svmsolve.plot.saved_models import draw_classifier, evaluate_model

        if solution.task == "classification":
            return draw_classifier(solution, X, y, dual, ax, feature_names)
        is_preprocessed = solution.preprocessing is not None or solution.scaling is not None
        solution, X = evaluate_model(solution, X, y)
    data = MarkerData(solution.task, solution.zones, solution.alpha > 0 if has_alpha else None)
    if solution.task == "classification":
        class_names = tuple(map(str, solution.classes.tolist()))
        data = data._replace(class_names=class_names, class_indices=solution.positive)
    shown = select_shown_rows(data)
    rows = _validate_training_data(solution, X, y, shown)
    names = resolve_feature_names(feature_names, get_column_names(X) or solution.columns, rows.d)
    ax = ensure_axes(ax)
    view = None if dual else _draw_feature_view(ax, solution, shown, rows, names, getattr(y, "name", None))
    if view is None:
        view = draw_dual_view(ax, solution, shown, has_alpha)
    elif is_preprocessed:
        view.notes.append("the features are shown after preprocessing")
    title_phrases = describe_problem(solution)
    if solution.task == "classification":
        width = f"margin width {solution.margin_width:.3g}"
        if is_narrow(ax):  # in the title, it would add a line to only some panels of a row
            view.notes.insert(0, width)
        else:
            title_phrases.append(width)
    draw_markers(ax, data, shown, view)
    if solution.status == "audited":
        suffix = "; it has no α, so α is the optimum's" if solution.solver in AUDITS_WITHOUT_ALPHA else ""
        view.notes.append(f"an audited model, with a gap of {solution.gap:.2g}{suffix}")
    add_captions(ax, title_phrases, view)
    return ax


def _draw_feature_view(
    ax: Axes, fit: Solution, shown: Indices, rows: Rows, names: tuple[str, ...] | None, series_name: object
) -> View | None:
    """Return None if the features cannot be the axes."""
    max_features = 1 if fit.task == "regression" else 2
    if fit.form.kernel.name == "precomputed" or fit.model.takes_items or not 1 <= rows.d <= max_features:
        return None
    if rows.d == 2:
        set_axis_labels(ax, *(names or ("x₁", "x₂")))
        return draw_plane(ax, fit, shown, rows.to_dense())
    xlabel = names[0] if names else "x"
    if fit.task == "regression":
        set_axis_labels(ax, xlabel, series_name if isinstance(series_name, str) else "y")
        return draw_tube(ax, fit, shown, rows.to_dense()[:, 0])
    set_axis_labels(ax, xlabel, "class" if fit.task == "classification" else "")
    return draw_number_line(ax, fit, shown, rows.to_dense()[:, 0])


def _resolve_fit(fit: Any) -> "Solution | SavedModel":
    solutions = getattr(fit, "solutions_", [fit])
    solution = solutions[0] if len(solutions) == 1 else None
    if isinstance(solution, Solution):
        return solution
    if isinstance(solution, SolveSummary) and not isinstance(
        solution, LinearSummary
    ):  # LazySolution would import Dask
        raise UnsupportedError("plot.zones does not support a fit on Dask input; fit an in-memory sample")

    # Deferred, because it imports the file readers.
    from svmsolve.io.model_file.saved_model import SavedModel

    if not (isinstance(fit, SavedModel) or hasattr(fit, "solutions_") or hasattr(fit, "steps")):
        raise InputError(
            "fit must be a Solution with per-row results, a fitted svmsolve estimator or a loaded model, "
            f"got {type(fit).__name__}; use svmsolve.audit to convert another library's classifier"
        )
    return SavedModel.from_fitted(fit)


def _validate_training_data(fit: Solution, X: Features, y: ArrayLike | None, shown: Indices) -> Rows:
    """Return the rows `shown`. Only they are rescored, since a kernel model may take minutes on all rows."""
    rows = fit.model.validate_rows(X)
    if rows.n != fit.n_rows:
        raise InputError(f"{MISMATCH_MESSAGE}: X has {rows.n:,} rows, expected {fit.n_rows:,}")
    if fit.task == "regression":
        _reject_mismatch("target", np.flatnonzero(validate_targets(y, fit.n_rows) != fit.targets))
    if fit.task == "classification":
        labels = fit.classes[fit.positive.astype(np.intp)]
        _reject_mismatch("label", np.flatnonzero(validate_labels(y, fit.n_rows) != labels))
        tolerance = SCORE_RTOL * abs(fit.scores).max()
    else:  # b is large if the targets are far from 0, and does not depend on the row
        tolerance = SCORE_RTOL * abs(fit.scores - fit.b).max() + fit.zone_tolerance
    rows = rows.take(shown)
    _reject_mismatch(
        "score", shown[abs(fit.model.scorer.compute_scores(rows)[0] - fit.scores[shown]) > tolerance]
    )
    return rows


def _reject_mismatch(quantity: str, mismatched_rows: Indices) -> None:
    if len(mismatched_rows):
        raise InputError(f"{MISMATCH_MESSAGE}: the {quantity} of row {mismatched_rows[0]} differs")
