"""`svmsolve show`: a model's summary, its preprocessing, and its weights in scaled and original units."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import click
import numpy as np

from svmsolve.cli.console import format_as_flags, print_stderr
from svmsolve.cli.inputs import get_preprocessing, load_saved_model, parse_class_label
from svmsolve.cli.reports import print_json, summarize_model
from svmsolve.compute.arrays import Floats, Indices
from svmsolve.errors import InputError
from svmsolve.io.libsvm.features import NumberedFeatures
from svmsolve.io.messages import format_names
from svmsolve.io.model_file.saved_model import SavedModel, get_feature_scaling
from svmsolve.io.preprocessing import Features, Preprocessing
from svmsolve.io.scaling import ColumnScaling
from svmsolve.io.tables.features import NamedFeatures
from svmsolve.results.decisions import get_problems_by_class
from svmsolve.results.formatting import format_text_table
from svmsolve.results.scorers import FactoredScorer, KernelScorer, LinearScorer

# The default of --top, by output layout.
TOP_FOR_SINGLE_TABLE = 25
TOP_FOR_MULTIPLE_TABLES = 10
TOP_FOR_SINGLE_LINE = 4
TOP_FOR_JSON = 1_000
MAX_TABLES = 6  # with more scores, each gets one line
MAX_PAIRWISE_CLASSES = 4  # six pairs; with more classes, one score per class is more readable
ZERO_WEIGHT_RATIO = 1e-9  # of the largest weight; on scaled features, a smaller weight has no effect


class LinearScore(NamedTuple):
    """A linear combination of the decision functions of the model's binary problems."""

    problem_indices: Indices
    coefficients: Floats
    positive: str | None = None  # None unless the model is a classifier
    negative: str | None = None  # None for "the rest"
    is_mean: bool = False  # the mean over a class's pairs, which is not the solution of any problem

    @classmethod
    def from_problem(
        cls, index: int, positive: str | None = None, negative: str | None = None
    ) -> "LinearScore":
        return cls(np.array([index]), np.ones(1), positive, negative)


def run_show(model_path: str, top: int | None, classes: Sequence[str], as_json: bool) -> None:
    saved = load_saved_model(model_path)
    preprocessing = get_preprocessing(saved)
    kernel_name = saved.form.kernel.name
    is_linear = not isinstance(saved.model.scorer, KernelScorer)
    if not is_linear and (classes or top is not None):
        raise InputError(f"--top and --class select weights, and the {kernel_name} kernel has none")
    scores = _select_scores(saved, preprocessing, classes) if is_linear else []
    if top is None:
        top = TOP_FOR_JSON if as_json else _choose_default_top(len(scores))
    scaling = get_feature_scaling(saved)
    records = [_summarize_weights(saved, score, preprocessing.features, scaling, top) for score in scores]
    steps = _describe_preprocessing(saved, preprocessing)
    if as_json:
        if any(record["in_use"] > top for record in records):
            print_stderr(f"Listed the {top:,} largest weights of each score; --top N lists more.")
        fields = summarize_model(saved, _count_training_rows(saved))
        fields |= {"label": preprocessing.label, "preprocessing": steps, "scaled": scaling is not None}
        print_json(fields | {"scores": records if is_linear else None})
        return
    sections = [format_as_flags(repr(saved)), "\n  ".join(["Preprocessing", *steps])]
    if saved.probability:
        sections.append("The model supports `predict --probability`.")
    if is_linear:
        sections += _format_weight_sections(records, saved, is_scaled=scaling is not None)
    else:
        sections.append(f"The {kernel_name} kernel has no per-feature weights; the linear kernel does.")
    click.echo("\n\n".join(sections))


def _select_scores(
    saved: SavedModel, preprocessing: Preprocessing, labels: Sequence[str]
) -> list[LinearScore]:
    """Return the scores that describe the classes named in `labels`, or all classes if it is empty."""
    classes = list(preprocessing.classes)
    names = preprocessing.class_names
    if labels and len(classes) <= 2:
        raise InputError("--class requires more than two classes, and this model has a single score")
    indices = list(dict.fromkeys(classes.index(parse_class_label(label, preprocessing)) for label in labels))
    indices = indices or list(range(len(classes)))
    if saved.model.scheme == "ovr":
        return [LinearScore.from_problem(index, names[index]) for index in indices]
    if saved.model.scheme != "ovo":
        return [LinearScore.from_problem(0, *reversed(names))]
    problems = get_problems_by_class(len(names))
    if 2 <= len(indices) <= MAX_PAIRWISE_CLASSES:
        pairs = combinations(sorted(indices), 2)
        return [LinearScore.from_problem(problems[j, i], names[j], names[i]) for i, j in pairs]
    pair_count = len(names) - 1  # per class
    scores = []
    for index in indices:
        signs = np.where(np.arange(pair_count) < index, 1.0, -1.0)  # a pair's second class is positive
        scores.append(LinearScore(problems[index], signs / pair_count, names[index], is_mean=True))
    return scores


def _choose_default_top(score_count: int) -> int:
    if score_count == 1:
        return TOP_FOR_SINGLE_TABLE
    return TOP_FOR_MULTIPLE_TABLES if score_count <= MAX_TABLES else TOP_FOR_SINGLE_LINE


def _compute_weights(saved: SavedModel, score: LinearScore) -> Floats:
    """Compute only this score's weights, since those of all problems may not fit in memory."""
    scorer = saved.model.scorer
    if isinstance(scorer, FactoredScorer):
        return np.asarray(scorer.vectors.T @ (scorer.coef[score.problem_indices].T @ score.coefficients))
    assert isinstance(scorer, LinearScorer)
    return np.asarray(score.coefficients @ scorer.w[score.problem_indices])


def _summarize_weights(
    saved: SavedModel, score: LinearScore, features: Features, scaling: ColumnScaling | None, top: int
) -> dict[str, Any]:
    """Return the JSON record of a score: its intercept and its `top` largest nonzero weights."""
    w = original_w = _compute_weights(saved, score)
    b = original_b = float(score.coefficients @ saved.model.scorer.b[score.problem_indices])
    if scaling is not None:
        original_w = w / scaling.divisors
        original_b = b - float(original_w @ scaling.shifts)
    nonzero = np.flatnonzero(w)
    columns = nonzero[np.argsort(-np.abs(w[nonzero]), kind="stable")[:top]]
    if saved.encoding is not None:
        all_names = saved.encoding.feature_names
        names = [all_names[column] for column in columns]
    elif isinstance(features, NumberedFeatures):  # there may be millions, so do not build every name
        names = features.get_names(columns)
    else:
        all_names = features.names
        names = [all_names[column] for column in columns]
    return {
        "positive": score.positive,
        "negative": score.negative,
        "mean_of_pairs": score.is_mean,
        "intercept": b,
        "original_intercept": original_b,
        "in_use": len(nonzero),
        "weights": [
            {"feature": name, "weight": float(w[column]), "original_weight": float(original_w[column])}
            for name, column in zip(names, columns, strict=True)
        ],
    }


def _count_training_rows(saved: SavedModel) -> int | None:
    if saved.origin is not None:
        return None
    if saved.model.scheme != "ovo":
        return saved.certificates[0].n_rows
    problems_per_row = len(saved.classes) - 1
    return sum(certificate.n_rows for certificate in saved.certificates) // problems_per_row


def _describe_preprocessing(saved: SavedModel, preprocessing: Preprocessing) -> list[str]:
    steps = []
    if preprocessing.label is not None:
        noun = "target" if saved.task == "regression" else "label"
        steps.append(f"Used {preprocessing.label!r} as the {noun}.")
    features = preprocessing.features
    if isinstance(features, NamedFeatures):
        steps.append(f"Read the columns {format_names([column.name for column in features.columns])}.")
    steps += preprocessing.describe_steps()
    if saved.encoding is not None:
        steps.append(
            f"Selected, imputed or encoded columns as the pipeline did: {saved.encoding.width:,} features."
        )
    if saved.scaling is not None:
        clipping = "" if saved.scaling.limits is None else ", and clipped them to the training range"
        steps.append(f"Scaled the features with the pipeline's scalers{clipping}.")
    return steps or ["None: the features are used unchanged."]


def _format_weight_sections(records: list[dict[str, Any]], saved: SavedModel, is_scaled: bool) -> list[str]:
    is_compact = len(records) > MAX_TABLES
    if not is_scaled:
        legend = ["Weights, largest first, in the features' original units: the model has no scaling."]
    elif is_compact:
        legend = ["Weights, largest first, on the scaled features."]
    else:
        legend = [
            "Weights, largest first",
            "  scaled: per unit of the scaled feature; comparable across features",
            "  original: per unit of the unscaled column",
        ]
    if any(record["mean_of_pairs"] for record in records):
        legend.append("A class's weights are the mean over its pairs; --class A --class B shows one pair.")
    if not is_compact:
        return ["\n".join(legend), *(_format_weight_table(record, saved, is_scaled) for record in records)]
    legend.append("--class LABEL shows one class's table, and --top N more weights.")
    lines = []
    for record in records:
        terms = [f"{entry['feature']} {entry['weight']:+.3g}" for entry in record["weights"]]
        lines.append((record["positive"], ", ".join(terms)))
    return ["\n".join(legend), format_text_table(lines, 2)]


def _format_weight_table(record: dict[str, Any], saved: SavedModel, is_scaled: bool) -> str:
    entries = record["weights"]
    if is_scaled and entries:
        threshold = ZERO_WEIGHT_RATIO * abs(entries[0]["weight"])
        entries = [entry for entry in entries if abs(entry["weight"]) > threshold]
    rows = [(entry["feature"], entry["weight"], entry["original_weight"]) for entry in entries]
    rows.append(("(intercept)", record["intercept"], record["original_intercept"]))
    header = ("feature", "scaled", "original") if is_scaled else ("feature", "weight")
    body = [(name, f"{weight:+.5g}", f"{original:+.5g}")[: len(header)] for name, weight, original in rows]
    lines = [_describe_score(record, saved.task), format_text_table([header, *body])]
    unlisted_count = record["in_use"] - len(entries)
    if len(entries) < len(record["weights"]):
        lines.append(f"Not listed: {unlisted_count:,} that are 0 up to rounding error.")
    elif unlisted_count:
        lines.append(f"Not listed: {unlisted_count:,} smaller; --top {record['in_use']} lists all.")
    if zero_count := saved.model.n_features - record["in_use"]:
        lines.append(f"Exactly 0: {zero_count:,} of the {saved.model.n_features:,} weights.")
    return "\n".join(lines)


def _describe_score(record: dict[str, Any], task: str) -> str:
    if task == "regression":
        return "The sum is the prediction, in the target's units"
    if task == "one_class":
        return "Positive for an inlier, negative for an outlier"
    negative = "the rest" if record["negative"] is None else repr(record["negative"])
    return f"Positive for {record['positive']!r}, negative for {negative}"
