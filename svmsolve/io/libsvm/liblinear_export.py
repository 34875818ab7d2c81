"""Writes a linear model in LIBLINEAR's model format, or reports why the format cannot represent it."""

from collections.abc import Iterable, Iterator

import numpy as np
import scipy.sparse as sp

from svmsolve.io.libsvm.text_export import TextExport, format_header
from svmsolve.results.scorers import KernelScorer


class LiblinearExport(TextExport):
    tool = "LIBLINEAR"

    def _find_unsupported_model(self) -> str | None:
        if isinstance(self.saved.model.scorer, KernelScorer):
            return (
                f"the {self.saved.form.kernel.name} kernel of this model; use the format 'onnx' or 'libsvm'"
            )
        if self.saved.model.scheme == "ovo":
            return (
                "a one-vs-one model; use the format 'libsvm', train with --multiclass ovr, or fit with "
                "multiclass='ovr'"
            )
        if self._feature_indices.min() == 0:
            return "feature 0; number the features from 1"
        return None

    @property
    def _is_logistic(self) -> bool:
        """Whether it is an imported model whose probabilities LIBLINEAR computes."""
        origin = self.saved.origin
        return self.saved.probability and origin is not None and origin.tool == self.tool

    def _get_solver_type(self) -> str:
        """The closest solver. Prediction depends only on its task, and on whether it is logistic."""
        if self._is_logistic:
            assert self.saved.origin is not None
            return self.saved.origin.model_type
        form = self.saved.form
        if form.task == "one_class":
            return "ONECLASS_SVM"
        loss = "L1LOSS" if form.loss.name == "hinge" else "L2LOSS"
        if form.task == "regression":
            return f"L2R_{loss}_SVR_DUAL"
        return "L1R_L2LOSS_SVC" if form.penalty == "l1" else f"L2R_{loss}_SVC_DUAL"

    def iter_model_lines(self) -> Iterator[str]:
        model = self.saved.model
        assert not isinstance(model.scorer, KernelScorer)
        scorer = self._fold_scaling(model.scorer)
        feature_count = int(self._feature_indices.max())
        # A row for each feature, and a last row for the constant feature, whose value is `bias`.
        weights = np.zeros((feature_count + 1, len(scorer.b)))
        w = scorer.w
        weights[self._feature_indices - 1] = (w.toarray() if sp.issparse(w) else w).T
        weights[-1] = scorer.b
        fields: dict[str, Iterable[object]] = {"solver_type": [self._get_solver_type()], "nr_class": [2]}
        if self._has_classes:
            codes = self._class_order
            if model.scheme == "binary":
                weights *= codes[0] - codes[1]  # a positive score selects the first label
            else:
                codes = codes[~np.isin(codes, model.absent_indices)]
                if len(codes) == 2:  # two classes have one column, and a tie goes to the second
                    codes = codes[::-1]
                    weights = weights[:, codes[:1]] - weights[:, codes[1:]]
                else:
                    weights = weights[:, codes]
            fields |= {"nr_class": [len(codes)], "label": self._list_labels(codes)}
        fields |= {"nr_feature": [feature_count], "bias": [1]}
        if model.task == "one_class":
            fields |= {"bias": [-1], "rho": [-self._convert_intercept(scorer.b[0])]}
            weights = weights[:-1]
        yield from format_header(fields | {"w": []})
        for row in weights:
            yield " ".join(map(repr, row.tolist())) + " \n"

    def describe_usage(self) -> list[str]:
        notes = super().describe_usage()
        if self.saved.probability and not self._is_logistic:
            notes.append("The probabilities are omitted; the format 'onnx' keeps them.")
        if self.saved.task == "one_class":
            notes.append("A one-class model needs LIBLINEAR 2.40 or later.")
        return notes
