"""`svmsolve evaluate`."""

from typing import Any

import click

from svmsolve.cli.console import print_warnings
from svmsolve.cli.inputs import load_labeled_data, load_saved_model
from svmsolve.cli.metrics.report import MetricsReport
from svmsolve.cli.reports import print_json
from svmsolve.compute.threads import limit_threads


def run_evaluate(
    model_path: str, data_path: str, threads: int | None, device: str, as_json: bool, **read_kwargs: Any
) -> None:
    saved = load_saved_model(model_path, device)
    with limit_threads(threads):
        report = MetricsReport.from_model(saved, load_labeled_data(saved, data_path, **read_kwargs))
    if as_json:
        print_json({"task": saved.task} | report.to_dict(saved))
    else:
        click.echo(report)
    print_warnings(*report.metrics.collect_warnings(saved))
