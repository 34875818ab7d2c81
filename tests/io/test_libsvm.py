"""Reading LIBSVM text, with the Python parser and with the compiled scanner."""

import bz2
import gzip
import io
import lzma
import os
from decimal import Decimal, localcontext
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from svmsolve.errors import FileFormatError, InputError, TooLargeError
from svmsolve.io.data_file import read_prediction_data, read_training_data
from svmsolve.io.libsvm import reader
from svmsolve.io.libsvm.parser import parse_chunk
from svmsolve.io.libsvm.reader import read_libsvm
from svmsolve.io.libsvm.scanner import scan_chunk

FUZZ_SETTINGS = settings(max_examples=300, derandomize=True, deadline=None, database=None)
PLAIN = b"+1 1:0.5 3:-2\n-1\n+1 2:1e3\n"
PLAIN_X = [[0.5, 0, -2], [0, 0, 0], [0, 1000, 0]]


@pytest.fixture(params=["python parser", "scanner", "scanner on small chunks"])
def parser_backend(request, monkeypatch):
    if request.param != "python parser":
        monkeypatch.setattr(reader, "MAX_PYTHON_PARSER_BYTES", 0)
    if request.param == "scanner on small chunks":
        monkeypatch.setattr(reader, "CHUNK_BYTES", 3)
        monkeypatch.setattr(reader, "CHUNKS_PER_BATCH", 2)


def to_bits(values):
    return np.asarray(values, np.float64).view(np.int64)


VARIANTS = {
    "plain": PLAIN,
    "comments": b"# a: b\n+1 1:0.5 3:-2 # 4:1\n\n-1#\n+1 2:1e3#caf\xe9\n",
    "qid": b"+1 qid:1 1:0.5 3:-2\n-1 qid:1\n+1 qid:12345678901234 2:1e3\n",
    "tabs": PLAIN.replace(b" ", b"\t "),
    "crlf": PLAIN.replace(b"\n", b" \r\n"),
    "cr": PLAIN.replace(b"\n", b"\r"),
    "byte-order mark": b"\xef\xbb\xbf" + PLAIN,
    "unsorted": b"+1 3:-2 1:0.5\n-1\n+1 2:1e3\n",
    "no final newline": PLAIN.rstrip(),
    "gzip": gzip.compress(PLAIN),
    "bzip2": bz2.compress(PLAIN),
    "xz": lzma.compress(PLAIN),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_syntax_variants_give_same_rows(variant, parser_backend, tmp_path):
    path, stream = tmp_path / "data", io.BytesIO(VARIANTS[variant])
    path.write_bytes(VARIANTS[variant])
    for X, y in map(read_libsvm, [path, str(path), stream]):
        assert_array_equal(X.toarray(), PLAIN_X)
        assert_array_equal(y, [1, -1, 1])
        assert (X.format, X.dtype, X.indices.dtype, y.dtype) == ("csr", np.float64, np.int32, np.float64)
        assert_array_equal(X.indices, [0, 2, 1])
    assert not stream.closed
    assert_array_equal(read_training_data(path).X.toarray(), PLAIN_X)


@pytest.mark.parametrize(
    ("row", "token", "message"),
    [
        ("1 1:1 1:2", "1:2", "repeats"),
        ("1 2:0 1:1 2:0", "2:0", "repeats"),
        ("1 1:nan", "1:nan", "finite"),
        ("1 1:1e999", "1:1e999", "finite"),
        ("1 1:1_0", "1:1_0", "finite"),
        ("1 1:", "1:", "finite"),
        ("1 5000000000:1", "5000000000:1", "limit"),
        ("1 -1:1", "-1:1", "index"),
        ("1 7", "7", "index:value"),
        ("1,2 1:1", "1,2", "multi-label"),
        (" 1:1", "1:1", "label"),
        ("cat 1:1", "cat", "label"),
        ("? 1:1", "[?]", "label"),
    ],
)
def test_error_names_file_line_and_token(row, token, message, parser_backend, tmp_path):
    path = tmp_path / "bad.svm"
    path.write_text("1 1:1\n\n" * 5 + row + "\n1 1:1\n")
    with pytest.raises(InputError, match=f"bad.svm, line 11: '{token}' .*{message}"):
        read_libsvm(path)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_truncated_archive_is_rejected(compress):
    with pytest.raises(FileFormatError, match="cannot read"):
        read_libsvm(io.BytesIO(compress(PLAIN * 50)[:-9]))


def test_missing_empty_and_text_mode_files_are_rejected(tmp_path):
    with pytest.raises(FileFormatError, match="No such file"):
        read_libsvm(tmp_path / "absent")
    with pytest.raises(FileFormatError, match="no rows"):
        read_libsvm(io.BytesIO(b"# nothing\n"))
    with pytest.raises(InputError, match="binary mode"):
        read_libsvm(io.StringIO("1 1:1"))


@pytest.mark.parametrize("limit", ["MAX_TEXT_BYTES", "MAX_LINE_BYTES"])
def test_size_limits_apply_after_decompression(limit, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_BYTES", 200)
    monkeypatch.setattr(reader, limit, 100)
    with pytest.raises(TooLargeError, match="limit"):
        read_libsvm(io.BytesIO(gzip.compress(b"1" + b" " * 1000)))


def test_feature_zero_does_not_shift_other_columns():
    with pytest.warns(UserWarning, match="n_features=3"):
        train, _ = read_libsvm(io.BytesIO(b"1 0:1 2:5"))
    test, _ = read_libsvm(io.BytesIO(b"1 1:7 2:5"))
    assert_array_equal(train.toarray(), [[0, 5, 1]])
    assert_array_equal(test.toarray(), [[7, 5]])


@pytest.mark.parametrize(("zero_based", "expected"), [(False, [0, 5, 0, 1]), (True, [1, 0, 5, 0])])
def test_n_features_sets_column_count(zero_based, expected):
    X, _ = read_libsvm(io.BytesIO(b"1 0:1 2:5"), n_features=4, zero_based=zero_based)
    assert_array_equal(X.toarray(), [expected])
    with pytest.raises(InputError, match="needs 3 columns"):
        read_libsvm(io.BytesIO(b"1 0:1 2:5"), n_features=2, zero_based=zero_based)


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        (b"1 0:1 2:5", b"1 1:7 2:5", [7, 5, 0]),
        (b"1 0:1 2:5", b"1 0:9 1:7", [7, 0, 9]),
        (b"1 0:1 2:5", b"1 0:9 2:5 3:4", [0, 5, 9, 4]),
        (b"1 1:7 2:5", b"1 0:9 2:5", [0, 5, 9]),
        (b"1 1:7 2:5", b"1 0:9 3:4", [0, 0, 4, 9]),
        (b"1 1:7 3:5", b"1 1:2", [2, 0, 0]),
        (b"1 1:7 3:5", b"1", [0, 0, 0]),
    ],
)
def test_prediction_columns_align_with_training(train, test, expected):
    preprocessing = read_training_data(io.BytesIO(train)).preprocessing
    assert_array_equal(read_prediction_data(io.BytesIO(test), preprocessing).X.toarray(), [expected])


def test_extra_features_pass_through_scaling():
    preprocessing = read_training_data(io.BytesIO(b"1 1:2 2:1\n2 1:6 2:3"), scale="range").preprocessing
    assert_allclose(read_prediction_data(io.BytesIO(b"1 1:5"), preprocessing).X, [[0.5, -2]])
    wider = read_prediction_data(io.BytesIO(b"1 1:5 4:7"), preprocessing)
    assert_allclose(wider.X.toarray(), [[0.5, -2, 0, 7]])
    assert "zero in training" in wider.notes[0]


def test_line_numbers_and_label_text_are_preserved(parser_backend):
    data = read_training_data(io.BytesIO(b"# title\n+1 1:1\n\n10 1:2\n1.0 1:3\n2 1:4\n"))
    assert_array_equal(data.line_numbers, [2, 4, 5, 6])
    assert data.preprocessing.classes == (1, 2, 10)
    assert data.preprocessing.format_labels(data.y) == ["+1", "10", "+1", "2"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1, 2 1:0 2:1", "'1, 2' has multiple labels"),
        ("1 1 : 0", "'1 : 0' has whitespace next to its colon"),
        ("1 1: 0 2: 1", "'1: 0' has whitespace next to its colon"),
        ("cat 1:0 2:1", "'cat' is not a valid label"),
        ("1:0 2:1", "'1:0' is a feature, but the row must start with a label"),
    ],
)
def test_malformed_rows_are_detected_as_libsvm(row, message):
    with pytest.raises(FileFormatError, match=f"line 1: {message}"):
        read_training_data(io.BytesIO(f"{row}\n".encode() * 5))


def test_prediction_rows_need_no_label(parser_backend):
    preprocessing = read_training_data(io.BytesIO(PLAIN)).preprocessing
    text = b"1:0.5 3:-2\n?\n-1 2:1e3\n? 1:7\n"
    data = read_prediction_data(io.BytesIO(text), preprocessing)
    assert_array_equal(data.X.toarray(), [*PLAIN_X, [7, 0, 0]])
    assert_array_equal(data.y, [np.nan, np.nan, -1, np.nan])
    assert read_prediction_data(io.BytesIO(b"1:1\n"), preprocessing).y is None
    assert scan_chunk(text) is not None


def test_table_option_is_rejected():
    with pytest.raises(InputError, match="--label applies only to tables"):
        read_training_data(io.BytesIO(PLAIN), label="y")


@pytest.mark.parametrize("template", ["{!r}", "{:.18e}", "{:.25g}", "{:.6g}"])
def test_scanner_parses_long_numbers_without_fallback(template):
    rng = np.random.default_rng(0)
    values = rng.normal(size=20_000) * 10.0 ** rng.choice([*range(-200, 12), *range(30, 200)], 20_000)
    texts = [template.format(value) for value in values.tolist()]
    chunk = scan_chunk("\n".join([*texts, ""]).encode())
    assert_array_equal(to_bits(chunk.labels), to_bits([float(text) for text in texts]))


@st.composite
def draw_near_tie(draw):
    value = draw(st.floats(1e-200, 1e200))
    with localcontext(prec=800):
        tie = (Decimal(value) + Decimal(np.nextafter(value, np.inf))) / 2
    return f"{tie:.{draw(st.integers(15, 60))}e}"


@FUZZ_SETTINGS
@given(
    draw_near_tie()
    | st.floats(allow_nan=False, allow_infinity=False).map(repr)
    | st.from_regex(r"[-+]?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2})?", fullmatch=True)
)
@pytest.mark.extended
def test_values_equal_python_float(number):
    text = f"{number} 1:{number}\n".encode()
    chunk = scan_chunk(text) or parse_chunk(text, "fuzz", 1)
    assert to_bits(chunk.labels) == to_bits(chunk.values) == to_bits([float(number)])


FRAGMENTS = [" 1:2", " 3:.5", " 2:-1e2", " 0:0", "\n1", "\n-2", "\n?", " qid:4", *"019:.-+eq#_, \t\r\n\x0b\0"]


@settings(FUZZ_SETTINGS, max_examples=1000)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8))
def test_scanner_agrees_with_python_parser(fragments):
    text = "".join(["1", *fragments, "\n"]).encode()
    scanned = scan_chunk(text)
    if scanned is not None:
        for actual, expected in zip(scanned, parse_chunk(text, "fuzz", 1), strict=True):
            assert_array_equal(actual, expected)


@pytest.mark.skipif("SVMSOLVE_DATA" not in os.environ, reason="SVMSOLVE_DATA is not set")
@pytest.mark.parametrize("name", ["heart_scale", "a1a", "svmguide3", "sonar_scale", "leukemia"])
def test_public_data_matches_scikit_learn(name):
    from sklearn.datasets import load_svmlight_file

    path = Path(os.environ["SVMSOLVE_DATA"], f"{name}.svm.xz")
    X, y = read_libsvm(path)
    with lzma.open(path) as stream:
        expected_X, expected_y = load_svmlight_file(stream, zero_based=False)
    assert_array_equal(to_bits(X.toarray()), to_bits(expected_X.toarray()))
    assert_array_equal(y, expected_y)
