"""The model summaries that several commands print, as text or JSON."""

import json
from typing import Any

import click
import numpy as np
import scipy.sparse as sp

from svmsolve.cli.console import EXIT_NOT_CONVERGED, format_as_flags, print_stderr, print_warnings
from svmsolve.cli.metrics.report import MetricsReport
from svmsolve.cli.options import Options
from svmsolve.io.model_file.format import encode_problem, encode_zone_counts, save
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.io.output import to_strict_json
from svmsolve.io.preprocessing import PreparedFile
from svmsolve.results.summary import SolveSummary

MAX_LISTED_FEATURES = 20  # a few lines of text


def print_json(fields: dict[str, Any]) -> None:
    click.echo(json.dumps(to_strict_json(fields), default=np.generic.item))


def save_and_report(
    saved: SavedModel,
    row_count: int,
    reports: dict[str, MetricsReport],
    test_data: PreparedFile | None,
    options: Options,
    **extra_fields: Any,
) -> int:
    """Save, test and print a trained model, and return the exit code. `reports` is keyed by JSON field."""
    path = options.output_path
    if path is not None:
        save(saved, path)
    if test_data is not None:
        reports = reports | {"test": MetricsReport.from_model(saved, test_data, "test")}
    if options.as_json:
        fields = summarize_model(saved, row_count) | summarize_kept_features(saved) | extra_fields
        print_json(fields | {name: report.to_dict(saved) for name, report in reports.items()})
    else:
        click.echo("\n".join([format_as_flags(repr(saved)), *describe_kept_features(saved)]))
        for report in reports.values():
            click.echo(report if report.is_brief else f"\n{report}")
    # Held-out metrics are more informative than training metrics, whose warnings they would duplicate.
    preferred = [report for report in reports.values() if not report.is_brief] or reports.values()
    messages = [message for report in preferred for message in report.metrics.collect_warnings(saved)]
    print_warnings(*dict.fromkeys(messages))
    print_stderr("The model is not saved; pass -o MODEL." if path is None else f"Saved the model to {path}.")
    return 0 if saved.converged else EXIT_NOT_CONVERGED


def summarize_model(saved: SavedModel, row_count: int | None) -> dict[str, Any]:
    """An imported model has no certificate fields, and each unknown parameter is None."""
    origin = saved.origin
    fields = _summarize_certificate(saved) if origin is None else {}
    fields |= {"rows": row_count, "features": saved.model.n_features} | encode_problem(saved.form)
    if origin is not None:
        fields |= {name: None for name in origin.unknown if name in fields}
        fields |= {"imported_from": origin.tool, "model_type": origin.model_type}
    if saved.task == "classification":
        classes = saved.classes.tolist() if saved.preprocessing is None else saved.preprocessing.class_names
        fields |= {"classes": classes, "probability": saved.probability}
    elif origin is None:
        fields |= _get_task_fields(saved.certificates[0])
    fields["problems"] = [
        {
            "rows": certificate.n_rows,
            **_summarize_certificate(certificate),
            **_get_task_fields(certificate),
            "support_vectors": certificate.n_support,
            "solver": certificate.solver,
            "seconds": certificate.seconds,
        }
        for certificate in saved.certificates
    ]
    return fields


def _summarize_certificate(result: SavedModel | SolveSummary) -> dict[str, Any]:
    names = "primal", "dual", "gap", "converged", "certified", "exact", "status"
    return {name: getattr(result, name) for name in names} | {"zones": encode_zone_counts(result.zone_counts)}


def _get_task_fields(result: SolveSummary) -> dict[str, Any]:
    if result.task == "regression":
        assert result.epsilon is not None
        return {"epsilon": result.epsilon, "tube_width": 2 * result.epsilon}
    if result.task == "one_class":
        return {"rho": result.rho, "degenerate": result.degenerate}
    fields = {"classes": result.classes.tolist(), "margin_width": result.margin_width}
    return fields if result.nu is None else fields | {"rho": result.rho, "C": result.C}


def summarize_kept_features(saved: SavedModel) -> dict[str, list[str]]:
    return {"kept_features": _find_kept_features(saved)} if saved.form.l1_ratio else {}


def describe_kept_features(saved: SavedModel) -> list[str]:
    if not saved.form.l1_ratio:
        return []
    names = _find_kept_features(saved)
    if not names:
        return ["Kept no feature, so the prediction is constant; increase -C."]
    text = ", ".join(map(repr, names[:MAX_LISTED_FEATURES]))
    if len(names) > MAX_LISTED_FEATURES:
        text += f" and {len(names) - MAX_LISTED_FEATURES:,} more, which --json lists"
    return [f"Kept {len(names):,} of {saved.model.n_features:,} features, largest weight first: {text}."]


def _find_kept_features(saved: SavedModel) -> list[str]:
    """Return the features with a nonzero weight in any problem, by decreasing magnitude."""
    assert saved.preprocessing is not None
    magnitudes = abs(sp.csr_matrix(saved.w)).max(axis=0).toarray()[0]
    order = np.argsort(-magnitudes, kind="stable")[: np.count_nonzero(magnitudes)]
    names = saved.preprocessing.feature_names
    return [names[column] for column in order]
