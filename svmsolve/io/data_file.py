"""Reads a data file in any supported format, for training or for prediction."""

import codecs
import re
from collections.abc import Sequence

import numpy as np

from svmsolve.compute.arrays import Matrix
from svmsolve.errors import FileFormatError, InputError, TooLargeError
from svmsolve.io.class_labels import find_label_error, get_regression_hint
from svmsolve.io.input_file import InputFile, PathOrFile, open_input
from svmsolve.io.libsvm.features import (
    FeatureLayout,
    KernelColumns,
    NumberedFeatures,
    is_kernel_matrix,
    is_unscaled,
)
from svmsolve.io.libsvm.reader import LibsvmRows, read_rows
from svmsolve.io.messages import describe_size
from svmsolve.io.preprocessing import PreparedFile, Preprocessing, drop_if_unlabeled
from svmsolve.io.scaling import check_scale
from svmsolve.io.tables.features import NamedFeatures
from svmsolve.problem.spec import TaskName

TABLE_SUFFIX = re.compile(r"\.(csv|tsv|parquet|arff)(\.(gz|bz2|xz))?$", re.IGNORECASE)
# A number followed by the start of an index:value pair.
LIBSVM_START = re.compile(rb"^[ \t]*[-+.\d][-+.,\deE]*[ \t]+(qid|\d+):", re.MULTILINE)
# A line of index:value pairs after any number of labels. It accepts malformed rows, which the parser reports.
LIBSVM_LINE = re.compile(
    rb"[ \t]*+((?:[-+.\d]++, ?)*+[^\s:,;|]++[ \t]++(?!:))?"
    rb"((qid|\d++)[ \t]*+:[ \t]*+[-+.\deE]*+[ \t]*+)++(#.*)?"
)


def read_training_data(
    file: PathOrFile,
    *,
    task: TaskName = "classification",
    label: str | None = None,
    no_label: bool = False,
    scale: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    categorical: Sequence[str] = (),
    ignore: Sequence[str] = (),
    precomputed: bool = False,
    keep_origin: bool = False,
    keep_raw: bool = False,
) -> PreparedFile:
    """Read a file and fit its preprocessing. docs/data-files.md has the rules and the defaults of `scale`.

    `precomputed` reads LIBSVM's precomputed kernel format. `keep_origin` selects a default scaling with no
    shift. `keep_raw` stores the input of `PreparedFile.refit_transform`. The other options apply to tables,
    and identify a column by name or by 1-based position.
    """
    check_scale(scale or "none")
    if precomputed and scale not in (None, "none"):
        raise InputError(f"--scale {scale} does not apply to a precomputed kernel; omit --scale")
    default_scale = "maxabs" if keep_origin else "standard"
    with open_input(file) as source:
        if not _is_libsvm(source):
            if precomputed:
                raise FileFormatError(
                    f"--kernel precomputed expects lines such as `1 0:1 1:4 2:6`, and {source.name} has none"
                )
            from svmsolve.io.tables.columns import ColumnOptions  # these import pyarrow
            from svmsolve.io.tables.preparation import read_training_table

            options = ColumnOptions(label, categorical, ignore, task, no_label)
            scale = scale or default_scale
            return read_training_table(source, options, header, decimal, date_order, scale, keep_raw)
        _reject_table_options(
            source,
            label=label,
            no_label=no_label or None,
            header=header,
            decimal=decimal,
            date_order=date_order,
            categorical=categorical or None,
            ignore=ignore or None,
        )
        rows = read_rows(source, needs_labels=task != "one_class")
    classes = _find_classes(rows, source.name) if task == "classification" else ()
    features: KernelColumns | NumberedFeatures
    if precomputed:
        features = KernelColumns.from_matrix(rows.matrix, rows.line_numbers, source.name)
        X = features.extract_kernel(rows.matrix, source.name)
    else:
        if scale is None:
            scale = default_scale if task != "classification" and is_unscaled(rows.matrix) else "none"
        features, X = _fit_numbered_features(rows, source.name, scale)
    class_names = tuple(rows.label_texts[value] for value in classes)
    preprocessing = Preprocessing(features, classes, class_names, task=task)
    notes = features.describe_steps()
    if task == "one_class" and len(rows.label_texts) > 1:
        notes.insert(0, "Ignored the labels: one-class training uses every row.")
    raw_features = None
    if keep_raw and isinstance(features, NumberedFeatures) and features.scale != "none":
        raw_features = features.layout.reorder_columns(rows.matrix)
    y = drop_if_unlabeled(rows.labels)
    return PreparedFile(X, y, rows.line_numbers, preprocessing, notes, raw_features=raw_features)


def _find_classes(rows: LibsvmRows, file_name: str) -> tuple[float, ...]:
    classes = np.array(sorted(rows.label_texts))
    if reason := find_label_error(classes, len(rows.labels)):
        raise InputError(f"{file_name}: the label is not a class: {reason}{get_regression_hint(classes)}")
    return tuple(classes.tolist())


def _fit_numbered_features(rows: LibsvmRows, file_name: str, scale: str) -> tuple[NumberedFeatures, Matrix]:
    if is_kernel_matrix(rows.matrix):
        raise InputError(
            f"{file_name} is a precomputed kernel (feature 0 is a serial number); pass --kernel precomputed"
        )
    layout = FeatureLayout.from_matrix(rows.matrix)
    X = layout.reorder_columns(rows.matrix)
    try:
        features = NumberedFeatures.fit(X, layout, scale)
        return features, features.transform(X)[0]
    except MemoryError:
        raise TooLargeError(f"out of memory while scaling {describe_size(X)}") from None


def read_prediction_data(
    file: PathOrFile,
    preprocessing: Preprocessing,
    *,
    header: bool | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    label: str | None = None,
    keep: Sequence[str] = (),
) -> PreparedFile:
    """Read a file of the same kind as the training file, and apply `preprocessing`. Labels are optional.

    For a table, `label` overrides the label column, and `keep` lists columns to return verbatim.
    If LIBSVM text has features that were absent in training, X is sparse and has extra columns.
    """
    features = preprocessing.features
    with open_input(file) as source:
        is_libsvm = _is_libsvm(source)
        if isinstance(features, NamedFeatures):
            if is_libsvm:
                raise FileFormatError(f"{source.name} is LIBSVM text, but the model was trained on a table")
            from svmsolve.io.tables.preparation import read_prediction_table  # imports pyarrow

            return read_prediction_table(source, preprocessing, header, decimal, date_order, label, keep)
        if TABLE_SUFFIX.search(source.name) and not is_libsvm:
            raise FileFormatError(f"{source.name} is a table, but the model was trained on LIBSVM text")
        _reject_table_options(
            source, header=header, decimal=decimal, date_order=date_order, label=label, keep=keep or None
        )
        rows = read_rows(source, needs_labels=False)
    notes: list[str] = []
    if isinstance(features, KernelColumns):
        X = features.extract_kernel(rows.matrix, source.name)
    else:
        X, notes = features.transform(features.layout.reorder_columns(rows.matrix))
    return PreparedFile(X, drop_if_unlabeled(rows.labels), rows.line_numbers, preprocessing, notes)


def _is_libsvm(source: InputFile) -> bool:
    head = source.head.removeprefix(codecs.BOM_UTF8)
    if head.startswith(b"PAR1"):
        return False
    lines = [line for line in head.splitlines() if line.strip() and not line.startswith(b"#")]
    if 2 * sum(1 for line in lines if LIBSVM_LINE.fullmatch(line)) > len(lines):
        return True
    return not TABLE_SUFFIX.search(source.name) and LIBSVM_START.search(head) is not None


def _reject_table_options(source: InputFile, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(
                f"{source.name}: --{name.replace('_', '-')} applies only to tables, not to LIBSVM text"
            )
