"""`import_model`: reads a model that LIBSVM, LIBLINEAR or scikit-learn fitted."""

import codecs
import os
from typing import TYPE_CHECKING

from svmsolve.errors import FileFormatError
from svmsolve.io.importers import liblinear, libsvm
from svmsolve.io.input_file import PathOrFile, open_input
from svmsolve.io.model_file.saved_model import SavedModel, is_composite

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

SIGNATURE_KEYS = ("svm_type", "kernel_type", "solver_type", "nr_class")
SNIFFED_LINES = 3


def import_model(source: "PathOrFile | BaseEstimator") -> SavedModel:
    """Read a LIBSVM or LIBLINEAR model file, or convert a fitted estimator of `sklearn.svm`.

    The estimator may be in any pipeline or search that `save` takes. The result is of the type that `load`
    returns. It predicts as its tool does, and has no certificate; `audit` computes one.
    """
    if not isinstance(source, str | os.PathLike) and not hasattr(source, "read"):
        from svmsolve.io.importers.scikit_learn import convert_estimator  # imports scikit-learn

        if is_composite(source):
            return SavedModel.from_pipeline(source, convert_estimator)
        return convert_estimator(source)
    with open_input(source) as file:
        head = file.head
        if not _has_known_key(head):
            hint = "; for an svmsolve model file, call svmsolve.load" if head.startswith(b"PK") else ""
            raise FileFormatError(
                f"{file.name}, line 1: expected svm_type or solver_type, with which a LIBSVM or LIBLINEAR "
                f"model file starts{hint}"
            )
        is_liblinear = b"solver_type" in head or b"nr_feature" in head
        reader = liblinear.read_liblinear_model if is_liblinear else libsvm.read_libsvm_model
        content = file.stream.read().removeprefix(codecs.BOM_UTF8)
    return reader(file.name, content)


def is_importable(path: str) -> bool:
    """Whether the file starts as a LIBSVM or LIBLINEAR model file does."""
    with open_input(path) as file:
        return _has_known_key(file.head)


def _has_known_key(head: bytes) -> bool:
    """Any line of the header suffices, so that a damaged first line is reported as such."""
    lines = head.removeprefix(codecs.BOM_UTF8).split(b"\n", SNIFFED_LINES)[:SNIFFED_LINES]
    keys = {line.partition(b" ")[0].decode(errors="replace") for line in lines}
    return not head.startswith(b"PK") and not keys.isdisjoint(SIGNATURE_KEYS)
