"""Decomposes one prediction into the contributions of features or support vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from svmsolve.compute.arrays import Array, Floats, Indices, Matrix, RowIndex, is_sparse_matrix
from svmsolve.compute.matrix.rows import Rows
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.problem.spec import TaskName
from svmsolve.problem.validation import copy_to_host, is_lazy
from svmsolve.results.decisions import DecisionRule, compute_margin_table, find_rivals
from svmsolve.results.formatting import Cells, format_html_table, format_text_table
from svmsolve.results.scorers import FactoredScorer, KernelScorer, LinearScorer, Scorer

if TYPE_CHECKING:
    import pandas as pd

MAX_PRINTED_PARTS = 8  # keeps the printout short


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """`score` is `intercept` plus the sum of `parts`, the nonzero contributions in descending magnitude.

    Each part is a value times a weight: a feature's x and w, or a training row's K(x_i, x) and β.
    """

    task: TaskName
    prediction: Any
    rival: Any  # the class that the prediction is compared with, or None
    favoured: Any  # the class that a positive contribution favors, or None
    intercept: float
    by_rows: bool  # whether the parts belong to training rows rather than features
    names: Array
    labels: Array | None  # the training rows' classes
    values: Floats
    weights: Floats

    @property
    def parts(self) -> Floats:
        return self.values * self.weights

    @property
    def score(self) -> float:
        return float(self.intercept + self.parts.sum())

    def to_frame(self) -> "pd.DataFrame":
        """Every part, indexed by the name of its feature or training row."""
        import pandas as pd

        return pd.DataFrame(self._build_columns(), pd.Index(self.names, name=self._index_name))

    @property
    def _index_name(self) -> str:
        return "row" if self.by_rows else "feature"

    def _build_columns(self) -> dict[str, Array]:
        if not self.by_rows:
            return {"value": self.values, "weight": self.weights, "part": self.parts}
        labels = {} if self.labels is None else {"label": self.labels}
        return labels | {"kernel": self.values, "beta": self.weights, "part": self.parts}

    def _format_title(self) -> str:
        if self.task == "regression":
            return f"Predicted {self.prediction:.6g}"
        if self.task == "one_class":
            label = "an inlier" if self.prediction > 0 else "an outlier"
            return f"Predicted {label}; a negative contribution favors an outlier"
        comparison = f"{self.prediction!r} rather than {self.rival!r}"
        return f"Predicted {comparison}; a positive contribution favors {self.favoured!r}"

    def _build_cells(self) -> Cells:
        columns = self._build_columns()

        def format_total(name: str, amount: float) -> list[str]:
            return [name, *[""] * (len(columns) - 1), f"{amount:+.4g}"]

        def format_cell(column: str, index: int) -> str:
            value = columns[column][index]
            return str(value) if column == "label" else format(value, "+.4g" if column == "part" else ".4g")

        count = len(self.names)
        # Never sum a single part.
        printed_count = count if count == MAX_PRINTED_PARTS + 1 else min(count, MAX_PRINTED_PARTS)
        lines = [[self._index_name, *columns]]
        lines += [
            [str(self.names[k]), *(format_cell(column, k) for column in columns)]
            for k in range(printed_count)
        ]
        if count > printed_count:
            lines.append(
                format_total(
                    f"{count - printed_count:,} other {self._index_name}s", np.sum(self.parts[printed_count:])
                )
            )
        return [*lines, format_total("intercept", self.intercept), format_total("score", self.score)]

    @property
    def _text_column_count(self) -> int:
        return 1 if self.labels is None else 2

    def __repr__(self) -> str:
        indented = [[f"  {name}", *others] for name, *others in self._build_cells()]
        return f"{self._format_title()}\n{format_text_table(indented, self._text_column_count)}"

    def _repr_html_(self) -> str:
        return format_html_table(
            self._build_cells(), self._format_title(), left_columns=self._text_column_count
        )


class _Comparison(NamedTuple):
    """The score to explain: a signed sum of the binary problems' scores."""

    prediction: Any
    signs: dict[int, float]  # by problem
    rival: Any = None
    favored_class: Any = None


class _Contributions(NamedTuple):
    """Values and weights, for a subset of the features or support vectors."""

    indices: Indices
    values: Floats
    weights: Floats

    def sort_by_magnitude(self) -> "_Contributions":
        magnitudes = abs(self.values * self.weights)
        nonzero = np.flatnonzero(magnitudes)
        order = nonzero[np.argsort(-magnitudes[nonzero], kind="stable")]
        return _Contributions(self.indices[order], self.values[order], self.weights[order])


def explain_row(
    rule: DecisionRule,
    scorer: Scorer,
    row: Rows,
    rival: Any,
    index: RowIndex | None,
    feature_names: Sequence[str] | Array | None,
) -> Explanation:
    """`index` labels the training rows, and `feature_names` the columns."""
    comparison = _choose_comparison(rule, scorer.compute_scores(row).T, rival)
    labels = None
    if isinstance(scorer, KernelScorer):
        contributions = _compute_vector_contributions(scorer, row, comparison).sort_by_magnitude()
        names = scorer.get_row_names(index)[contributions.indices]
        labels = _get_vector_labels(rule, scorer, contributions.indices)
    else:
        contributions = _compute_feature_contributions(scorer, row, comparison).sort_by_magnitude()
        names = (
            contributions.indices
            if feature_names is None
            else np.asarray(feature_names, object)[contributions.indices]
        )
    return Explanation(
        task=rule.task,
        prediction=comparison.prediction,
        rival=comparison.rival,
        favoured=comparison.favored_class,
        intercept=float(sum(sign * scorer.b[problem] for problem, sign in comparison.signs.items())),
        by_rows=isinstance(scorer, KernelScorer),
        names=names,
        labels=labels,
        values=contributions.values,
        weights=contributions.weights,
    )


def _choose_comparison(rule: DecisionRule, scores: Floats, rival: Any) -> _Comparison:
    """`scores` has shape (1, problems)."""
    if rival is not None and rule.task != "classification":
        raise UnsupportedError(f"rival applies to classification only, not task={rule.task!r}; omit it")
    if rule.task == "regression":
        return _Comparison(float(scores[0, 0]), {0: 1.0})
    classes = rule.classes.tolist()
    predicted_codes = rule.predict_codes(scores)
    predicted = int(predicted_codes[0])
    if rule.task == "one_class":
        return _Comparison(classes[predicted], {0: 1.0})

    problems = rule.pairing.problems[predicted]
    if rival is None:
        rival_code = int(
            find_rivals(
                rule, predicted_codes, compute_margin_table(rule, predicted_codes, scores[:, problems])
            )[0]
        )
    elif (rival_code := rule.encode_label(rival)) == predicted:
        raise InputError(f"rival={classes[predicted]!r} is the predicted class; pass another class")
    if rule.scheme == "binary":  # the score keeps the sign of `decision_function`
        return _Comparison(classes[predicted], {0: 1.0}, classes[rival_code], classes[1])
    if rule.scheme == "ovr":
        signs = {predicted: 1.0, rival_code: -1.0}
    elif predicted > rival_code:
        signs = {int(problems[rival_code]): 1.0}
    else:
        signs = {int(problems[rival_code - 1]): -1.0}  # the columns skip the predicted class
    return _Comparison(classes[predicted], signs, classes[rival_code], classes[predicted])


def _compute_feature_contributions(
    scorer: LinearScorer | FactoredScorer, row: Rows, comparison: _Comparison
) -> _Contributions:
    _, columns, values = row.to_sparse().data
    weights = np.zeros(len(columns))
    for problem, sign in comparison.signs.items():
        weights += sign * scorer.select_output(problem).w[0, columns]
    return _Contributions(columns.astype(np.intp), values.astype(np.float64), weights)


def _compute_vector_contributions(scorer: KernelScorer, row: Rows, comparison: _Comparison) -> _Contributions:
    weights = np.zeros(len(scorer.support))
    for problem, sign in comparison.signs.items():
        weights += sign * scorer.get_output_coef(problem)
    return _Contributions(np.arange(len(weights)), scorer.compute_kernel_values(row), weights)


def _get_vector_labels(rule: DecisionRule, scorer: KernelScorer, indices: Indices) -> Array | None:
    """The classes of these support vectors, or None if the scorer does not record them."""
    if rule.scheme == "binary":  # β = αy
        return np.asarray(rule.classes[(scorer.coef[indices, 0] > 0).astype(np.intp)])
    starts = scorer.starts if rule.scheme == "ovo" else scorer.class_starts
    if starts is None:
        return None
    return np.asarray(rule.classes[np.searchsorted(starts, indices, side="right") - 1])


def to_single_row(x: Any) -> Matrix:
    """Convert a list, array, series, dict, or one-row frame or sparse matrix, keeping column names."""
    x = copy_to_host(x)
    if is_lazy(x):
        raise InputError("explain does not support Dask input; call x.compute() first")
    if isinstance(x, Mapping) and not is_sparse_matrix(x):
        import pandas as pd

        return pd.DataFrame([x])
    if not hasattr(x, "shape"):
        x = np.atleast_1d(x)
    if len(x.shape) < 2:
        return x.to_frame().T.infer_objects() if hasattr(x, "to_frame") else x.reshape(1, -1)
    if x.shape[0] != 1:
        raise InputError(f"x must be one row, got shape {x.shape}; pass X[i] or X.iloc[i]")
    return x


def to_single_item(x: Any, training_items: Any) -> Any:
    """Wrap x in the same type of container as `training_items`, for a kernel function on arbitrary items."""
    if isinstance(training_items, list):
        return [x]
    if training_items.ndim > 1:
        return to_single_row(x)
    if hasattr(training_items, "iloc"):
        return type(training_items)([x])
    if training_items.dtype != object:
        return np.array([x])
    items = np.empty(1, object)
    items[0] = x  # np.array would unpack an item that is a sequence
    return items
