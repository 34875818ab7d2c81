"""The tables and the chart of docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

PERFORMANCE_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART_TITLES = {
    "unseen-everyday": "Everyday: up to 5,000 rows",
    "unseen-large": "Large: from about 10,000 rows",
}
TICKS = [1, 2, 5, 10, 20, 50, 100]


def _make_table_pattern(name):
    """A pattern that matches the text between the table's markers."""
    return re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def write_tables(tables):
    for page in PERFORMANCE_PAGE.parent.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        for table in tables:
            text = _make_table_pattern(table.name).sub(f"{table}\n".replace("\\", "\\\\"), text, count=1)
        page.write_text(text, encoding="utf-8")


def _parse_speedups(text, name):
    """Return each case's label and speedup, in ascending order of speedup."""
    rows = [line.strip("| ").split(" | ") for line in _make_table_pattern(name).search(text)[0].splitlines()]
    cases = [(f"{cells[0]} ({cells[3]})", float(cells[-1][:-1])) for cells in rows[2:] if len(cells) > 1]
    return sorted(cases, key=lambda case: case[1])


def draw_chart():
    """Plot the tables in the page, so that the chart always matches them."""
    text = PERFORMANCE_PAGE.read_text(encoding="utf-8")
    figure = Figure(figsize=(11, 6), layout="constrained")
    axes = figure.subplots(1, len(CHART_TITLES), sharex=True)
    for ax, (name, title) in zip(axes, CHART_TITLES.items(), strict=True):
        labels, speedups = zip(*_parse_speedups(text, name), strict=True)
        bars = ax.barh(labels, [speedup - 1 for speedup in speedups], left=1, color="#3b6ea5")
        ax.bar_label(bars, [f"{speedup}x" for speedup in speedups], padding=3)
        ax.axvline(1, color="black", linewidth=1)
        ax.set(title=title, xscale="log", xlim=(0.35, 150), xlabel="times faster than the fastest peer")
        ax.set_xticks(TICKS, map(str, TICKS))
        ax.margins(y=0.01)
        ax.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Real data that guided no tuning")
    figure.savefig(PERFORMANCE_PAGE.parent / "images" / "speed.png", dpi=100)
