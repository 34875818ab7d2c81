"""A compiled scanner for LIBSVM text. It returns exactly what `parse_chunk` would, or None.

A decimal is an integer times a power of ten. Where both are exact in float64, one multiplication or division
rounds correctly. Otherwise each is a double-double, the product is computed to about 100 bits, and it is
accepted only if both ends of its error interval round to the same float.
"""

import math
from fractions import Fraction
from functools import cache

import numpy as np
import scipy.sparse

from svmsolve.compute.arrays import Array, Floats
from svmsolve.compute.jit import compiled_strict
from svmsolve.io.class_labels import MAX_EXACT_INTEGER
from svmsolve.io.libsvm.parser import MAX_FEATURE_INDEX, ParsedChunk

TAB, NEWLINE, RETURN, SPACE, HASH, PLUS, MINUS, POINT, ZERO, NINE, COLON = b"\t\n\r #+-.09:"
LOWER_E, UPPER_E, LETTER_Q, LETTER_I, LETTER_D, QUESTION_MARK = b"eEqid?"

MAX_EXACT_POWER = 22  # 1e22 is the last power of ten that float64 represents exactly
MAX_POWER = 250  # prevents overflow and subnormals in every partial product
MANTISSA_LIMIT = 10**17  # below this, one more digit fits in int64
SPLITTER = 2.0**27 + 1  # Veltkamp's constant: splits a float into halves whose products are exact
PRODUCT_ERROR = 2.0**-85  # relative; the true error is below 2**-100
SCAN_FAILED = -1
# Sentinels for the previous feature index:
AFTER_LABEL = -1
AFTER_QID = -2
ROW_DTYPE = np.dtype([(field, np.int64) for field in ("line", "label_start", "label_end", "first_entry")])


@cache
def _get_powers_of_ten() -> Floats:
    """Row MAX_POWER + k is 10**k as a double-double: the nearest float and the remainder."""
    powers = (Fraction(10) ** exponent for exponent in range(-MAX_POWER, MAX_POWER + 1))
    return np.array([(float(power), float(power - Fraction(float(power)))) for power in powers])


@compiled_strict
def _multiply_double_double(mantissa: int, fraction: float, power: float, power_tail: float) -> float:
    """Return (mantissa + fraction) × (power + power_tail), correctly rounded, or NaN if too near a tie."""
    head = float(mantissa)
    tail = float(mantissa - int(head)) + fraction
    head_high = SPLITTER * head - (SPLITTER * head - head)
    power_high = SPLITTER * power - (SPLITTER * power - power)
    head_low = head - head_high
    power_low = power - power_high
    product = head * power
    remainder = head_high * power_high - product + head_high * power_low + head_low * power_high
    remainder = remainder + head_low * power_low + (head * power_tail + tail * power)
    error_bound = product * PRODUCT_ERROR
    lower_bound = product + (remainder - error_bound)
    return lower_bound if lower_bound == product + (remainder + error_bound) else math.nan


@compiled_strict
def _scan_bytes(
    text: Array, powers: Floats, labels: Floats, rows: Array, indices: Array, values: Floats
) -> tuple[int, int, bool]:
    """Fill the arrays, and return the counts of rows and entries and whether every row is sorted.

    `text` ends with a newline, which stops every inner loop. Positions are unsigned, which avoids a
    negative-index check on each byte.
    """
    one = np.uint64(1)
    position = np.uint64(0)
    end = np.uint64(len(text))
    line = row = entry = 0
    previous_index = AFTER_LABEL
    in_row = False
    is_sorted = True
    while position < end:
        byte = text[position]
        if byte == SPACE or byte == TAB or (byte == RETURN and text[position + one] == NEWLINE):  # noqa: SIM109
            position += one
            continue
        if byte == NEWLINE:
            position += one
            line += 1
            in_row = False
            continue
        if byte == HASH:
            while text[position] != NEWLINE and text[position] != RETURN:
                position += one
            continue

        if not in_row:
            rows[row]["line"] = line
            rows[row]["first_entry"] = entry
            previous_index = AFTER_LABEL
            after_digits = position
            while ZERO <= text[after_digits] <= NINE:
                after_digits += one
            is_missing_label = byte == QUESTION_MARK and text[position + one] <= SPACE
            if is_missing_label or text[after_digits] == COLON:
                labels[row] = math.nan
                row += 1
                in_row = True
                if is_missing_label:
                    position += one
                continue

        start = position
        index = 0
        if in_row:
            is_qid = (
                byte == LETTER_Q
                and text[position + one] == LETTER_I
                and text[position + one + one] == LETTER_D
            )
            if is_qid:
                position += np.uint64(3)
                if previous_index != AFTER_LABEL or text[position] != COLON:
                    return SCAN_FAILED, 0, False
                position += one
                start = position
            while ZERO <= text[position] <= NINE and index <= MAX_FEATURE_INDEX:
                index = 10 * index + (text[position] - ZERO)
                position += one
            if is_qid and position > start and text[position] <= SPACE:
                previous_index = AFTER_QID  # a second qid is an error
                continue
            if is_qid or position == start or index > MAX_FEATURE_INDEX or text[position] != COLON:
                return SCAN_FAILED, 0, False
            position += one

        is_negative = text[position] == MINUS
        if is_negative or text[position] == PLUS:
            position += one
        mantissa = exponent = 0
        fraction = 0.0  # the digits that do not fit the mantissa
        digit_weight = 1.0
        after_point = 0
        has_digit = False
        while True:
            digit = text[position] - ZERO
            if 0 <= digit <= 9:
                has_digit = True
                exponent -= after_point
                if mantissa < MANTISSA_LIMIT:
                    mantissa = 10 * mantissa + digit
                else:
                    exponent += 1
                    digit_weight *= 0.1
                    fraction += digit_weight * digit
            elif text[position] == POINT and after_point == 0:
                after_point = 1
            else:
                break
            position += one
        if text[position] == LOWER_E or text[position] == UPPER_E:
            position += one
            sign = -1 if text[position] == MINUS else 1
            if text[position] == MINUS or text[position] == PLUS:
                position += one
            has_digit = has_digit and ZERO <= text[position] <= NINE
            explicit_exponent = 0
            while ZERO <= text[position] <= NINE and explicit_exponent <= MAX_POWER:
                explicit_exponent = 10 * explicit_exponent + (text[position] - ZERO)
                position += one
            exponent += sign * explicit_exponent
        if not has_digit or abs(exponent) > MAX_POWER or (text[position] > SPACE and text[position] != HASH):
            return SCAN_FAILED, 0, False

        if mantissa <= MAX_EXACT_INTEGER and 0 <= exponent <= MAX_EXACT_POWER:
            value = mantissa * powers[MAX_POWER + exponent, 0]
        elif mantissa <= MAX_EXACT_INTEGER and -MAX_EXACT_POWER <= exponent < 0:
            value = mantissa / powers[MAX_POWER - exponent, 0]
        else:
            power = MAX_POWER + exponent
            value = _multiply_double_double(mantissa, fraction, powers[power, 0], powers[power, 1])
            if value != value:
                return SCAN_FAILED, 0, False
        if is_negative:
            value = -value

        if in_row:
            indices[entry] = index
            values[entry] = value
            entry += 1
            is_sorted = is_sorted and index > previous_index
            previous_index = index
        else:
            labels[row] = value
            rows[row]["label_start"] = start
            rows[row]["label_end"] = position
            row += 1
            in_row = True
    return row, entry, is_sorted


def scan_chunk(text: bytes) -> ParsedChunk | None:
    """Parse `text`, which ends with a newline. Return None on an error or on syntax that needs the parser."""
    codes = np.frombuffer(text, np.uint8)
    line_count = int(np.count_nonzero(codes == NEWLINE))
    colon_count = np.count_nonzero(codes == COLON)
    labels = np.empty(line_count)
    rows = np.empty(line_count, ROW_DTYPE)
    indices = np.empty(colon_count, np.int32)
    values = np.empty(colon_count)
    row_count, entry_count, is_sorted = _scan_bytes(
        codes, _get_powers_of_ten(), labels, rows, indices, values
    )
    if row_count == SCAN_FAILED:
        return None
    labels = labels[:row_count]
    rows = rows[:row_count]
    indices = indices[:entry_count]
    values = values[:entry_count]
    indptr = np.append(rows["first_entry"], entry_count)
    if not is_sorted:
        matrix = scipy.sparse.csr_matrix((values, indices, indptr))
        matrix.sum_duplicates()
        if matrix.nnz < entry_count:
            return None
        indices = matrix.indices
        values = matrix.data
    label_texts = {
        float(labels[row]): text[rows["label_start"][row] : rows["label_end"][row]].decode()
        for row in np.unique(labels, return_index=True)[1]
        if not math.isnan(labels[row])
    }
    return ParsedChunk(labels, rows["line"].copy(), np.diff(indptr), indices, values, label_texts, line_count)
