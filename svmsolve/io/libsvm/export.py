"""Writes a model in LIBSVM's model format, or reports why the format cannot represent it.

Regression and one-class models have one score and no classes.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from svmsolve.compute.arrays import Floats, Indices, Matrix
from svmsolve.io.libsvm.text_export import TextExport, format_header
from svmsolve.problem.spec import ProblemSpec
from svmsolve.results.decisions import get_problems_by_class, list_class_pairs
from svmsolve.results.scorers import FactoredScorer, KernelScorer

KERNEL_TYPES = {"linear": "linear", "poly": "polynomial", "rbf": "rbf", "sigmoid": "sigmoid"}
KERNEL_PARAMETERS = {"poly": ("degree", "gamma", "coef0"), "rbf": ("gamma",), "sigmoid": ("gamma", "coef0")}


class _SupportVectors(NamedTuple):
    """A model in LIBSVM's layout, before the classes are reordered."""

    vectors: Matrix
    coef: Floats  # for each vector, a column for each other class; without classes, one column
    class_indices: Indices  # each vector's class; without classes, all 0
    b: Floats


class LibsvmExport(TextExport):
    tool = "LIBSVM"

    def _find_unsupported_model(self) -> str | None:
        kernel = self.saved.form.kernel.name
        if kernel not in KERNEL_TYPES:
            return f"the {kernel} kernel of this model; train with one of {', '.join(KERNEL_TYPES)}"
        if self.saved.model.scheme == "ovr":
            return (
                "a one-vs-rest model; train with --multiclass ovo, or fit SVC(multiclass='ovo'), "
                "with kernel='linear' instead of LinearSVC"
            )
        if self.needs_range_file and self._feature_indices.min() == 0:
            return "the scaling of feature 0, which svm-scale skips; number the features from 1"
        return None

    @property
    def needs_range_file(self) -> bool:
        """Whether data must pass through svm-scale first. A linear model's weights absorb the scaling."""
        return self._scaling is not None and isinstance(self.saved.model.scorer, KernelScorer)

    def iter_range_lines(self) -> Iterator[str]:
        """A file for `svm-scale -r`, which maps shift ∓ divisor to ∓1, and so reproduces the scaling."""
        assert self._scaling is not None
        yield from ("x\n", "-1 1\n")
        shifts = self._scaling.shifts
        divisors = self._scaling.divisors
        ranges = zip(self._feature_indices, shifts - divisors, shifts + divisors, strict=True)
        for index, lower, upper in sorted(ranges):  # svm-scale expects ascending indices
            yield f"{index} {float(lower)!r} {float(upper)!r}\n"

    def iter_model_lines(self) -> Iterator[str]:
        scorer = self.saved.model.scorer
        if isinstance(scorer, KernelScorer):
            support = self._convert_kernel_scorer(scorer)
        else:
            support = self._convert_linear_scorer(self._fold_scaling(scorer))
        yield from self._iter_header_lines(support)
        rows = sp.csr_matrix(support.vectors, dtype=np.float64)
        row_order, coef = self._reorder_classes(support)
        for row in row_order:
            span = slice(rows.indptr[row], rows.indptr[row + 1])
            indices = self._feature_indices[rows.indices[span]].tolist()
            entries = sorted(zip(indices, rows.data[span].tolist(), strict=True))
            pairs = [f"{index}:{value!r}" for index, value in entries]
            # LIBSVM's reader needs a space after the last coefficient, even where no feature follows.
            yield " ".join([*map(repr, coef[row].tolist()), *pairs]) + " \n"

    def _reorder_classes(self, support: _SupportVectors) -> tuple[Indices, Floats]:
        """Return the vectors' order in the file, and their coefficients in the file's order of classes."""
        if not self._has_classes:
            return np.arange(len(support.coef)), support.coef
        order = self._class_order
        ranks = np.argsort(order)
        coef = np.empty_like(support.coef)
        for code in order:
            others = order[order != code]
            signs = np.where((others < code) == (ranks[others] > ranks[code]), 1, -1)
            is_member = support.class_indices == code
            coef[is_member] = signs * support.coef[is_member][:, others - (others > code)]
        return np.argsort(ranks[support.class_indices], kind="stable"), coef

    def _iter_header_lines(self, support: _SupportVectors) -> Iterator[str]:
        kernel = self.saved.form.kernel
        fields: dict[str, Iterable[object]] = {
            "svm_type": [_get_svm_type(self.saved.form)],
            "kernel_type": [KERNEL_TYPES[kernel.name]],
            **{name: [getattr(kernel, name)] for name in KERNEL_PARAMETERS.get(kernel.name, ())},
            "nr_class": [len(self.saved.classes) if self._has_classes else 2],  # as svm-train writes it
            "total_sv": [len(support.coef)],
            **(
                self._get_class_fields(support)
                if self._has_classes
                else {"rho": [-self._convert_intercept(support.b[0])]}
            ),
            "SV": [],
        }
        yield from format_header(fields)

    def _get_class_fields(self, support: _SupportVectors) -> dict[str, Iterable[object]]:
        order = self._class_order
        first, second = order[np.array(np.triu_indices(len(order), 1))]
        problems = get_problems_by_class(len(order))[first, second - (second > first)]
        signs = np.sign(first - second)  # in the file, a positive score selects the first class
        fields: dict[str, Iterable[object]] = {
            "rho": (-signs * support.b[problems]).tolist(),
            "label": self._list_labels(order),
        }
        if (sigmoids := self.saved.model.sigmoids) is not None:
            # LIBSVM gives a pair's first class the probability 1 / (1 + exp(A × score + B)).
            fields["probA"] = (-sigmoids.slopes[problems]).tolist()
            fields["probB"] = (-signs * sigmoids.offsets[problems]).tolist()
        return fields | {"nr_sv": np.bincount(support.class_indices, minlength=len(order))[order]}

    def _convert_kernel_scorer(self, scorer: KernelScorer) -> _SupportVectors:
        assert scorer.vectors is not None
        if self.saved.model.scheme == "binary":
            class_indices = (scorer.coef[:, 0] > 0).astype(np.intp)
        else:
            sizes = np.diff(scorer.starts)
            class_indices = np.repeat(np.arange(len(sizes)), sizes)
        return _SupportVectors(scorer.vectors.to_matrix(), scorer.coef, class_indices, scorer.b)

    def _convert_linear_scorer(self, scorer: FactoredScorer) -> _SupportVectors:
        """An explicit w becomes one support vector of its positive class, with a coefficient of 1."""
        vectors, b = scorer.vectors, scorer.b
        if not self._has_classes:
            return _SupportVectors(vectors, scorer.coef.toarray().T, np.zeros(vectors.shape[0], np.intp), b)

        class_count = len(self.saved.classes)
        entries = scorer.coef.tocoo()
        negatives, positives = np.array(list_class_pairs(class_count))[entries.row].T
        class_indices = np.zeros(vectors.shape[0], np.intp)
        class_indices[entries.col] = np.where(entries.data > 0, positives, negatives)
        coef = np.zeros((len(class_indices), class_count - 1))
        coef[entries.col, np.where(entries.data > 0, negatives, positives - 1)] = entries.data
        return _SupportVectors(vectors, coef, class_indices, b)

    def describe_usage(self) -> list[str]:
        notes = super().describe_usage()
        if self.saved.model.scheme == "ovo" and self.saved.model.tie_order is None:
            notes.append(
                "If classes tie in votes, predictions can differ: svmsolve compares their scores, "
                "and LIBSVM takes the first in the file."
            )
        if self.saved.probability:
            notes.append(
                "`svm-predict -b 1` gives the probabilities, and predicts each row's most probable class, "
                "which near the boundary can differ from the class that the scores predict."
            )
        return notes


def _get_svm_type(form: ProblemSpec) -> str:
    if form.task == "one_class":
        return "one_class"
    if form.task == "regression":
        return "epsilon_svr" if form.nu is None else "nu_svr"
    return "c_svc" if form.nu is None else "nu_svc"
