"""Converts the training data's pandas index, which skops cannot store, to and from arrays."""

from typing import Any

import numpy as np


def encode_index(index: Any) -> dict[str, Any] | None:
    """Return None if `index` is not a pandas index of numbers, text, times or categories."""
    import pandas as pd

    if isinstance(index, pd.RangeIndex):
        return {"range": (index.start, index.stop, index.step), "name": index.name}
    if isinstance(index, pd.MultiIndex):
        return {"levels": list(index.levels), "codes": list(index.codes), "names": list(index.names)}
    if isinstance(index, pd.CategoricalIndex):
        return {
            "categories": index.categories,
            "codes": index.codes,
            "ordered": index.ordered,
            "name": index.name,
        }
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        return {"utc": index.tz_convert(None), "tz": index.tz}
    if isinstance(index, pd.PeriodIndex):
        return {"ordinals": index.asi8, "freq": index.freqstr, "name": index.name}
    if isinstance(index, pd.IntervalIndex):
        return {"left": index.left, "right": index.right, "closed": index.closed, "name": index.name}
    if isinstance(index, pd.Index) and isinstance(index.array, pd.arrays.IntegerArray):
        values = index.to_numpy(index.dtype.numpy_dtype, na_value=0)
        return {"values": values, "mask": index.isna(), "name": index.name}
    # NumPy could round the values of another extension dtype, or lose that dtype.
    if isinstance(index, pd.Index) and isinstance(index.dtype, np.dtype | pd.StringDtype):
        return {"values": index.to_numpy(), "dtype": str(index.dtype), "name": index.name}
    return None


def decode_index(fields: dict[str, Any]) -> Any:
    import pandas as pd

    if "range" in fields:
        return pd.RangeIndex(*fields["range"], name=fields["name"])
    if "levels" in fields:
        return pd.MultiIndex(**fields)
    if "categories" in fields:
        values = pd.Categorical.from_codes(fields["codes"], fields["categories"], fields["ordered"])
        return pd.CategoricalIndex(values, name=fields["name"])
    if "ordinals" in fields:
        return pd.PeriodIndex.from_ordinals(**fields)
    if "left" in fields:
        return pd.IntervalIndex.from_arrays(**fields)
    if "mask" in fields:
        return pd.Index(pd.arrays.IntegerArray(fields["values"], fields["mask"]), name=fields["name"])
    if "utc" in fields:
        return fields["utc"].tz_localize("UTC").tz_convert(fields["tz"])
    return pd.Index(fields["values"], fields["dtype"], name=fields["name"], tupleize_cols=False)
