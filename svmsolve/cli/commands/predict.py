"""`svmsolve predict`."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from svmsolve.cli.console import print_stderr, print_warnings
from svmsolve.cli.inputs import load_prediction_data, load_saved_model
from svmsolve.cli.metrics.report import MetricsReport, compute_metrics, predict_imported_codes
from svmsolve.cli.reports import print_json
from svmsolve.compute.arrays import Array, Floats
from svmsolve.compute.threads import limit_threads
from svmsolve.errors import InputError
from svmsolve.io.output import check_outputs, open_atomic, write_csv
from svmsolve.io.preprocessing import Preprocessing
from svmsolve.results.decisions import select_codes


def run_predict(
    model_path: str,
    data_path: str,
    output_path: str | None,
    scores: bool,
    probability: bool,
    keep: Sequence[str],
    threads: int | None,
    device: str,
    as_json: bool,
    **dialect: Any,
) -> None:
    check_outputs([output_path], [model_path, data_path])
    saved = load_saved_model(model_path, device)
    if probability and not saved.probability:
        raise InputError(f"{model_path} has no probabilities; train or tune a classifier with --probability")
    with limit_threads(threads):
        data = load_prediction_data(saved, data_path, keep=keep, **dialect)
        model = saved.widen_model(data.X)
        decision_values = model.decision_function(data.X)
        codes = predict_imported_codes(saved, data)
        probabilities = model.predict_proba(data.X) if probability else None
    class_names = data.preprocessing.class_names
    predictions = _decode_predictions(decision_values, codes, data.preprocessing)
    is_regression = saved.task == "regression"

    if output_path is not None or not as_json:
        with (
            nullcontext(sys.stdout) if output_path is None else open_atomic(output_path, text=True) as stream
        ):
            if scores or probability or keep or (output_path or "").lower().endswith(".csv"):
                columns = {
                    "line": data.line_numbers.tolist(),
                    "prediction" if is_regression else "label": predictions,
                }
                if scores and not is_regression:  # a regression's score is its prediction
                    columns |= _build_columns("score", decision_values, class_names)
                if probabilities is not None:
                    columns |= _build_columns("probability", probabilities, class_names)
                columns = _prepend_input_columns(data.kept_columns, columns)
                write_csv(stream, list(columns), zip(*columns.values(), strict=True))
            elif any("\n" in name or "\r" in name for name in class_names):
                raise InputError("a class name contains a line break; pass --scores, --json or -o FILE.csv")
            else:
                stream.write("\n".join(map(str, predictions)) + "\n")
            stream.flush()

    fields: dict[str, Any] = {"rows": len(predictions)}
    if saved.task == "classification":
        fields["classes"] = class_names
    fields["predictions" if is_regression else "labels"] = predictions
    if metrics := compute_metrics(data, decision_values, codes):
        report = MetricsReport(metrics, is_brief=True)
        fields |= report.to_dict(saved)
        print_stderr(str(report))
        print_warnings(*fields["warnings"])
    if as_json:
        if keep:
            fields["kept"] = data.kept_columns
        if scores:
            fields["scores"] = decision_values.tolist()
        if probabilities is not None:
            fields["probabilities"] = probabilities.tolist()
        print_json(fields)


def _decode_predictions(
    decision_values: Floats, codes: Array | None, preprocessing: Preprocessing
) -> list[Any]:
    if preprocessing.task == "regression":
        return list(decision_values.tolist())
    if preprocessing.task == "one_class":
        return list(np.where(decision_values >= 0 if codes is None else codes, 1, -1).tolist())
    codes = select_codes(decision_values) if codes is None else codes
    return [preprocessing.class_names[index] for index in codes.tolist()]


def _build_columns(prefix: str, values: Floats, class_names: Sequence[str]) -> dict[str, list[float]]:
    """Return one column for a vector, and one per class for a matrix."""
    if values.ndim == 1:
        return {prefix: values.tolist()}
    return {f"{prefix} {name}": column for name, column in zip(class_names, values.T.tolist(), strict=True)}


def _prepend_input_columns(input_columns: dict[str, list[str]], columns: dict[str, Any]) -> dict[str, Any]:
    """On a name collision, rename the input column, so that a true label is not mistaken for a prediction."""
    renamed: dict[str, Any] = {}
    for name, values in input_columns.items():
        unique_name = name
        while unique_name in columns or unique_name in renamed:
            unique_name = f"input {unique_name}"
        renamed[unique_name] = values
    return renamed | columns
