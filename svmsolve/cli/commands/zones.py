"""`svmsolve zones`, for a new fit or a saved model."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import numpy as np

from svmsolve.api import solve
from svmsolve.certificate.zones import AnyZone, Zone, count_zones
from svmsolve.cli.console import EXIT_NOT_CONVERGED, format_as_flags, print_stderr, print_warnings
from svmsolve.cli.fit import build_single_problem, build_solve_kwargs, fit_model, to_saved_model
from svmsolve.cli.inputs import load_labeled_data, load_saved_model, load_training_data
from svmsolve.cli.metrics.classification import encode_true_labels
from svmsolve.cli.metrics.report import build_training_reports
from svmsolve.cli.options import Options
from svmsolve.cli.reports import describe_kept_features, print_json, summarize_kept_features, summarize_model
from svmsolve.compute.arrays import Array, Indices
from svmsolve.compute.threads import limit_threads
from svmsolve.errors import InputError
from svmsolve.io.messages import format_names
from svmsolve.io.model_file.format import encode_zone_counts
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.io.output import check_outputs, open_atomic, write_csv
from svmsolve.io.preprocessing import PreparedFile
from svmsolve.results.fit_result import ClassifierFit
from svmsolve.results.formatting import format_cells, format_text_table
from svmsolve.results.least_margins import LeastMargins, compute_least_margins
from svmsolve.results.row_results import build_unfitted_rows
from svmsolve.results.solution import Solution

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# Legible in print and on screen.
PLOT_SIZE_INCHES = (8, 6)
PLOT_DPI = 150

CLASS_COLUMNS = ("label", "predicted", "rival")
MARGIN_RESOLUTION = 1e-4  # margins are of order 1, and are printed with four decimals
# Regression and one-class scores can have any magnitude.
COLUMN_FORMATS = {
    **dict.fromkeys(("line", *CLASS_COLUMNS, "zone"), "{}"),
    **dict.fromkeys(("target", "score", "residual", "slack"), "{:.6g}"),
    **dict.fromkeys(("alpha", "beta"), "{:.4g}"),
}
CLASSIFICATION_FORMATS = COLUMN_FORMATS | dict.fromkeys(("score", "margin", "slack"), "{:.4f}")


@dataclass(frozen=True, eq=False)
class ZoneTable:
    """The per-row results that `zones` prints and writes."""

    data: PreparedFile
    columns: dict[str, Array]  # includes "slack" and "zone"
    slack_tolerance: float  # slacks this close are equal within the solver's accuracy

    @classmethod
    def from_solution(cls, solution: Solution, data: PreparedFile) -> "ZoneTable":
        columns = solution.per_row.to_columns()
        if solution.task == "classification":
            assert data.y is not None
            columns["label"] = data.y  # the file's labels, which --positive does not binarize
        return cls(data, columns, solution.zone_tolerance)

    @classmethod
    def from_margins(cls, margins: LeastMargins, saved: SavedModel, data: PreparedFile) -> "ZoneTable":
        classes = np.array(data.preprocessing.classes)
        columns = {
            "label": classes[margins.codes],
            "predicted": classes[margins.predicted_codes],
            "rival": classes[margins.rival_codes],
            "margin": margins.margins,
            "slack": np.maximum(0, 1 - margins.margins),
            "zone": margins.zones,
        }
        return cls(data, columns, float(saved.zone_tolerances.max()))

    @classmethod
    def from_model(cls, saved: SavedModel, data: PreparedFile) -> "ZoneTable":
        """`data` is preprocessed and has the model's labels. α and β exist only for training rows."""
        model = saved.widen_model(data.X)
        tolerances = saved.zone_tolerances
        if saved.task == "classification":
            assert data.y is not None
            return cls.from_margins(compute_least_margins(model, data.X, data.y, tolerances), saved, data)
        tolerance = float(tolerances[0])
        scores = model.decision_function(data.X)
        columns = build_unfitted_rows(tolerance, scores, data.y, saved.epsilon).to_columns()
        return cls(
            data, {name: columns[name] for name in columns if name not in ("alpha", "beta")}, tolerance
        )

    @property
    def zone_counts(self) -> dict[AnyZone, int]:
        return count_zones(self.columns["zone"], self.data.preprocessing.task)

    @cached_property
    def _rows_by_slack(self) -> Indices:
        """The rows with positive slack, by decreasing slack."""
        rows = np.flatnonzero(self.columns["zone"] >= Zone.INSIDE)
        return rows[np.argsort(-self.columns["slack"][rows], kind="stable")]

    def count_ties(self, max_rows: int) -> dict[str, int]:
        """Count the rows that tie for the largest slack (0 if only one has it), and the rows after the first
        `max_rows` that tie with the last of those.
        """
        slack = self.columns["slack"][self._rows_by_slack]
        if max_rows == 0 or len(slack) == 0:
            return {"worst": 0, "unlisted": 0}
        tolerance = max(self.slack_tolerance, MARGIN_RESOLUTION if "margin" in self.columns else 0)
        worst_count = int(np.count_nonzero(slack >= slack[0] - tolerance))
        unlisted_count = int(np.count_nonzero(slack[max_rows:] >= slack[:max_rows][-1] - tolerance))
        return {"worst": worst_count if worst_count > 1 else 0, "unlisted": unlisted_count}

    def select_rows(self, rows: Indices) -> dict[str, list[Any]]:
        """Return the columns at `rows`, with line numbers, and with classes as written in the file."""
        columns = {"line": self.data.line_numbers[rows].tolist()}
        for name, column in self.columns.items():
            values = column[rows].tolist()
            columns[name] = self.data.preprocessing.format_labels(values) if name in CLASS_COLUMNS else values
        return columns

    def list_worst_rows(self, max_rows: int) -> list[dict[str, Any]]:
        columns = self.select_rows(self._rows_by_slack[:max_rows])
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def to_dict(self, max_rows: int) -> dict[str, Any]:
        zones = encode_zone_counts(self.zone_counts)
        return {"zones": zones, "worst": self.list_worst_rows(max_rows), "ties": self.count_ties(max_rows)}

    def to_text(self, max_rows: int) -> str:
        lines = [
            (f"{zone.value} {zone.label}", f"{count:,}", f"{count / len(self.data.line_numbers):.1%}")
            for zone, count in self.zone_counts.items()
        ]
        text = f"\n{format_text_table([('zone', 'rows', 'share'), *lines])}"
        if records := self.list_worst_rows(max_rows):
            formats = CLASSIFICATION_FORMATS if "margin" in self.columns else COLUMN_FORMATS
            left_count = 1 + len(CLASS_COLUMNS) if "rival" in self.columns else 2
            text += (
                f"\n\nThe rows with the largest slack\n"
                f"{format_text_table(format_cells(formats, records), left_count)}"
            )
        return text


def run_zones(
    data_path: str, model_path: str | None, plot_path: str | None, max_rows: int, options: Options
) -> int:
    check_outputs([options.output_path, plot_path], [model_path, data_path])
    if plot_path is not None and Path(plot_path).suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}, not {plot_path}")
    if model_path is None:
        return _report_new_fit(data_path, plot_path, max_rows, options)
    saved = _apply_epsilon(load_saved_model(model_path, options.solve_kwargs["device"]), options, model_path)
    with limit_threads(options.threads):
        data = _filter_known_labels(
            load_labeled_data(saved, data_path, **options.read_kwargs), saved, data_path
        )
        table = ZoneTable.from_model(saved, data)
        _write_table(table, options.output_path)
        if plot_path is not None:
            _save_plot(saved, data, data.y, plot_path)
    if options.as_json:
        print_json(summarize_model(saved, len(data.line_numbers)) | table.to_dict(max_rows))
    else:
        click.echo(
            f"{repr(saved).splitlines()[0]}\nThe zones of the {len(data.line_numbers):,} rows of {data_path}"
        )
        click.echo(table.to_text(max_rows))
    _warn_about_ties(table, max_rows)
    return 0


def _apply_epsilon(saved: SavedModel, options: Options, path: str) -> SavedModel:
    """The zones of regression need epsilon, which a LIBSVM or LIBLINEAR file does not record."""
    epsilon = options.solve_kwargs.get("epsilon")
    if saved.origin is None or saved.task != "regression" or saved.epsilon is not None:
        if epsilon is not None:
            raise click.UsageError("--epsilon applies to a new fit; remove it or --model")
        return saved
    if epsilon is None:
        raise InputError(f"{path} does not record the half-width of its tube; pass it as --epsilon")
    if not 0 <= epsilon < np.inf:
        raise InputError(f"--epsilon must be a finite, non-negative number, not {epsilon!r}")
    unknown = tuple(name for name in saved.origin.unknown if name != "epsilon")
    return replace(
        saved, origin=replace(saved.origin, form=replace(saved.form, epsilon=epsilon), unknown=unknown)
    )


def _report_new_fit(data_path: str, plot_path: str | None, max_rows: int, options: Options) -> int:
    data = load_training_data(data_path, options)
    if len(data.preprocessing.classes) > 2 and options.positive is None:
        y = data.y
        with limit_threads(options.threads):
            fit = fit_model(data.X, y, build_solve_kwargs(options, data.preprocessing, y))
            saved = summarized = to_saved_model(fit, data.preprocessing)
        assert isinstance(fit, ClassifierFit)
        table = ZoneTable.from_margins(fit.least_margins, saved, data)
    else:
        y, kwargs = build_single_problem(data, options)
        fit = solve(data.X, y, **kwargs)
        saved = to_saved_model(fit, data.preprocessing)
        summarized = SavedModel.from_fitted(
            fit
        )  # has the solved problem's classes, which --positive binarizes
        table = ZoneTable.from_solution(fit, data)
    reports = build_training_reports(fit, data)
    _write_table(table, options.output_path)
    if plot_path is not None:
        _save_plot(saved if isinstance(fit, ClassifierFit) else fit, data, y, plot_path)
    if options.as_json:
        fields = summarize_model(summarized, len(data.line_numbers)) | summarize_kept_features(saved)
        fields |= table.to_dict(max_rows)
        print_json(fields | {name: report.to_dict(saved) for name, report in reports.items()})
    else:
        lines = [format_as_flags(repr(saved)), *describe_kept_features(saved), *map(str, reports.values())]
        click.echo("\n".join([*lines, table.to_text(max_rows)]))
    for report in reports.values():
        print_warnings(*report.metrics.collect_warnings(saved))
    _warn_about_ties(table, max_rows)
    return 0 if saved.converged else EXIT_NOT_CONVERGED


def _filter_known_labels(data: PreparedFile, saved: SavedModel, path: str) -> PreparedFile:
    """Drop the rows whose label is missing or unknown, and convert the other labels to the model's type."""
    if saved.task == "one_class":
        return data
    if unlabeled_count := np.count_nonzero(~data.has_label):
        print_stderr(f"Skipped the rows with no label: {unlabeled_count:,}.")
        data = data.take_rows(np.flatnonzero(data.has_label))
    if saved.task == "regression":
        return data
    assert data.y is not None
    class_indices, unknown_label_counts = encode_true_labels(data.y, data.preprocessing)
    known_rows = np.flatnonzero(class_indices < len(saved.classes))
    if len(known_rows) == 0:
        names = format_names(data.preprocessing.class_names)
        raise InputError(f"no row of {path} has one of the model's classes, {names}")
    if unknown_label_counts:
        count = sum(unknown_label_counts.values())
        names = format_names(list(unknown_label_counts))
        print_warnings(f"skipped {count:,} of the rows, whose labels are unseen in training: {names}.")
        data = data.take_rows(known_rows)
    return replace(data, y=saved.classes[class_indices[known_rows]])


def _warn_about_ties(table: ZoneTable, max_rows: int) -> None:
    ties = table.count_ties(max_rows)
    if ties["worst"] > max_rows:
        print_warnings(f"the worst {ties['worst']:,} rows tie, so those listed are an arbitrary subset.")
        return
    if ties["worst"]:
        print_warnings(f"the worst {ties['worst']:,} rows tie, so their order is arbitrary.")
    if ties["unlisted"]:
        print_warnings(f"the last row listed ties with {ties['unlisted']:,} more; increase --worst.")


def _write_table(table: ZoneTable, path: str | None) -> None:
    if path is None:
        return
    columns = table.select_rows(np.arange(len(table.data.line_numbers)))
    with open_atomic(path, text=True) as stream:
        write_csv(stream, list(columns), zip(*columns.values(), strict=True))
    print_stderr(f"Wrote every row to {path}.")


def _save_plot(fit: Solution | SavedModel, data: PreparedFile, y: Array | None, path: str) -> None:
    import pandas as pd
    from matplotlib.figure import Figure

    from svmsolve import plot

    names = data.preprocessing.feature_names
    if isinstance(fit, SavedModel):  # `data` is already preprocessed
        fit = replace(fit, model=fit.widen_model(data.X), preprocessing=None, encoding=None, scaling=None)
    figure = Figure(figsize=PLOT_SIZE_INCHES, layout="constrained")
    # The name of a Series becomes the label of the target axis.
    targets = pd.Series(y, name=data.preprocessing.label) if fit.task == "regression" else y
    feature_names = names if len(names) == data.X.shape[1] else None
    plot.zones(fit, data.X, targets, ax=figure.subplots(), feature_names=feature_names)
    with open_atomic(path) as stream:
        figure.savefig(stream, format=Path(path).suffix.lower().removeprefix("."), dpi=PLOT_DPI)
    print_stderr(f"Saved the plot to {path}.")
