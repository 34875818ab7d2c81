"""Row markers. The shape encodes the class or tube side, the fill the zone, and a ring a support vector."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from svmsolve.certificate.zones import AnyZone, OneClassZone, TubeZone, Zone, count_zones
from svmsolve.compute.arrays import Array, Indices
from svmsolve.plot.axes import BLACK, BLUE, COLORS, GRAY, GREEN, VERMILION, View, get_axes_width, is_panel
from svmsolve.plot.captions import join_phrases
from svmsolve.problem.spec import TaskName

MAX_MARKERS = 2000  # more would only overlap
MIN_GROUP_SAMPLE = 50  # rows that subsampling keeps per class and zone, so that rare groups stay visible
MARKER_SIZE = 7.0  # points; the fill is legible
MIN_MARKER_SIZE = 3.0  # points; the shape is legible
FULL_SIZE_COUNT = 100  # above this many markers, they shrink
SHRINK_EXPONENT = 0.3  # ten times the count halves the size
FULL_SIZE_WIDTH = 350  # points; in narrower axes, markers shrink with the square root of the width
MAX_LEGEND_CLASSES = 10  # a longer legend would not fit
DENSE_COUNT = 500  # more markers would hide the model's lines, so the lines are drawn on top
RING_SCALE = 1.95  # of the marker size; the ring clears a triangle's corners
DOT_SCALE = 0.4  # of the marker size; the dot fits in a triangle
LINE_ZORDER, RING_ZORDER, MARKER_ZORDER, TOP_ZORDER = 2, 3, 4, 5

# Lines pass under the markers of zones 2 and 3, so their unfilled parts are white, not transparent.
FILLS = {
    "hollow": {"fillstyle": "none"},
    "dotted": {"fillstyle": "full", "markerfacecolor": "white"},
    "half": {"fillstyle": "left", "markerfacecoloralt": "white"},
    "full": {"fillstyle": "full"},
}


class Marker(NamedTuple):
    shape: str
    color: str
    fill: str = "hollow"


# 7 shapes and 10 colors give 70 classes distinct markers. The square is reserved for zones in the legend.
CLASS_SHAPES = ("o", "^", "D", "v", "p", ">", "h")
CLASS_COLORS = (*COLORS, "#882255", "#999933", "#332288", "#8C564B")
ZONE_MARKERS: dict[str, dict[AnyZone, Marker]] = {
    "classification": {
        Zone.OUTSIDE: Marker("s", GRAY),
        Zone.ON_MARGIN: Marker("s", GRAY, "dotted"),
        Zone.INSIDE: Marker("s", GRAY, "half"),
        Zone.MISCLASSIFIED: Marker("s", GRAY, "full"),
    },
    "regression": {
        TubeZone.IN_TUBE: Marker("o", BLUE),
        TubeZone.ON_EDGE: Marker("o", BLUE, "dotted"),
        TubeZone.ABOVE: Marker("^", VERMILION, "full"),
        TubeZone.BELOW: Marker("v", GREEN, "full"),
    },
    "one_class": {
        OneClassZone.INLIER: Marker("o", BLUE),
        OneClassZone.ON_BOUNDARY: Marker("o", BLUE, "dotted"),
        OneClassZone.OUTLIER: Marker("o", VERMILION, "full"),
    },
}


class MarkerData(NamedTuple):
    """The per-row values that determine the markers."""

    task: TaskName
    zones: Array
    is_support: Array | None  # None if the model has no per-row results
    class_names: tuple[str, ...] = ()  # classification only, as is `class_indices`
    class_indices: Array | None = None


class MarkerGroup(NamedTuple):
    gid: str
    zone: AnyZone
    marker: Marker
    members: Indices


def get_class_marker(index: int, fill: str = "hollow") -> Marker:
    return Marker(CLASS_SHAPES[index % len(CLASS_SHAPES)], CLASS_COLORS[index % len(CLASS_COLORS)], fill)


def format_zone(zone: AnyZone) -> str:
    return f"zone {zone.value}: {zone.label}"


def get_line_zorder(marker_count: int) -> int:
    return TOP_ZORDER if marker_count > DENSE_COUNT else LINE_ZORDER


def _group_rows(data: MarkerData, indices: Indices) -> list[MarkerGroup]:
    """Group the rows `indices` by zone and class. A group's `members` index into `indices`."""
    groups = []
    for zone, marker in ZONE_MARKERS[data.task].items():
        in_zone = np.flatnonzero(data.zones[indices] == zone)
        if data.class_indices is None:
            groups.append(MarkerGroup(f"zone-{zone.value}", zone, marker, in_zone))
            continue
        class_indices = data.class_indices[indices[in_zone]]
        for k in range(len(data.class_names)):
            gid = f"zone-{zone.value}-class-{k}"
            groups.append(
                MarkerGroup(gid, zone, get_class_marker(k, marker.fill), in_zone[class_indices == k])
            )
    return groups


def select_shown_rows(data: MarkerData) -> Indices:
    """Return all rows or, above MAX_MARKERS, a deterministic sample stratified by class and zone."""
    all_rows = np.arange(len(data.zones))
    if len(all_rows) <= MAX_MARKERS:
        return all_rows
    rng = np.random.default_rng(0)
    groups = _group_rows(data, all_rows)
    min_count = min(MIN_GROUP_SAMPLE, 1 + MAX_MARKERS // len(groups))  # lower with many classes
    samples = []
    for group in groups:
        count = max(min_count, len(group.members) * MAX_MARKERS // len(all_rows))
        samples.append(rng.choice(group.members, min(count, len(group.members)), replace=False))
    return np.sort(np.concatenate(samples))


def _make_style(marker: Marker, size: float) -> dict[str, Any]:
    style = {"ls": "", "marker": marker.shape, "color": marker.color, **FILLS[marker.fill]}
    return {**style, "ms": size, "mew": min(1.0, size / MARKER_SIZE)}


def _make_layers(marker: Marker, size: float) -> list[dict[str, Any]]:
    layers = [_make_style(marker, size)]
    if marker.fill == "dotted":
        layers.append(_make_style(Marker("o", marker.color, "full"), DOT_SCALE * size) | {"mew": 0})
    return layers


def _make_ring_style(size: float) -> dict[str, Any]:
    return _make_style(Marker("o", BLACK), RING_SCALE * size) | {"mew": 0.7 * (size / MARKER_SIZE) ** 2}


def _compute_marker_size(ax: Axes, count: int | np.integer) -> float:
    count_factor = (FULL_SIZE_COUNT / max(FULL_SIZE_COUNT, count)) ** SHRINK_EXPONENT
    width_factor = min(1.0, get_axes_width(ax) / FULL_SIZE_WIDTH) ** 0.5
    return float(max(MIN_MARKER_SIZE, MARKER_SIZE * count_factor * width_factor))


def draw_markers(ax: Axes, data: MarkerData, shown: Indices, view: View) -> None:
    """Draw the rows `shown` at `view.positions`, and prepend their legend entries and notes to `view`."""
    # Many rows in zone 1 must not shrink the markers of the few rows that determine the model.
    zone_1_size = _compute_marker_size(ax, len(shown))
    size = _compute_marker_size(ax, np.count_nonzero(data.zones[shown] != Zone.OUTSIDE))
    if data.is_support is not None:
        support_positions = view.positions[data.is_support[shown]]
        ax.plot(*support_positions.T, gid="support", zorder=RING_ZORDER, **_make_ring_style(size))
    for group in _group_rows(data, shown):
        layers = _make_layers(group.marker, zone_1_size if group.zone == Zone.OUTSIDE else size)
        for style, gid in zip(layers, (group.gid, None), strict=False):
            ax.plot(*view.positions[group.members].T, gid=gid, zorder=MARKER_ZORDER, **style)
    if len(shown) < len(data.zones):
        view.notes.insert(0, f"{len(shown):,} of {len(data.zones):,} rows are drawn; the counts are of all")
    _add_legend_entries(ax, data, view)


def _add_legend_entries(ax: Axes, data: MarkerData, view: View) -> None:
    entries: list[tuple[Any, str]] = []
    if len(data.class_names) <= MAX_LEGEND_CLASSES:
        for k, name in enumerate(data.class_names):
            entries.append((Line2D([], [], **_make_style(get_class_marker(k), MARKER_SIZE)), f"class {name}"))
    count_phrases = []

    def add_entry(layers: list[dict[str, Any]], label: str, count: int | np.integer, noun: str) -> None:
        handles = tuple(Line2D([], [], **style) for style in layers)
        entries.append((handles, label if is_panel(ax) else f"{label} ({count:,})"))
        count_phrases.append(f"{count:,} {noun}")

    for zone, count in count_zones(data.zones, data.task).items():
        add_entry(
            _make_layers(ZONE_MARKERS[data.task][zone], MARKER_SIZE), format_zone(zone), count, zone.label
        )
    if data.is_support is not None:
        add_entry([_make_ring_style(MARKER_SIZE)], "support vector", data.is_support.sum(), "support vectors")
    view.legend_entries[:0] = entries
    if is_panel(ax):  # panels share a legend, so each one's counts go in a note
        view.notes.insert(0, join_phrases(count_phrases))
