"""Zone plots of models without per-row results: multiclass, loaded and pickled models, and pipelines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from numpy.typing import ArrayLike
from scipy.ndimage import distance_transform_edt

from svmsolve.compute.arrays import Array, Features, Floats
from svmsolve.engine.reporting import SolveInfo
from svmsolve.errors import UnsupportedError
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.plot import feature_views, markers
from svmsolve.plot.axes import (
    BLACK,
    BOUNDARY,
    LITERAL,
    MARGIN,
    View,
    ensure_axes,
    make_entry,
    resolve_feature_names,
    set_axis_labels,
)
from svmsolve.plot.captions import add_captions, describe_problem
from svmsolve.plot.dual_views import draw_margin_zones
from svmsolve.plot.feature_views import Grid, draw_contour, draw_strips, stack_points
from svmsolve.problem.validation import get_column_names
from svmsolve.results.least_margins import compute_least_margins
from svmsolve.results.row_results import build_unfitted_rows
from svmsolve.results.scorers import KernelScorer
from svmsolve.results.solution import Solution
from svmsolve.results.summary import SolveSummary
from svmsolve.tasks.labels import validate_labels, validate_targets

SCHEME_TITLES = {"ovo": "one against one", "ovr": "one against the rest"}
ZONE_LABEL_HEADROOM = 0.09  # fraction of the height of all strips
VOTE_COST = 20  # of counting one binary problem's vote at a grid node, in kernel evaluations
REGION_ALPHA = 0.09  # the part of a region beyond its margins is painted twice
MAX_MARGIN_CLASSES = 5  # with more, dashed margins would clutter the plot, so only the fill shows them
THIN_BOUNDARY: dict[str, Any] = BOUNDARY | {"linewidth": 0.9}
MIN_CONFIDENCE = 1e-9  # keeps a tied node on the predicted class's side of the contour


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _EvaluatedModel(Solution):
    """A Solution for arbitrary rows. They have no β, so `n_support` comes from the model."""

    support_count: int

    @property
    def n_support(self) -> int:
        return self.support_count


def evaluate_model(saved: SavedModel, X: Features, y: ArrayLike | None) -> tuple[Solution, Features]:
    """Return a regression or one-class model's results on X and y, and X after preprocessing."""
    columns = _get_feature_names(saved, X)
    X = saved.prepared(X)
    model = saved.widen_model(X)
    scores = model.decision_function(X)
    if saved.task == "regression" and saved.epsilon is None:
        raise UnsupportedError("this imported model does not record epsilon, so its tube cannot be drawn")
    targets = validate_targets(y, len(scores)) if saved.task == "regression" else None
    certificate = _get_summary(saved)
    summary = {field.name: getattr(certificate, field.name) for field in fields(SolveSummary)}
    summary.update(n_rows=len(scores), n_features=model.n_features)
    fit = _EvaluatedModel(
        **summary,
        per_row=build_unfitted_rows(certificate.zone_tolerance, scores, targets, saved.epsilon),
        b=float(saved.b),
        columns=columns,
        scorer=model.scorer,
        support_count=getattr(saved, "n_support", 0),
    )
    return fit, X


def _get_summary(saved: SavedModel) -> SolveSummary:
    """The first certificate. For an imported model, a summary in which each unknown number is NaN."""
    if saved.origin is None:
        return saved.certificates[0]
    unknown: dict[str, Any] = {name: math.nan for name in ("C", "nu") if name in saved.origin.unknown}
    return SolveSummary(
        form=replace(saved.form, **unknown),
        classes=saved.classes,
        n_rows=0,
        n_features=saved.model.n_features,
        primal=math.nan,
        dual=math.nan,
        norm_squared=math.nan,
        exact=False,
        degenerate=False,
        doubt=None,
        zone_tolerance=float(saved.zone_tolerances[0]),
        run=SolveInfo("audited", saved.origin.tool, None, math.nan, 0.0, ()),
        margin_parameter=saved.epsilon,
    )


def _get_feature_names(saved: SavedModel, X: Features) -> tuple[str, ...] | None:
    if saved.encoding is not None:
        return tuple(saved.encoding.feature_names)
    if saved.preprocessing is not None:
        return tuple(saved.preprocessing.feature_names)
    return get_column_names(X) or saved.model.columns


def draw_classifier(
    saved: SavedModel,
    X: Features,
    y: ArrayLike | None,
    dual: bool,
    ax: Axes | None,
    feature_names: Sequence[str] | None,
) -> Axes:
    """Draw each row by the zone of its minimum margin over the binary problems."""
    columns = _get_feature_names(saved, X)
    model = saved.model
    if saved.encoding is not None:
        X = saved.encoding.transform(X)
    if saved.preprocessing is not None:
        X = saved.prepared(X)
        model = saved.widen_model(X)
    rows = model.validate_rows(X)  # before a pipeline's scalers, so that the axes keep the caller's units
    names = resolve_feature_names(feature_names, columns, rows.d)
    tolerances = saved.zone_tolerances
    results = compute_least_margins(model, saved.apply_scaling(X), validate_labels(y, rows.n), tolerances)
    class_names = tuple(map(str, model.classes.tolist()))
    data = markers.MarkerData("classification", results.zones, None, class_names, results.codes)
    shown = markers.select_shown_rows(data)
    strips = results.codes[shown]

    ax = ensure_axes(ax)
    has_feature_axes = not dual and saved.form.kernel.name != "precomputed" and not model.takes_items
    if has_feature_axes and rows.d == 1:
        set_axis_labels(ax, names[0] if names else "x", "class")
        view = _draw_number_line(ax, saved, rows.take(shown).to_dense()[:, 0], strips, class_names)
    elif has_feature_axes and rows.d == 2:
        set_axis_labels(ax, *(names or ("x₁", "x₂")))
        view = _draw_plane(ax, saved, rows.take(shown).to_dense(), class_names)
    else:
        set_axis_labels(ax, "least margin", "class")
        view = draw_margin_zones(ax, np.column_stack([results.margins[shown], strips]))
        draw_strips(ax, class_names, headroom=ZONE_LABEL_HEADROOM)
        view = view._replace(positions=stack_points(ax, results.margins[shown], strips))
    if saved.preprocessing is not None and has_feature_axes and rows.d <= 2:
        view.notes.append("the axes show the features after preprocessing")
    markers.draw_markers(ax, data, shown, view)
    scheme = [SCHEME_TITLES[model.scheme]] if model.scheme in SCHEME_TITLES else []
    origin = saved.origin
    is_svm = origin is None or "loss" not in origin.unknown
    phrases = describe_problem(_get_summary(saved)) if is_svm else ["linear model"]
    add_captions(ax, [*scheme, *phrases], view)
    return ax


def _draw_number_line(
    ax: Axes, saved: SavedModel, feature: Floats, strips: Array, class_names: Sequence[str]
) -> View:
    nodes = feature_views.make_line_grid(ax, feature)
    draw_strips(ax, class_names)
    view = View(stack_points(ax, feature, strips), [], [])
    x, y = np.meshgrid(nodes, ax.get_ylim())
    _draw_regions(ax, view, x, y, _predict_nodes(saved, nodes[:, None]), class_names)
    return view


def _draw_plane(ax: Axes, saved: SavedModel, points: Floats, class_names: Sequence[str]) -> View:
    scorer = saved.model.scorer
    support_count = len(scorer.support) if isinstance(scorer, KernelScorer) else 0
    x, y = feature_views.make_plane_grid(ax, points, support_count + VOTE_COST * len(scorer.b))
    node_values = _predict_nodes(saved, np.column_stack([x.ravel(), y.ravel()]))
    view = View(points, [], [])
    _draw_regions(ax, view, x, y, node_values, class_names)
    if len(class_names) > markers.MAX_LEGEND_CLASSES:
        _add_region_labels(ax, x, y, node_values[0].reshape(x.shape), class_names)
    return view


def _predict_nodes(saved: SavedModel, nodes: Floats) -> tuple[Array, Floats, Floats]:
    """Return each node's predicted class index, its minimum margin as that class, and a confidence.

    The confidence falls to 0 at a class boundary, so contours can interpolate the boundary between nodes.
    """
    model, X = saved.model, saved.apply_scaling(nodes)
    results = compute_least_margins(model, X, model.predict(X))
    if model.scheme != "ovr":
        return results.codes, results.margins, abs(results.margins)
    second, best = np.sort(model.decision_function(X), axis=1)[:, -2:].T
    return results.codes, results.margins, best - second


def _draw_regions(
    ax: Axes, view: View, x: Floats, y: Floats, node_values: Sequence[Array], names: Sequence[str]
) -> None:
    """Fill each class's decision region. A number line's single row of nodes is broadcast over y."""
    predicted, margins, confidence = (
        np.broadcast_to(values.reshape(-1, x.shape[1]), x.shape) for values in node_values
    )
    confidence = np.maximum(confidence, MIN_CONFIDENCE)
    has_margin_lines = len(names) <= MAX_MARGIN_CLASSES
    boundary_style = BOUNDARY if has_margin_lines else THIN_BOUNDARY
    zorder = markers.get_line_zorder(len(view.positions))
    visible = np.unique(predicted).tolist()
    for k in visible:
        region = Grid(x, y, np.where(predicted == k, confidence, -confidence))
        outside = Grid(x, y, np.where(predicted == k, margins, -abs(margins)) - 1)
        fill: dict[str, Any] = {"colors": [markers.get_class_marker(k).color], "alpha": REGION_ALPHA}
        ax.contourf(*region, [0, np.inf], zorder=0, **fill).set_gid(f"region-{k}")
        ax.contourf(*outside, [0, np.inf], zorder=0, **fill).set_gid(f"outside-{k}")
        if len(visible) > 1:
            draw_contour(ax, region, 0, boundary_style, zorder)
        if has_margin_lines and outside.values.min() < 0 < outside.values.max():
            draw_contour(ax, outside, 0, MARGIN, zorder)

    if len(visible) > 1:
        view.legend_entries.append(make_entry(boundary_style, "boundary"))
    if has_margin_lines:
        view.legend_entries.append(make_entry(MARGIN, "margins"))
    view.legend_entries.append(
        (Patch(color=BLACK, alpha=2 * REGION_ALPHA, linewidth=0), "beyond the margins")
    )
    if len(visible) < len(names):
        view.notes.append(f"{len(names) - len(visible):,} of {len(names):,} classes have no region in view")


def _add_region_labels(ax: Axes, x: Floats, y: Floats, predicted: Array, names: Sequence[str]) -> None:
    """Write each class name at the node farthest from the border of its region."""
    style: dict[str, Any] = {"ha": "center", "va": "center", "weight": "bold", **LITERAL}
    style |= {"zorder": markers.TOP_ZORDER + 1, "path_effects": [withStroke(linewidth=3, foreground="white")]}
    for k in np.unique(predicted).tolist():
        node = distance_transform_edt(np.pad(predicted == k, 1))[1:-1, 1:-1].argmax()
        ax.text(x.flat[node], y.flat[node], names[k], color=markers.get_class_marker(k).color, **style)
