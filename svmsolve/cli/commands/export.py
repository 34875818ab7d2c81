"""`svmsolve export`."""

import sys

from svmsolve.cli.console import print_stderr
from svmsolve.cli.inputs import load_saved_model
from svmsolve.cli.reports import print_json
from svmsolve.errors import InputError
from svmsolve.io.libsvm.text_export import TextExport
from svmsolve.io.model_export import create_export, get_range_path, write_export
from svmsolve.io.output import check_outputs


def run_export(
    model_path: str,
    output_path: str | None,
    format: str,
    dtype: str | None,
    number_labels: bool,
    as_json: bool,
) -> None:
    exported = create_export(load_saved_model(model_path), format, dtype, number_labels)
    range_path = get_range_path(exported, output_path)
    if output_path is None:
        if not isinstance(exported, TextExport):
            raise InputError("--format onnx writes a binary file; pass -o FILE")
        if range_path is not None:
            raise InputError("this model's scaling requires a range file for svm-scale; pass -o FILE")
        if as_json:
            raise InputError("--json writes to standard output; pass -o FILE for the model")
        sys.stdout.writelines(exported.iter_model_lines())
        sys.stdout.flush()
        print_stderr(*exported.describe_usage())
        return
    check_outputs([output_path, range_path], [model_path])
    notes = write_export(exported, output_path)
    print_stderr(f"Wrote {output_path}.", *notes)
    if as_json:
        print_json({"model": output_path, "range": range_path, "notes": notes})
