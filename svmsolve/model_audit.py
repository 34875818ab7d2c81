"""`audit`: the duality gap and zones of any fitted, loaded or imported model."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from svmsolve.analysis.audit_bounds import ModelAudit
from svmsolve.analysis.audit_support import SupportMatch
from svmsolve.compute.arrays import Features, Matrix
from svmsolve.compute.threads import limit_threads
from svmsolve.engine.options import OptionValue, SolverOptions, reject_unknown_options, select_options
from svmsolve.errors import InputError, UnsupportedError
from svmsolve.io.importers.layout import copy_to_dense
from svmsolve.io.model_file.origin import ModelOrigin
from svmsolve.io.model_file.saved_model import SavedModel
from svmsolve.io.model_import import import_model
from svmsolve.io.preprocessing import LeadingKernelColumns
from svmsolve.problem.kernels import Kernel
from svmsolve.problem.spec import ProblemOptions, ProblemSpec
from svmsolve.problem.validation import is_lazy, validate_rows, wrap_items
from svmsolve.results.model import NO_CLASSES, ONE_CLASS_LABELS, Model
from svmsolve.results.scorers import KernelScorer, LinearScorer
from svmsolve.results.solution import Solution
from svmsolve.results.summary import SolveSummary
from svmsolve.tasks.datasets import AnyDataset, ClassDataset, NumericDataset, require_no_class_weight
from svmsolve.tasks.labels import ClassWeight, get_row_index, require_two_classes
from svmsolve.tasks.multiclass import ClassProblemSet
from svmsolve.tasks.problem_set import ProblemSet, SingleProblemSet

TRAINING_FLAGS = {"C": "-c, default 1", "nu": "-n, default 0.5", "epsilon": "-p, default 0.1"}


class _Source(NamedTuple):
    """What a fitted model tells about its problem."""

    saved: SavedModel
    expansion: KernelScorer | None  # its β and support vectors, if it has them
    class_weight: ClassWeight
    has_global_class_weights: bool


def audit(
    model: Any,
    X: Features,
    y: ArrayLike | None = None,
    C: float | None = None,
    *,
    tol: float | None = None,
    sample_weight: ArrayLike | None = None,
    **options: OptionValue | ClassWeight,
) -> Solution | SavedModel:
    """Measure a model against the optimum of its SVM problem, with an unpenalized intercept.

    `model` is a fitted estimator of scikit-learn or svmsolve, a fitted search or pipeline that contains one,
    a `Solution`, a result of `load` or `import_model`, or a pair (w, b). X and y are its training data,
    before any preprocessing that it includes. `C` and `options`, the problem options of `solve`, override or
    complete what the model records. Pass `sample_weight` if the model was fitted with it.

    Returns a `Solution`. With more than two classes it returns a model as `load` does, whose `certificates`
    has a `Solution` for each problem. Either takes preprocessed rows. A model with support vectors supplies
    its own α. For the others, the problem is solved to get the dual bound, and `alpha` is the optimal α.
    """
    if any(map(is_lazy, (X, y, sample_weight))):
        raise UnsupportedError("audit does not support Dask input; compute X, y and sample_weight first")
    keywords: dict[str, Any] = options if C is None else options | {"C": C}
    reject_unknown_options({name: None for name in keywords if name != "class_weight"}, ProblemOptions)
    index = get_row_index(X, y)
    model, X = _unwrap_estimator(model, X)
    source = None if isinstance(model, tuple | list) else _read_source(model, X)
    if source is not None:
        keywords = _merge_options(source, keywords)
        X = wrap_items(source.saved.prepared(X), keywords["kernel"])
    if isinstance(model, Solution) and sample_weight is None and keywords["class_weight"] is None:
        sample_weight = model.weights if np.shape(model.weights) == np.shape(X)[:1] else None
    problem_options = select_options(ProblemOptions, keywords)
    with limit_threads():
        data = _create_dataset(X, y, sample_weight, keywords.get("class_weight"), problem_options, source)
        data = replace(data, index=index)
        form = data.create_form(problem_options)
        predictor = (
            _convert_pair(model, data, form)
            if source is None
            else source.saved.widen_model(data.rows.to_matrix())
        )
        _validate_model(predictor, X, form)
        settings = SolverOptions(tol=tol).create_settings(form)
        problem_set: ProblemSet = (
            ClassProblemSet(data, form, predictor.scheme, 1, settings.cache_bytes)
            if isinstance(data, ClassDataset)
            else SingleProblemSet(data, form, 1, settings.cache_bytes)
        )
        match = _match_support(source, predictor, data, form)
        name = type(model).__name__ if match is not None or hasattr(model, "get_params") else "audit"
        model_audit = ModelAudit(predictor, problem_set, match, settings, name)
        limit_Cs = _find_limit_Cs(source, form)
        solutions = []
        for output in range(problem_set.count):
            with problem_set.annotate_errors(output):
                solutions.append(model_audit.certify_output(output, limit_Cs.get(output)))
    if source is None or len(solutions) == 1:
        return solutions[0]
    return SavedModel(
        replace(predictor, columns=data.columns), tuple(solutions), scores_pairs=source.saved.scores_pairs
    )


def _unwrap_estimator(model: Any, X: Features) -> tuple[Any, Features]:
    """The estimator inside any searches and pipelines, and X as that estimator receives it."""
    if hasattr(model, "best_estimator_"):
        return _unwrap_estimator(model.best_estimator_, X)
    if hasattr(model, "cv_results_"):
        raise InputError(
            f"this {type(model).__name__} has no model, since refit=False; fit it with refit=True"
        )
    if not hasattr(model, "steps"):
        return model, X
    for _, step in model.steps[:-1]:
        if step not in (None, "passthrough"):
            X = step.transform(X)
    return _unwrap_estimator(model.steps[-1][1], X)


def _read_source(model: Any, X: Matrix) -> _Source:
    saved = _convert_to_saved(model)
    if saved.preprocessing is not None and isinstance(saved.preprocessing.features, LeadingKernelColumns):
        # The file omits the training row count, and prediction would drop the last columns of X.
        width = max(saved.model.n_features, validate_rows(X).d)
        saved = replace(saved, model=replace(saved.model, n_features=width), preprocessing=None)
    form = saved.form
    scorer = saved.model.scorer
    expansion = scorer if isinstance(scorer, KernelScorer) else _read_linear_expansion(model, saved.model)
    factors = getattr(model, "class_weight_", None) if saved.origin is None else saved.origin.class_weights
    is_balanced = saved.origin is not None and "balanced_weights" in saved.origin.unknown
    class_weight = "balanced" if is_balanced else getattr(model, "class_weight", None)
    if form.task != "classification" or (form.nu is not None and saved.origin is not None):
        class_weight = None  # LIBSVM's ν-SVC ignores class weights
    elif factors is not None:
        class_weight = dict(zip(saved.classes.tolist(), factors, strict=True))
    # LIBLINEAR's one-vs-rest applies a class's weight only in its own problem, as does LinearSVC.
    return _Source(saved, expansion, class_weight, saved.model.scheme != "ovr" or expansion is not None)


def _convert_to_saved(model: Any) -> SavedModel:
    if hasattr(model, "model_") and not hasattr(model, "solutions_"):  # coef_ or intercept_ was assigned
        form = model._get_problem_options().build_spec_with_kernel(Kernel())
        return SavedModel(model.model_, (), origin=ModelOrigin("scikit-learn", type(model).__name__, form))
    if isinstance(model, SavedModel | SolveSummary) or hasattr(type(model), "solutions_"):
        return SavedModel.from_fitted(model)
    sklearn_type = next(
        (base for base in type(model).__mro__ if base.__module__ == "sklearn.svm._classes"), None
    )
    if sklearn_type is None:
        raise InputError(
            "model must be a fitted SVM estimator, a search or pipeline that contains one, a Solution, a "
            f"result of load or import_model, or a pair (w, b), got {type(model).__name__}"
        )
    estimator: Any = object.__new__(sklearn_type)  # a copy without any subclass, which `import_model` rejects
    vars(estimator).update(vars(model))
    if not callable(getattr(model, "kernel", None)) or not hasattr(model, "support_"):
        return import_model(estimator)
    # `import_model` rejects a kernel function too. scikit-learn keeps the training data for it.
    rows = validate_rows(wrap_items(model._BaseLibSVM__Xfit, model.kernel))
    vars(estimator).update(kernel="precomputed", n_features_in_=rows.d)
    saved = import_model(estimator)
    scorer = saved.model.scorer
    assert isinstance(scorer, KernelScorer)
    assert saved.origin is not None
    kernel = Kernel("callable", function=model.kernel)
    scorer = replace(scorer, kernel=kernel, vectors=rows.take(scorer.support))
    origin = replace(saved.origin, form=replace(saved.form, kernel=kernel))
    return replace(saved, model=replace(saved.model, scorer=scorer), origin=origin)


def _read_linear_expansion(estimator: Any, model: Model) -> KernelScorer | None:
    """The β of an estimator with kernel="linear", whose `model` keeps only w."""
    if not hasattr(estimator, "dual_coef_"):
        return None
    coef = copy_to_dense(estimator.dual_coef_).T
    starts, outputs = np.array([0, len(coef)]), np.arange(coef.shape[1])[None]
    if model.scheme == "ovo":  # in scikit-learn's layout, the first class of a pair is positive
        coef, starts, outputs = -coef, np.append(0, np.cumsum(estimator.n_support_)), model.pairing.problems
    support = estimator.support_.astype(np.intp)
    vectors = validate_rows(estimator.support_vectors_.copy()) if len(support) else None
    return KernelScorer(Kernel(), vectors, support, coef, model.scorer.b, starts, outputs)


def _merge_options(source: _Source, given: dict[str, Any]) -> dict[str, Any]:
    """The model's problem options, overridden by those `given`."""
    form, origin = source.saved.form, source.saved.origin
    unknown = [] if origin is None else [name for name in origin.unknown if given.get(name) is None]
    if origin is not None and "loss" in unknown:
        raise UnsupportedError(
            f"this {origin.model_type} model minimizes a logistic or Crammer-Singer loss, which audit does "
            "not support; pass loss= to measure it against one of svmsolve's losses"
        )
    required = [name for name in TRAINING_FLAGS if name in unknown and getattr(form, name) is not None]
    if missing := [f"{name}= ({TRAINING_FLAGS[name]})" for name in required]:
        raise InputError(f"the model's file lacks a training parameter; pass {' and '.join(missing)}")
    kernel = form.kernel
    defining = {
        "task": form.task,
        "kernel": kernel.function or kernel.name,
        "gamma": kernel.gamma,
        "degree": kernel.degree,
        "coef0": kernel.coef0,
    }
    recorded = {
        "C": form.C,
        "loss": form.loss.name,
        "power": form.loss.power,
        "fit_intercept": form.fit_intercept,
        "epsilon": form.epsilon,
        "nu": form.nu,
        "penalty": form.penalty,
        "l1_ratio": form.l1_ratio if given.get("penalty", form.penalty) == form.penalty else None,
        "class_weight": source.class_weight,
    }
    if origin is not None and form.model_name == "nu-SVC" and given.get("class_weight") is not None:
        raise InputError("LIBSVM's nu-SVC ignores class weights; remove class_weight=")
    if given.get("task", form.task) != form.task:
        raise InputError(f"model has task={form.task!r}, not {given['task']!r}; remove task=")
    return defining | recorded | given


def _create_dataset(
    X: Matrix,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    class_weight: ClassWeight,
    options: ProblemOptions,
    source: _Source | None,
) -> AnyDataset:
    task = options.validated_task
    if task != "classification":
        require_no_class_weight(task, class_weight)
        return NumericDataset.from_inputs(X, y, sample_weight, has_targets=task == "regression")
    data = ClassDataset.from_inputs(X, y, sample_weight, class_weight)
    if source is None:
        require_two_classes(data.classes, data.class_totals * data.class_factors)
        return data
    if source.saved.classes.tolist() != data.classes.tolist():
        raise InputError(f"model has classes {source.saved.classes}, but y has classes {data.classes}")
    return replace(data, has_global_class_weights=source.has_global_class_weights)


def _convert_pair(pair: Any, data: AnyDataset, form: ProblemSpec) -> Model:
    if len(pair) != 2 or form.kernel.name != "linear":
        raise InputError("a model given as coefficients must be a pair (w, b), with kernel='linear'")
    w, b = (copy_to_dense(values).ravel() for values in pair)
    if len(w) != data.rows.d or len(b) != 1:
        raise InputError(f"w must have {data.rows.d} entries and b one, got {len(w)} and {len(b)}")
    if not np.isfinite(np.append(w, b)).all():
        raise InputError("w and b must be finite")
    scorer = LinearScorer(w[None], b)
    if form.task == "classification":
        assert isinstance(data, ClassDataset)
        return Model(data.classes, scorer, len(w))
    return Model(
        NO_CLASSES if form.task == "regression" else ONE_CLASS_LABELS, scorer, len(w), scheme=form.task
    )


def _validate_model(model: Model, X: Matrix, form: ProblemSpec) -> None:
    """Check that the model is a feasible point of the problem, since its primal is otherwise no bound."""
    if not model.takes_items:
        model.validate_rows(X)
    scorer = model.scorer
    kernel = scorer.kernel if isinstance(scorer, KernelScorer) else Kernel()
    if replace(form.kernel, device=kernel.device, is_unchecked=kernel.is_unchecked) != kernel:
        raise InputError(f"model has kernel {kernel}, not {form.kernel}; remove the kernel's options")
    b = scorer.b
    if model.absent_indices:  # a problem with a zero-weight class has b = ±1, with or without an intercept
        b = b[~np.isin([model.pairing.negative, model.pairing.positive], model.absent_indices).any(axis=0)]
    if not form.fit_intercept and b.any():
        raise InputError(f"fit_intercept=False requires b = 0, but the model has b = {max(b, key=abs):g}")


def _match_support(
    source: _Source | None, model: Model, data: AnyDataset, form: ProblemSpec
) -> SupportMatch | None:
    """None if the dual bound needs a solve."""
    if source is None or source.expansion is None or form.l1_ratio or not len(source.expansion.support):
        return None
    expansion = (
        model.scorer if isinstance(model.scorer, KernelScorer) else source.expansion
    )  # it may be wider
    origin = source.saved.origin
    return SupportMatch.from_rows(expansion, data.rows, origin is None or "support" not in origin.unknown)


def _find_limit_Cs(source: _Source | None, form: ProblemSpec) -> dict[int, float]:
    """The C of each output that is the limit model of a ν-SVC with no margin."""
    if source is None or form.task != "classification" or form.nu is None or form.nu != source.saved.form.nu:
        return {}
    return {output: fit.C for output, fit in enumerate(source.saved.certificates) if fit.degenerate}
