"""`save` and `load`. docs/model-file.md describes the format.

Compiled loops do not check bounds, so `load` validates every shape and index.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from svmsolve.certificate.zones import ZONES, AnyZone
from svmsolve.compute.arrays import Array
from svmsolve.engine.reporting import IterationRecord, SolveInfo, SolveStatus
from svmsolve.errors import FileFormatError, UnsupportedError
from svmsolve.io.libsvm.features import KernelColumns, NumberedFeatures
from svmsolve.io.model_file.archive import VERSION, Archive, check_content, open_archive, write_archive
from svmsolve.io.model_file.encoding_fields import decode_encoding, encode_encoding
from svmsolve.io.model_file.origin import PARAMETERS, TOOLS, ModelOrigin
from svmsolve.io.model_file.saved_model import Savable, SavedModel
from svmsolve.io.model_file.scorer_arrays import encode_scorer, read_scorer
from svmsolve.io.output import PathName, open_atomic
from svmsolve.io.preprocessing import Preprocessing
from svmsolve.io.scaling import ClipLimits, ColumnScaling
from svmsolve.problem import checks
from svmsolve.problem.kernels import KERNELS, Kernel
from svmsolve.problem.spec import ProblemOptions, ProblemSpec
from svmsolve.results.decisions import Scheme, Sigmoids, list_class_pairs
from svmsolve.results.model import NO_CLASSES, ONE_CLASS_LABELS, Model
from svmsolve.results.scorers import KernelScorer
from svmsolve.results.summary import ConstraintReport, RowCounts, SolveSummary

MAX_FEATURES = 2**31 - 1  # the compiled loops store column indices as int32
JSON_LABEL = str | int | float  # these round-trip through JSON; bool is an int
LABEL_DTYPE_KINDS = "biufUSMm"
FIXED_CLASSES = {"regression": NO_CLASSES, "one_class": ONE_CLASS_LABELS}  # not stored in the file


def save(model: Savable, file: PathName) -> None:
    """Write a solution, a loaded or imported model, or a fitted estimator, pipeline or search.

    The file is replaced atomically. A model cannot be saved if its kernel is a Python function, or if its
    `coef_` or `intercept_` was replaced.
    """
    saved = SavedModel.from_fitted(model)
    if saved.form.kernel.function is not None:
        raise UnsupportedError(
            "a model with a kernel function cannot be saved, because a model file contains no code; "
            "use a named kernel, or kernel='precomputed'"
        )
    arrays = encode_scorer(saved.model.scorer)
    if saved.model.sigmoids is not None:
        arrays |= saved.model.sigmoids._asdict()
    if saved.scaling is not None:
        arrays |= saved.scaling.to_arrays()
    header = {
        **encode_problem(saved.form),
        "scheme": saved.model.scheme,
        "features": saved.model.n_features,
        "columns": saved.model.columns,
        "absent_classes": saved.model.absent_indices,
        "scores_pairs": saved.scores_pairs,
        "probability": saved.probability,
        "scaling": None if saved.scaling is None else saved.scaling.kind,
        "preprocessing": None if saved.preprocessing is None else saved.preprocessing.to_dict(),
        "row_counts": None if saved.row_counts is None else _encode_row_counts(saved.row_counts),
        "certificates": [_encode_certificate(certificate) for certificate in saved.certificates],
    }
    if saved.encoding is not None or saved.origin is not None:
        header |= {
            "version": VERSION,
            "encoding": saved.encoding and encode_encoding(saved.encoding),
            "origin": saved.origin and _encode_origin(saved.origin),
            "tie_order": saved.model.tie_order,
        }
    if saved.task == "classification":
        if saved.classes.dtype.kind in LABEL_DTYPE_KINDS:
            arrays["classes"] = saved.classes
        else:
            header["classes"] = [_to_json_label(label) for label in saved.classes]
    with open_atomic(file) as stream:
        write_archive(stream, header, arrays)


def load(file: PathName, device: str = "cpu") -> SavedModel:
    """Read a model file. Loading executes no code from it, and the scores equal those of the saved model.

    `device` is where the model predicts: "cpu" or "cuda".
    """
    file_name = os.fspath(file)
    try:
        with Path(file).open("rb") as stream, open_archive(stream, file_name) as archive:
            saved = _read_saved_model(archive)
    except OSError as error:
        raise FileFormatError(f"cannot read {file_name}: {error.strerror or error}") from error
    return replace(saved, model=saved.model.to_device(device))


def _read_saved_model(archive: Archive) -> SavedModel:
    header = archive.header
    if header["version"] < 3:
        header |= {"encoding": None, "origin": None, "tie_order": None}
    form = _decode_problem(header)
    model = _read_model(archive, form.kernel)
    check_content(model.task == form.task, "scheme does not match task")
    origin = None if header["origin"] is None else _decode_origin(header["origin"], form, model)
    problem_classes = _list_problem_classes(model) if origin is None else []
    check_content(len(header["certificates"]) == len(problem_classes), "expected one certificate per problem")
    certificates = tuple(
        _decode_certificate(fields, form, classes, model.n_features)
        for fields, classes in zip(header["certificates"], problem_classes, strict=True)
    )
    scores_pairs = checks.validate_bool("scores_pairs", header["scores_pairs"])
    preprocessing = _decode_preprocessing(header["preprocessing"], model)
    scaling = _read_scaling(archive, model.n_features)
    check_content(preprocessing is None or scaling is None, "preprocessing and scaling are both set")
    count_fields = header.get("row_counts")  # absent in version 1
    row_counts = None if count_fields is None else _decode_row_counts(count_fields, form)
    encoding = None if header["encoding"] is None else decode_encoding(header["encoding"], model.n_features)
    check_content(preprocessing is None or encoding is None, "preprocessing and encoding are both set")
    return SavedModel(model, certificates, preprocessing, scores_pairs, scaling, row_counts, encoding, origin)


def _encode_origin(origin: ModelOrigin) -> dict[str, Any]:
    return {name: getattr(origin, name) for name in ("tool", "model_type", "unknown", "class_weights")}


def _decode_origin(fields: dict[str, Any], form: ProblemSpec, model: Model) -> ModelOrigin:
    tool = checks.validate_choice("tool", fields["tool"], TOOLS)
    unknown = tuple(checks.validate_choice("each of unknown", name, PARAMETERS) for name in fields["unknown"])
    weights = fields["class_weights"]
    if weights is not None:
        weights = tuple(checks.validate_number("each of class_weights", weight) for weight in weights)
        is_valid = len(weights) == len(model.classes) and min(weights) >= 0
        check_content(is_valid, "expected one non-negative value in class_weights per class")
    return ModelOrigin(tool, str(fields["model_type"]), form, unknown, weights)


def encode_problem(form: ProblemSpec) -> dict[str, Any]:
    kernel = form.kernel
    return {
        "task": form.task,
        "C": form.C if form.has_C else None,
        "epsilon": form.epsilon,
        "nu": form.nu,
        "loss": form.loss.tube_name if form.task == "regression" else form.loss.name,
        "power": form.loss.power,
        "penalty": form.penalty,
        "l1_ratio": form.l1_ratio,
        "fit_intercept": form.fit_intercept,
        "intercept_scaling": form.intercept_scaling,
        "kernel": kernel.name,
        "gamma": kernel.gamma,
        "degree": kernel.degree,
        "coef0": kernel.coef0,
    }


def _decode_problem(header: dict[str, Any]) -> ProblemSpec:
    kernel = Kernel(
        checks.validate_choice("kernel", header["kernel"], KERNELS),
        checks.validate_number("gamma", header["gamma"]),
        checks.validate_integer("degree", header["degree"], 0),
        checks.validate_number("coef0", header["coef0"]),
    )
    is_in_range = kernel.gamma >= 0 and kernel.degree <= np.iinfo(np.int32).max
    check_content(is_in_range, "gamma or degree is out of range")
    options = ProblemOptions(
        C=ProblemOptions.C if header["C"] is None else float(header["C"]),
        loss=header["loss"],
        power=header["power"],
        fit_intercept=header["fit_intercept"],
    )
    if header["version"] > 1:
        options = replace(options, task=header["task"], epsilon=header["epsilon"], nu=header["nu"])
        l1_ratio = checks.validate_number("l1_ratio", header["l1_ratio"])
        options = replace(options, penalty=header["penalty"], l1_ratio=l1_ratio)
    form = options.build_spec_with_kernel(kernel)
    # A null must not become a default.
    is_consistent = (form.epsilon, form.nu, form.has_C) == (
        options.epsilon,
        options.nu,
        header["C"] is not None,
    )
    check_content(is_consistent, "C, epsilon and nu do not match task")
    if header["version"] == 1 or header["intercept_scaling"] is None:
        return form
    return replace(
        form, intercept_scaling=checks.validate_positive("intercept_scaling", header["intercept_scaling"])
    )


def _list_problem_classes(model: Model) -> list[Array]:
    if model.scheme == "ovr":
        return [np.array([False, True])] * len(model.classes)
    if model.scheme == "ovo":
        return [model.classes[list(pair)] for pair in list_class_pairs(len(model.classes))]
    return [model.classes]


def _read_model(archive: Archive, kernel: Kernel) -> Model:
    header = archive.header
    scheme = header["scheme"]
    checks.validate_choice("scheme", scheme, get_args(Scheme.__value__))
    if scheme in FIXED_CLASSES:
        classes = FIXED_CLASSES[scheme]
    else:
        classes = _read_classes(archive)
        check_content(
            len(classes) == 2 if scheme == "binary" else len(classes) > 2, "classes do not match scheme"
        )
    class_count = len(classes)
    width = checks.validate_integer("features", header["features"])
    check_content(width <= MAX_FEATURES, f"features={width} exceeds the limit of {MAX_FEATURES}")
    columns = None if header["columns"] is None else tuple(map(str, header["columns"]))
    check_content(columns is None or len(columns) == width, "expected one column name per feature")
    absent_indices = header["absent_classes"] if header["version"] > 1 else []
    absent = tuple(checks.validate_integer("each of absent_classes", index, 0) for index in absent_indices)
    check_content(all(index < class_count for index in absent), "absent_classes is out of range")
    scorer = read_scorer(archive, kernel, scheme, class_count, width)
    tie_order = header["tie_order"]
    if tie_order is not None:
        tie_order = tuple(checks.validate_integer("each of tie_order", code, 0) for code in tie_order)
        is_permutation = class_count and sorted(tie_order) == list(range(class_count))
        check_content(is_permutation, "tie_order is not a permutation of the classes")
    model = Model(classes, scorer, width, columns, scheme, absent, tie_order=tie_order)
    if header["version"] == 1 or not checks.validate_bool("probability", header["probability"]):
        return model
    check_content(model.task == "classification", "probability requires the task classification")
    check_content(len(set(absent)) < class_count, "every class is absent")
    sigmoids = Sigmoids(*(archive.read_floats(name, len(scorer.b)) for name in ("slopes", "offsets")))
    check_content(header["origin"] is not None or (sigmoids.slopes >= 0).all(), "a slope is negative")
    return replace(model, sigmoids=sigmoids)


def _read_classes(archive: Archive) -> Array:
    if archive.has_array("classes"):
        return archive.read_array("classes", LABEL_DTYPE_KINDS, None)
    labels = archive.header["classes"]
    check_content(isinstance(labels, list), "classes is not a list")
    return np.array([_to_json_label(label) for label in labels], object)


def _to_json_label(label: Any) -> Any:
    value = label.item() if isinstance(label, np.generic) else label
    if not isinstance(value, JSON_LABEL):
        raise UnsupportedError(f"labels of type {type(label).__name__} cannot be saved; use text or numbers")
    return value


def _decode_preprocessing(fields: dict[str, Any] | None, model: Model) -> Preprocessing | None:
    if fields is None:
        return None
    preprocessing = Preprocessing.from_dict(fields)
    features, label, names = preprocessing.features, preprocessing.label, preprocessing.positional_names
    width = features.layout.width if isinstance(features, NumberedFeatures) else len(features.names)
    classes = model.classes.tolist() if model.task == "classification" else []
    has_same_classes = preprocessing.task == model.task and list(preprocessing.classes) == classes
    has_valid_label = (model.task == "one_class" and label is None) or not names or label in names
    is_precomputed = isinstance(model.scorer, KernelScorer) and model.scorer.vectors is None
    has_same_features = width == model.n_features and is_precomputed == isinstance(features, KernelColumns)
    check_content(
        has_same_features and has_same_classes and has_valid_label, "preprocessing does not match the model"
    )
    return preprocessing


def _read_scaling(archive: Archive, width: int) -> ColumnScaling | None:
    if archive.header["version"] == 1 or archive.header["scaling"] is None:
        return None
    limits = None
    if checks.validate_choice("scaling", archive.header["scaling"], ["plain", "clipped"]) == "clipped":
        limits = ClipLimits(*(archive.read_floats(name, width, allow_inf=True) for name in ("lows", "highs")))
        check_content(limits.lows.max() < np.inf and limits.highs.min() > -np.inf, "a clip range is empty")
        check_content((limits.lows <= limits.highs).all(), "a value in lows exceeds its value in highs")
    divisors = archive.read_floats("divisors", width)
    check_content((divisors > 0).all(), "a divisor is not positive")
    return ColumnScaling(archive.read_floats("shifts", width), divisors, limits)


def _encode_certificate(summary: SolveSummary) -> dict[str, Any]:
    return {
        "rows": int(summary.n_rows),
        "primal": float(summary.primal),
        "dual": float(summary.dual),
        "tol": summary.tol,
        "status": summary.status,
        "exact": bool(summary.exact),
        "degenerate": bool(summary.degenerate),
        "doubt": summary.doubt,
        "norm_squared": float(summary.norm_squared),
        "edge": None if summary.margin_parameter is None else float(summary.margin_parameter),
        "zones": encode_zone_counts(summary.zone_counts),
        "zone_tolerance": float(summary.zone_tolerance),
        "support_vectors": int(summary.n_support),
        "solver": summary.solver,
        "backend": summary.backend,
        "seconds": summary.seconds,
        "history": [[float(step.seconds), float(step.gap), step.solver] for step in summary.history],
        "extension": None if summary.extension is None else summary.extension._asdict(),
    }


def _decode_certificate(
    fields: dict[str, Any], form: ProblemSpec, classes: Array, n_features: int
) -> SolveSummary:
    checks.validate_choice("status", fields["status"], get_args(SolveStatus.__value__))
    history = tuple(
        IterationRecord(float(seconds), float(gap), str(name)) for seconds, gap, name in fields["history"]
    )
    backend = None if fields["backend"] is None else str(fields["backend"])
    tol = checks.validate_positive("tol", fields["tol"])
    return SolveSummary(
        form=form,
        classes=classes,
        n_rows=checks.validate_integer("rows", fields["rows"]),
        n_features=n_features,
        primal=float(fields["primal"]),
        dual=float(fields["dual"]),
        norm_squared=float(fields["norm_squared"]),
        exact=checks.validate_bool("exact", fields["exact"]),
        degenerate=checks.validate_bool("degenerate", fields.get("degenerate", False)),  # absent in version 1
        doubt=None if fields["doubt"] is None else str(fields["doubt"]),
        zone_tolerance=float(fields["zone_tolerance"]),
        run=SolveInfo(
            fields["status"], str(fields["solver"]), backend, tol, float(fields["seconds"]), history
        ),
        margin_parameter=_decode_margin_parameter(fields, form),
        extension=_decode_extension(fields.get("extension")),  # absent in version 1
        stored_counts=_decode_row_counts(fields, form),
    )


def _decode_margin_parameter(fields: dict[str, Any], form: ProblemSpec) -> float | None:
    """Return the ε or ρ of a ν problem. A class pair has none if either class had zero weight."""
    if form.nu is None or (form.task == "classification" and fields["edge"] is None):
        return None
    return checks.validate_number("edge", fields["edge"])


def _decode_extension(fields: dict[str, Any] | None) -> ConstraintReport | None:
    if fields is None:
        return None
    side = checks.validate_choice("side", fields["side"], ["primal", "dual"])
    return ConstraintReport(side, tuple(map(float, fields["violations"])))


def encode_zone_counts(counts: dict[AnyZone, int]) -> dict[str, int]:
    return {zone.name.lower(): int(count) for zone, count in counts.items()}


def _encode_row_counts(counts: RowCounts) -> dict[str, Any]:
    return {"zones": encode_zone_counts(counts.zones), "support_vectors": int(counts.support_count)}


def _decode_row_counts(fields: dict[str, Any], form: ProblemSpec) -> RowCounts:
    names = {zone: zone.name.lower() for zone in ZONES[form.task]}
    zones = {
        zone: checks.validate_integer(f"zones[{name!r}]", fields["zones"][name], 0)
        for zone, name in names.items()
    }
    return RowCounts(zones, checks.validate_integer("support_vectors", fields["support_vectors"], 0))
