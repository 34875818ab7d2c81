"""Reads a directory of Parquet files as Dask collections, with the same rules as for one table."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.fs

from svmsolve.compute.arrays import Floats
from svmsolve.errors import FileFormatError, InputError, UnsupportedError
from svmsolve.io.class_labels import MAX_CLASSES, find_label_error, get_regression_hint
from svmsolve.io.messages import format_names
from svmsolve.io.preprocessing import Preprocessing
from svmsolve.io.scaling import check_scale, fit_dense_scaling
from svmsolve.io.tables.columns import (
    IDENTIFIER_NAME,
    IDENTIFIER_REASON,
    ColumnOptions,
    count_distinct_integers,
    has_identifier_cardinality,
    parse_column,
)
from svmsolve.io.tables.features import NamedFeatures, NumericColumn
from svmsolve.io.tables.label_column import choose_label
from svmsolve.io.tables.parquet import get_index_columns, select_readable_columns
from svmsolve.io.tables.table import Table, TextCells
from svmsolve.io.tables.text import to_array
from svmsolve.problem.spec import TaskName

PARTITION_BYTES = 1 << 28  # Dask's default; a larger file is split between row groups
TARGET_SAMPLE_ROWS = 100_000  # estimates the spread of the targets to about 1%
DATA_FILE = re.compile(r".*\.(parquet|parq|pq)|\d+_\d+(_copy_\d+)?", re.IGNORECASE)  # the second is Hive's
# These formats keep stale files next to current ones, and only their metadata distinguishes them.
TABLE_FORMATS = {
    "_delta_log": "a Delta Lake table",
    "metadata/*.metadata.json": "an Iceberg table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream (_spark_metadata)",
}


class PartitionSummary(NamedTuple):
    label_counts: dict[Any, int]  # by stored class label
    target_sample: Floats
    row_count: int
    labeled_count: int
    # Over the labeled rows, for each feature: min, max, mean, variance, median and distinct identifiers.
    statistics: Floats


class PreparedDirectory(NamedTuple):
    X: Any  # a Dask data frame, after preprocessing
    y: Any  # a Dask series
    preprocessing: Preprocessing
    notes: list[str]
    target_sample: Floats  # empty for classification


def read_parquet_directory(
    directory: str | Path,
    *,
    task: TaskName = "classification",
    label: str | None = None,
    scale: str = "standard",
    ignore: Sequence[str] = (),
) -> PreparedDirectory:
    """For classification or regression. Fitting the scaling takes one pass over the data."""
    try:
        import dask
        import dask.dataframe as dd
    except ImportError:
        raise UnsupportedError("a Parquet directory requires Dask; install svmsolve's dask extra") from None

    name = str(directory)
    check_scale(scale)
    try:
        # Workers have their own working directory, so they need absolute paths.
        fragments, schema = _list_fragments(Path(directory).resolve(), name)
        options = ColumnOptions(label, ignore=ignore, task=task)
        label, feature_names, excluded, notes = _choose_columns(name, schema, options)
        columns = [*feature_names, label]
        meta = _to_frame(schema.empty_table().select(columns))
        parts = [part for fragment in fragments for part in _split_fragment(fragment)]
        frame = dd.from_map(
            partial(_read_fragment, schema, columns), parts, meta=meta, enforce_metadata=False
        )
        partitions = enumerate(frame.to_delayed(optimize_graph=False))
        row_count = sum(group.num_rows for fragment in fragments for group in fragment.row_groups)
        stride = math.ceil(row_count / TARGET_SAMPLE_ROWS) or 1
        summarize = partial(_summarize_partition, name, label, stride if task == "regression" else None)
        summaries = dask.compute(*[dask.delayed(partial(summarize, k))(part) for k, part in partitions])
    except (InputError, MemoryError):
        raise
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise FileFormatError(f"{name} cannot be read as Parquet files with one schema: {error}") from None

    class_by_label = None
    class_names: dict[Any, str] = {}
    if task == "regression":
        labeled_count = sum(summary.labeled_count for summary in summaries)
        if not labeled_count:
            raise InputError(f"{name}: the target column {label!r} is empty; choose another with --label")
    else:
        class_by_label, class_names, labeled_count = _find_classes(name, label, summaries)
    if unlabeled_count := sum(summary.row_count for summary in summaries) - labeled_count:
        notes.append(f"Dropped rows with no label: {unlabeled_count:,}.")
    nonempty = [summary for summary in summaries if summary.labeled_count]
    features = _fit_features(name, feature_names, nonempty, scale, excluded)
    classes = tuple(sorted(class_names))
    preprocessing = Preprocessing(features, classes, tuple(class_names[c] for c in classes), label, task=task)
    prepare = partial(_prepare_partition, features, label, class_by_label)
    prepared = frame.map_partitions(prepare, meta=prepare(meta), enforce_metadata=False)
    notes += preprocessing.describe_steps()
    target_sample = np.concatenate([summary.target_sample for summary in summaries])
    return PreparedDirectory(prepared[features.names], prepared[label], preprocessing, notes, target_sample)


def _list_fragments(directory: Path, name: str) -> tuple[list[Any], Any]:
    """Return one fragment per file, in natural order, and a schema that includes the partition columns."""
    is_delta = (directory / "_delta_log").is_dir()
    dataset = _open_delta_table(directory, name) if is_delta else _open_plain_files(directory, name)
    fragments = sorted(dataset.get_fragments(), key=lambda fragment: _get_natural_sort_key(fragment.path))
    if not fragments:
        raise FileFormatError(f"{name} contains no Parquet files")
    if is_delta:
        return fragments, dataset.schema
    for fragment in fragments:
        if set(fragment.physical_schema.names) != set(fragments[0].physical_schema.names):
            raise ValueError(f"{fragment.path} has different columns from {fragments[0].path}")
    schemas = [dataset.schema, *(fragment.physical_schema for fragment in fragments)]
    return fragments, pa.unify_schemas(schemas, promote_options="permissive")


def _get_natural_sort_key(path: str) -> list[str | int]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def _open_delta_table(directory: Path, name: str) -> Any:
    try:
        import deltalake
    except ImportError:
        raise UnsupportedError(f"{name} is a Delta Lake table; install svmsolve's delta extra") from None
    filesystem = pyarrow.fs.SubTreeFileSystem(str(directory), pyarrow.fs.LocalFileSystem())
    try:
        return deltalake.DeltaTable(directory).to_pyarrow_dataset(filesystem=filesystem)
    except deltalake.exceptions.DeltaError as error:
        raise FileFormatError(f"cannot read {name} as a Delta Lake table: {error}") from None


def _open_plain_files(directory: Path, name: str) -> Any:
    """Skip names that start with _ or a dot, which Spark, Hive and pyarrow use for incomplete output."""
    files: list[Path] = []
    directories = list(directory.parents)
    for root, children, names in directory.walk(follow_symlinks=True):
        children[:] = [child for child in children if child[0] != "." and (child[0] != "_" or "=" in child)]
        directories.append(root)
        files += [root / file for file in names if file[0] not in "._" and _is_data_file(root / file)]
    for root in directories:
        for pattern, table_format in TABLE_FORMATS.items():
            if any(root.glob(pattern)):
                hint = "pass that path" if pattern == "_delta_log" else "export it to plain Parquet files"
                raise UnsupportedError(
                    f"cannot read {name}: {root} is {table_format}, with stale files; {hint}"
                )
    paths = sorted(map(str, files), key=_get_natural_sort_key)
    return pyarrow.dataset.dataset(paths, partitioning="hive", partition_base_dir=str(directory))


def _is_data_file(path: Path) -> bool:
    with path.open("rb") as file:
        signature = file.read(4)
    # Hive writes an empty file for an empty bucket.
    return signature == b"PAR1" or bool(DATA_FILE.fullmatch(path.name) and (signature or path.suffix))


def _split_fragment(fragment: Any) -> list[Any]:
    """Split a file into runs of row groups, one per partition."""
    sizes = np.array([group.total_byte_size for group in fragment.row_groups], np.int64)
    partitions = (np.cumsum(sizes) - sizes) // PARTITION_BYTES
    runs = np.split(np.arange(len(sizes)), 1 + np.flatnonzero(np.diff(partitions)))
    return [fragment.subset(row_group_ids=run.tolist()) for run in runs]


def _read_fragment(schema: Any, columns: list[str], fragment: Any) -> Any:
    return _to_frame(fragment.to_table(schema=schema, columns=columns, use_threads=False))


def _to_frame(table: Any) -> Any:
    """Convert to pandas, with any non-numeric column as text."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_decimal(column.type):  # a cast through text rounds to the nearest float
            column = column.cast(pa.string()).cast(pa.float64())
        columns[name] = column if _is_numeric(column.type) else column.cast(pa.string())
    return pa.table(columns).to_pandas()


def _choose_columns(
    name: str, schema: Any, options: ColumnOptions
) -> tuple[str, list[str], dict[str, str], list[str]]:
    """Return the label, the feature columns, the excluded columns with reasons, and notes."""
    readable, notes = select_readable_columns(schema)
    table = Table(
        name, dict.fromkeys(readable, np.empty(0)), np.empty(0), index_columns=get_index_columns(schema)
    )
    excluded = options.find_excluded_columns(table)
    names = [column for column in readable if column not in excluded]
    label, label_notes = choose_label(table, names, options)
    if options.task == "regression" and not _is_numeric(schema.field(label).type):
        raise InputError(f"{name}: the target column {label!r} is not numeric; choose another with --label")
    excluded.pop(label, None)
    names = [column for column in names if column != label]
    if non_numeric := [column for column in names if not _is_numeric(schema.field(column).type)]:
        raise UnsupportedError(
            f"{name}: the features of a Parquet directory must be numeric, and {format_names(non_numeric)} "
            "are not; encode them first, or exclude them with --ignore"
        )
    return label, names, excluded, notes + label_notes


def _is_numeric(dtype: Any) -> bool:
    return bool(pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype))


def _summarize_partition(
    name: str, label: str, stride: int | None, index: int, frame: Any
) -> PartitionSummary:
    """One in `stride` regression targets is sampled. `stride` is None for classification."""
    has_label = frame[label].notna().to_numpy()

    def get_finite_values(column: str) -> Floats:
        values = frame[column].to_numpy(np.float64, na_value=np.nan)
        for row in np.flatnonzero(has_label & ~np.isfinite(values))[:1]:
            value = "NaN or a missing value" if np.isnan(values[row]) else "infinity (inf)"
            raise InputError(f"{name}, partition {index}, row {row}: column {column!r} holds {value}")
        return np.asarray(values[has_label])

    label_counts, target_sample = {}, np.empty(0)
    if stride is None:
        counts = frame[label].value_counts(sort=False)
        label_counts = counts[counts > 0].iloc[: MAX_CLASSES + 1].to_dict()
    else:
        targets = get_finite_values(label)
        sample_size = math.ceil(len(targets) / stride)
        target_sample = np.random.default_rng(index).choice(targets, sample_size, replace=False)
    statistics = []
    for column in frame.columns.drop(label) if has_label.any() else []:
        values = get_finite_values(column)
        id_count = count_distinct_integers(values) if IDENTIFIER_NAME.fullmatch(column) else 0
        statistics.append(
            [values.min(), values.max(), values.mean(), values.var(), np.median(values), id_count]
        )
    return PartitionSummary(
        label_counts, target_sample, len(frame), int(has_label.sum()), np.array(statistics)
    )


def _find_classes(
    name: str, label: str, summaries: Sequence[PartitionSummary]
) -> tuple[dict[Any, Any], dict[Any, str], int]:
    """Return the class of each stored label, the name of each class, and the number of labeled rows."""
    stored = list(dict.fromkeys(value for summary in summaries for value in summary.label_counts))
    cells = TextCells.from_arrow(pa.array(stored))
    table = Table(name, {label: cells}, np.arange(len(stored)) + 1, "distinct label", is_typed=True)
    values = to_array(parse_column(table, label, is_categorical=False, is_label=True)).tolist()
    class_by_label: dict[Any, Any] = {}
    class_names: dict[Any, str] = {}
    for original, value, text in zip(stored, values, to_array(table.get_text(label)).tolist(), strict=True):
        if value == value and value != "":  # NaN and "" are missing labels
            class_by_label[original] = value
            class_names.setdefault(value, text)
    labeled_count = sum(
        summary.label_counts.get(value, 0) for summary in summaries for value in class_by_label
    )
    classes = np.array(list(class_names))
    if reason := "it has fewer than two" if len(classes) < 2 else find_label_error(classes, labeled_count):
        raise InputError(
            f"{name}: column {label!r} does not hold classes, since {reason}; "
            f"choose another with --label{get_regression_hint(classes)}"
        )
    return class_by_label, class_names, labeled_count


def _fit_features(
    name: str, names: list[str], summaries: list[PartitionSummary], scale: str, excluded: dict[str, str]
) -> NamedFeatures:
    row_count = sum(summary.labeled_count for summary in summaries)
    weights = np.array([summary.labeled_count for summary in summaries]) / row_count
    statistics = np.stack([summary.statistics.T for summary in summaries], 1)
    minima, maxima, means, variances, medians, id_counts = statistics
    endpoints = np.array([minima.min(axis=0), maxima.max(axis=0)])
    if scale == "standard":  # two rows that have each column's mean and variance
        mean = weights @ means
        deviation = np.sqrt(weights @ (variances + (means - mean) ** 2))
        endpoints = np.where(endpoints[0] == endpoints[1], endpoints, [mean - deviation, mean + deviation])
    shifts, divisors = fit_dense_scaling(endpoints, scale)
    # The value that `predict` imputes. The exact median would take several passes.
    fills = np.quantile(medians, 0.5, axis=0, weights=weights, method="inverted_cdf")
    for column, counts in zip(names, id_counts.T, strict=True):
        if counts.all() and has_identifier_cardinality(int(counts.sum()), row_count):
            excluded[column] = IDENTIFIER_REASON
    columns = tuple(
        NumericColumn(column, float(fill), 0, float(shift), float(divisor))
        for column, fill, shift, divisor in zip(names, fills, shifts, divisors, strict=True)
        if column not in excluded
    )
    if not columns:
        raise InputError(f"{name}: no column is usable as a feature")
    return NamedFeatures(columns, scale, tuple(excluded.items()))


def _prepare_partition(
    features: NamedFeatures, label: str, class_by_label: dict[Any, Any] | None, frame: Any
) -> Any:
    """Preprocess the labeled rows. `class_by_label` is None for regression."""
    if class_by_label is None:
        y = frame[label].to_numpy(np.float64, na_value=np.nan)
        has_label = ~np.isnan(y)
    else:
        indices = pd.Index(list(class_by_label)).get_indexer(frame[label])
        y = np.array(list(class_by_label.values()))[indices]
        has_label = indices >= 0
    frame = frame if has_label.all() else frame[has_label]
    prepared = pd.DataFrame(features.transform(frame)[0], columns=features.names, copy=False)
    prepared[label] = y[has_label]
    return prepared
