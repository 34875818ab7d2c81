"""`export_model`, which writes a model in another tool's format."""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Literal

from numpy.typing import DTypeLike

from svmsolve.errors import InputError
from svmsolve.io.libsvm.export import LibsvmExport
from svmsolve.io.libsvm.liblinear_export import LiblinearExport
from svmsolve.io.libsvm.text_export import TextExport
from svmsolve.io.model_file.saved_model import Savable, SavedModel
from svmsolve.io.output import PathName, open_atomic
from svmsolve.problem import checks

if TYPE_CHECKING:
    from svmsolve.io.onnx_export import OnnxExport

TEXT_FORMATS: dict[str, type[TextExport]] = {"libsvm": LibsvmExport, "liblinear": LiblinearExport}


def export_model(
    model: Savable,
    path: PathName,
    format: Literal["onnx", "libsvm", "liblinear"] = "onnx",
    *,
    dtype: DTypeLike | None = None,
    number_labels: bool = False,
) -> list[str]:
    """Write anything that `save` takes in another tool's format, and return notes on how to use the file.

    The file is replaced atomically. For "libsvm", a kernel model's scaling is written to `path` + ".range".

    Args:
        format: "onnx" needs the `onnx` extra. "liblinear" is for linear models.
        dtype: Of an ONNX model's numeric inputs and outputs: "float32", the default, or "float64".
        number_labels: Write the classes as 0, 1, 2 and so on. LIBSVM and LIBLINEAR have only integer labels.
    """
    return write_export(create_export(SavedModel.from_fitted(model), format, dtype, number_labels), path)


def create_export(
    saved: SavedModel, format: str, dtype: DTypeLike | None, number_labels: bool
) -> "TextExport | OnnxExport":
    if checks.validate_choice("format", format, ["onnx", *TEXT_FORMATS]) != "onnx":
        if dtype is not None:
            raise InputError(f"dtype applies only to the format 'onnx', not {format!r}; omit it")
        return TEXT_FORMATS[format](saved, number_labels)
    if number_labels:
        raise InputError("--number-labels (number_labels=True) does not apply to the format 'onnx'; omit it")
    from svmsolve.io.onnx_export import OnnxExport  # imports onnx

    return OnnxExport(saved, "float32" if dtype is None else dtype)


def get_range_path(exported: "TextExport | OnnxExport", path: PathName | None) -> str | None:
    """The path of the file for svm-scale, if the model needs one."""
    if isinstance(exported, LibsvmExport) and exported.needs_range_file:
        return f"{os.fspath(path or '')}.range"
    return None


def write_export(exported: "TextExport | OnnxExport", path: PathName) -> list[str]:
    """Return the notes on how to use the file."""
    notes = exported.describe_usage()
    with ExitStack() as stack:  # neither file is replaced until both are written
        if isinstance(exported, TextExport):
            stream = stack.enter_context(open_atomic(path, text=True))
            stream.writelines(exported.iter_model_lines())
        else:
            stream = stack.enter_context(open_atomic(path))
            stream.write(exported.serialize_model())
        stream.flush()
        if isinstance(exported, LibsvmExport) and (range_path := get_range_path(exported, path)):
            stack.enter_context(open_atomic(range_path, text=True)).writelines(exported.iter_range_lines())
            notes.append(f"The model needs scaled data: run `svm-scale -r {range_path} DATA` first.")
    return notes
