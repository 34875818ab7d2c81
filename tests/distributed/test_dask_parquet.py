"""A directory of Parquet files is preprocessed like a single file with the same rows."""

import json
import sys
from decimal import Decimal

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import svmsolve
from svmsolve import InputError
from svmsolve.io.preprocessing import Preprocessing
from svmsolve.io.tables import parquet_directory
from svmsolve.io.tables.features import NamedFeatures
from svmsolve.io.tables.parquet_directory import read_parquet_directory


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    size, count = np.sort(rng.normal(1e4, 30, 900)), rng.integers(0, 9, 900)
    sick = np.where(size + 5 * count + rng.normal(0, 20, 900) > 10_020, "yes", "no")
    return pd.DataFrame({"id": np.arange(900), "size": size, "count": count, "constant": 0.1, "sick": sick})


def read_directory(directory, **options):
    data = read_parquet_directory(directory, **options)
    return data.X, data.y, data.preprocessing, data.notes


def write_partitions(frame, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for k, (start, stop) in enumerate([(0, 100), (100, 100), (100, 650), (650, 900)]):
        frame.iloc[start:stop].to_parquet(directory / f"{k}.parquet", index=False)
    return directory


@pytest.mark.parametrize("scale", ["standard", "range", "none"])
def test_scaling_matches_single_table(frame, tmp_path, scale):
    X, y, preprocessing, notes = read_directory(write_partitions(frame, tmp_path), scale=scale)
    columns = {name: frame[name].to_numpy(float) for name in ("size", "count", "constant")}
    expected = NamedFeatures.fit(columns, scale).transform(columns)[0]
    assert_allclose(X.compute(), expected, atol=1e-10)
    assert_array_equal(Preprocessing.from_dict(preprocessing.to_dict()).transform(frame), X.compute())
    assert (preprocessing.label, preprocessing.classes) == ("sick", ("no", "yes"))
    assert "Excluded 'id': it is a row identifier." in notes
    assert svmsolve.solve(X, y).primal == pytest.approx(
        svmsolve.solve(expected, frame["sick"]).primal, rel=1e-6
    )


@pytest.mark.parametrize(
    ("stored", "classes", "spellings"),
    [
        (["+1", "-1", "1.0", None], (-1.0, 1.0), ("-1", "+1")),
        ([1, 0, 1, np.nan], (0.0, 1.0), ("0", "1")),
        ([True, False, True, None], ("false", "true"), ("false", "true")),
        (["b", "a", "b ", ""], ("a", "b"), ("a", "b")),
    ],
)
def test_labels_are_parsed_as_for_single_table(frame, tmp_path, stored, classes, spellings):
    frame.insert(0, "Out Come", pd.array(stored * 225))
    X, y, preprocessing, notes = read_directory(
        write_partitions(frame, tmp_path), label="outcome", ignore=["6"]
    )
    assert (preprocessing.classes, preprocessing.class_names) == (classes, spellings)
    assert y.compute().tolist() == [classes[1], classes[0], classes[1]] * 225
    assert len(X) == 675 and "Dropped rows with no label: 225." in notes


def assert_matches_frame(directory, frame):
    X, y, preprocessing, notes = read_directory(directory, scale="none")
    assert preprocessing.label == "sick"
    assert_array_equal(X.compute(), frame[["size", "count", "constant"]])
    assert y.compute().tolist() == frame["sick"].tolist()
    return notes


def test_hidden_files_and_parent_partition_keys_are_ignored(frame, tmp_path):
    directory = write_partitions(frame, tmp_path / "date=2026" / ".cache" / "herd [1]")
    for ignored_directory in ("_temporary/0", ".ipynb_checkpoints", "more/.trash"):
        write_partitions(frame, directory / ignored_directory)
    for marker in ("_SUCCESS", ".0.parquet.crc", "._0.parquet", "README.md"):
        (directory / marker).write_text("not Parquet")
    assert_matches_frame(directory, frame)


def test_hive_partition_directories_add_column(frame, tmp_path):
    frame.to_parquet(tmp_path / "herd", partition_cols=["sick"])
    assert_matches_frame(tmp_path / "herd", frame.sort_values("sick", kind="stable"))


def test_index_and_uuids_are_skipped_and_decimals_are_numeric(frame, tmp_path):
    frame["size"] = frame["size"].round(3)
    frame.loc[1, "id"] = 0
    stored = frame.assign(size=frame["size"].astype(str).map(Decimal), part=1).set_index(
        ["part", frame.index % 2]
    )
    keys = pa.array([b"\xff" * 16] * 900, pa.binary(16))
    pq.write_table(pa.table(stored).append_column("key", keys), tmp_path / "0.parquet")
    notes = " ".join(assert_matches_frame(tmp_path, frame))
    assert all(
        fragment in notes
        for fragment in ("Skipped 'key'", "'part': it is the index", "'id': it is a row identifier")
    )


def test_integer_and_float_schemas_are_unified(frame, tmp_path):
    frame["count"] = frame["count"] + (frame.index >= 450) / 2
    frame[:450].astype({"count": int}).to_parquet(tmp_path / "part9.parquet")
    frame[450:].to_parquet(tmp_path / "part10.parquet")
    assert_matches_frame(tmp_path, frame)


def test_large_file_is_split(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_directory, "PARTITION_BYTES", 1)
    frame.to_parquet(tmp_path / "0.parquet", row_group_size=300)
    assert read_parquet_directory(tmp_path).X.npartitions == 3
    assert_matches_frame(tmp_path, frame)


def test_class_named_na_is_kept(frame, tmp_path):
    frame["sick"] = frame["sick"].replace({"no": "NA"})
    assert_matches_frame(write_partitions(frame, tmp_path), frame)


def test_hive_files_without_a_suffix_are_read(frame, tmp_path):
    frame[:450].to_parquet(tmp_path / "000000_0")
    frame[450:].to_parquet(tmp_path / "part-00001")
    (tmp_path / "000002_0").touch()
    (tmp_path / "README").write_text("not data")
    assert_matches_frame(tmp_path, frame)
    (tmp_path / "000003_0").write_text("1,2,3")
    with pytest.raises(svmsolve.FileFormatError, match="000003_0"):
        read_parquet_directory(tmp_path)


@pytest.mark.parametrize("marker", ["_spark_metadata", ".hoodie"])
@pytest.mark.parametrize("path", ["parent", "parent/table", "parent/table/part=1"])
def test_unsupported_table_format_is_rejected_from_any_level(frame, tmp_path, marker, path):
    write_partitions(frame, tmp_path / "parent/table/part=1")
    (tmp_path / "parent/table" / marker).mkdir()
    with pytest.raises(svmsolve.UnsupportedError, match=r"table is .*(_spark_metadata|Hudi)"):
        read_parquet_directory(tmp_path / path)


@pytest.fixture
def delta_table(frame, tmp_path):
    """A table that was overwritten, so that its first 100 rows survive only in deleted files."""
    directory = tmp_path / "tables/herd"
    deltalake.write_deltalake(directory, frame[:100], partition_by=["count"])
    deltalake.write_deltalake(directory, frame[100:600], mode="overwrite")
    deltalake.write_deltalake(directory, frame[600:], mode="append")
    return directory


def assert_has_rows(directory, expected):
    X, y, _, _ = read_directory(directory, label="sick", scale="none")
    actual = X.compute().assign(sick=y.compute().to_numpy()).sort_values("size")
    assert_array_equal(actual[["size", "count"]], expected[["size", "count"]])
    assert actual["sick"].tolist() == expected["sick"].tolist()


def test_delta_table_excludes_deleted_rows(delta_table, frame):
    assert_has_rows(delta_table, frame[100:])


def test_path_inside_or_above_a_delta_table_is_rejected(delta_table):
    for path in delta_table.parent, delta_table / "count=1":
        with pytest.raises(svmsolve.UnsupportedError, match="herd is a Delta Lake table"):
            read_parquet_directory(path, label="sick")


def test_delta_partition_values_come_from_the_log(delta_table, frame):
    for directory in delta_table.glob("count=*"):
        directory.rename(directory.with_name(directory.name.replace("count=", "p")))
    for commit in delta_table.glob("_delta_log/*.json"):
        commit.write_text(commit.read_text().replace('"path":"count=', '"path":"p'))
    assert_has_rows(delta_table, frame[100:])


def test_delta_table_with_an_added_column(delta_table, frame):
    extra = frame[:100].assign(note="new")
    deltalake.write_deltalake(delta_table, extra, mode="append", schema_mode="merge")
    assert len(read_parquet_directory(delta_table, label="sick", ignore=["note"]).X) == 900


def test_incomplete_delta_checkpoint_is_ignored(delta_table, frame):
    deltalake.DeltaTable(delta_table).create_checkpoint()
    log = delta_table / "_delta_log"
    [checkpoint] = log.glob("*.checkpoint.parquet")
    first_part = checkpoint.with_name(checkpoint.name.replace(".parquet", f".{1:010}.{2:010}.parquet"))
    pq.write_table(pq.read_table(checkpoint).slice(0, 4), first_part)
    checkpoint.unlink()
    (log / "_last_checkpoint").unlink()
    assert_has_rows(delta_table, frame[100:])


def test_missing_delta_commit_is_an_error(delta_table):
    (delta_table / f"_delta_log/{1:020}.json").unlink()
    with pytest.raises(svmsolve.FileFormatError, match="as a Delta Lake table"):
        read_parquet_directory(delta_table, label="sick")


@pytest.mark.parametrize("feature", ["deletionVectors", "futureFeature"])
def test_unsupported_delta_reader_feature_is_an_error(delta_table, feature):
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": [feature], "writerFeatures": [feature]}
    (delta_table / f"_delta_log/{3:020}.json").write_text(json.dumps({"protocol": protocol}))
    with pytest.raises(svmsolve.FileFormatError, match=feature):
        read_parquet_directory(delta_table, label="sick")


def test_error_names_the_delta_extra(delta_table, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(svmsolve.UnsupportedError, match="delta extra"):
        read_parquet_directory(delta_table)


def test_invalid_input_errors_name_cause(frame, tmp_path):
    with pytest.raises(InputError, match="Parquet files"):
        read_parquet_directory(tmp_path)
    write_partitions(frame, tmp_path)
    for options, message in [
        ({"label": "count"}, "must be numeric, and 'sick'"),
        ({"label": "size", "ignore": ["sick"]}, "does not hold classes"),
        ({"label": "absent"}, "no column 'absent'"),
    ]:
        with pytest.raises(InputError, match=message):
            read_parquet_directory(tmp_path, **options)
    frame.loc[655, "size"] = np.nan
    with pytest.raises(InputError, match="partition 3, row 5: column 'size' holds NaN"):
        read_parquet_directory(write_partitions(frame, tmp_path))
    frame.drop(columns="count").to_parquet(tmp_path / "4.parquet")
    with pytest.raises(InputError, match=r"4\.parquet has different columns"):
        read_parquet_directory(tmp_path)
    (write_partitions(frame.fillna(0), tmp_path) / "2.parquet").write_text("not Parquet")
    with pytest.raises(svmsolve.FileFormatError, match="cannot be read"):
        read_parquet_directory(tmp_path)
