"""Helpers that inspect the artists of a plot."""

import io
from itertools import combinations

from matplotlib.figure import Figure


def create_axes():
    return Figure(figsize=(8, 4.8), layout="constrained").subplots()


def find_artist(ax, gid):
    return next((artist for artist in ax.get_children() if artist.get_gid() == gid), None)


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_notes(ax):
    return " ".join(text.get_text() for text in ax.texts)


def assert_in_view(ax, positions):
    ax.figure.savefig(io.BytesIO(), dpi=30)
    assert (positions > [ax.get_xlim()[0], ax.get_ylim()[0]]).all()
    assert (positions < [ax.get_xlim()[1], ax.get_ylim()[1]]).all()


def assert_readable(figure):
    """Assert that all text is inside the figure, and that none of it overlaps."""
    figure.draw_without_rendering()
    artists = list(figure.legends)
    for ax in figure.axes:
        artists += [ax.title, ax.xaxis.label, ax.yaxis.label, *ax.texts, *filter(None, [ax.get_legend()])]
        for axis in (ax.xaxis, ax.yaxis):
            lower, upper = axis.get_view_interval()
            ticks = zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False)
            artists += [label for location, label in ticks if lower <= location <= upper]
    boxes = [(artist, artist.get_window_extent()) for artist in artists if artist.get_visible()]
    boxes = [(artist, box) for artist, box in boxes if box.width]
    assert [artist for artist, box in boxes if figure.bbox.count_contains(box.corners()) < 4] == []
    overlaps = [(a, b) for (a, first), (b, second) in combinations(boxes, 2) if first.overlaps(second)]
    assert not overlaps, overlaps
