"""The part of a graph that maps scores to labels and probabilities, as `results.decisions` does."""

import numpy as np

from svmsolve.compute.arrays import Array, Indices
from svmsolve.errors import UnsupportedError
from svmsolve.onnx.graph import Graph, Tensor
from svmsolve.results.decisions import MIN_PAIR_PROBABILITY, get_problems_by_class
from svmsolve.results.model import Model

MAX_INCIDENCE_CLASSES = 64  # the matrix of problems by classes grows with the cube of this


def convert_labels(classes: Array) -> Array:
    """The classes as strings (dtype object), as int64 if they are integers, and otherwise as float64."""
    labels = classes.tolist()
    if all(isinstance(label, str) for label in labels):
        return np.array(labels, object)
    if classes.dtype.kind not in "Mm" and all(isinstance(label, int | float | np.number) for label in labels):
        if all(label % 1 == 0 and abs(label) < 2**63 for label in labels):
            return np.array(labels, np.int64)
        if all(float(label) == label for label in labels):
            return np.array(labels, np.float64)
    raise UnsupportedError(f"ONNX cannot represent labels such as {classes[-1]!r}; use strings or integers")


def add_decision(graph: Graph, model: Model, scores: Tensor) -> Tensor:
    """The decision function: shape (rows,) for one problem, and otherwise (rows, classes)."""
    if model.scheme == "ovo":
        return _add_votes(graph, len(model.classes), scores)
    if model.scheme != "ovr":
        return graph.add_reshape(scores, -1)
    if not model.absent_indices:
        return scores
    is_absent = graph.add_constant(np.isin(np.arange(len(model.classes)), model.absent_indices), bool)
    floor = graph.add_node("Sub", graph.add_reduction("ReduceMin", scores, 1, keepdims=True), 1)
    return graph.add_node("Where", is_absent, floor, scores, dtype=scores.dtype)


def add_labels(graph: Graph, model: Model, scores: Tensor, decision: Tensor) -> Tensor:
    labels = convert_labels(model.classes)
    if model.tie_order is not None:
        order = np.array(model.tie_order)
        if model.scheme != "ovr":
            ranks = np.argsort(order)
            is_zero_win = ranks[model.pairing.positive] > ranks[model.pairing.negative]
            zero_wins = graph.add_node("And", graph.add_node("Equal", scores, 0), is_zero_win)
            wins = graph.add_node("Or", graph.add_node("Greater", scores, 0), zero_wins)
            decision = _add_vote_counts(graph, len(order), graph.add_cast(wins, scores.dtype))
        labels, decision = labels[order], graph.add_gather(decision, order)
    if model.tie_order is not None or model.scheme in ("ovo", "ovr"):
        codes = graph.add_node("ArgMax", decision, dtype=np.int64, axis=1, keepdims=0)
    else:
        comparison = "GreaterOrEqual" if model.scheme == "one_class" else "Greater"
        codes = graph.add_cast(graph.add_node(comparison, decision, 0), np.int64)
    return graph.add_node("Gather", labels, codes, dtype=labels.dtype)


def _add_signed_sums(graph: Graph, class_count: int, values: Tensor) -> Tensor:
    """For each class, the values of the problems in which it is positive, minus those of its others."""
    problems = get_problems_by_class(class_count)
    signs = 2 * np.tri(class_count, class_count - 1, -1) - 1
    if class_count > MAX_INCIDENCE_CLASSES:
        table = graph.add_node("Mul", graph.add_gather(values, problems), signs)
        return graph.add_reduction("ReduceSum", table, 2)
    incidence = np.zeros((class_count, problems.size // 2))
    np.put_along_axis(incidence, problems, signs, axis=1)
    return graph.add_node("MatMul", values, incidence.T)


def _add_vote_counts(graph: Graph, class_count: int, wins: Tensor) -> Tensor:
    """`wins` is 1 where a problem's positive class wins, and otherwise 0."""
    return graph.add_node("Add", _add_signed_sums(graph, class_count, wins), np.arange(class_count)[::-1])


def _add_votes(graph: Graph, class_count: int, scores: Tensor) -> Tensor:
    wins = graph.add_cast(graph.add_node("Greater", scores, 0), scores.dtype)
    votes = _add_vote_counts(graph, class_count, wins)
    margins = _add_signed_sums(graph, class_count, scores)
    if scores.dtype == np.float32:
        fractions = graph.add_node("Softsign", margins)
    else:  # onnxruntime has no Softsign for float64
        fractions = graph.add_node("Div", margins, graph.add_node("Add", graph.add_node("Abs", margins), 1))
    return graph.add_node("Add", votes, graph.add_node("Div", fractions, 3))


def add_probabilities(graph: Graph, model: Model, scores: Tensor) -> Tensor:
    """Rows by classes, in float64."""
    assert model.sigmoids is not None
    slopes, offsets = model.sigmoids
    log_odds = graph.add_node(
        "Add", graph.add_node("Mul", graph.add_cast(scores, np.float64), slopes), offsets
    )
    is_present = ~np.isin(np.arange(len(model.classes)), model.absent_indices)
    if model.scheme == "ovo":
        return _add_coupling(graph, len(model.classes), np.flatnonzero(is_present), log_odds)
    if model.scheme == "binary":
        log_odds = graph.add_node("Mul", log_odds, [-1, 1])
    # log σ(z) = min(z, 0) − log(1 + exp(−|z|)), which does not underflow.
    tails = graph.add_node("Exp", graph.add_node("Neg", graph.add_node("Abs", log_odds)))
    corrections = graph.add_node("Log", graph.add_node("Add", tails, 1))
    logs = graph.add_node("Sub", graph.add_node("Min", log_odds, 0), corrections)
    if model.absent_indices:
        logs = graph.add_node("Add", logs, np.where(is_present, 0, -np.inf))
    return graph.add_node("Softmax", logs, axis=1)


def _add_coupling(graph: Graph, class_count: int, present: Indices, log_odds: Tensor) -> Tensor:
    """Pairwise coupling: solve (Q + 11ᵀ) p = 1, and normalize p. An absent class has the equation p = 0."""
    second = graph.add_node("Sigmoid", log_odds)
    second = graph.add_node("Clip", second, MIN_PAIR_PROBABILITY, 1 - MIN_PAIR_PROBABILITY)
    sides = graph.add_node("Concat", second, graph.add_node("Sub", 1, second), axis=1)
    negative, positive = np.triu_indices(class_count, 1)
    indices = np.zeros((class_count, class_count), np.intp)
    indices[negative, positive] = np.arange(len(negative))
    indices[positive, negative] = len(negative) + np.arange(len(negative))
    identity = np.eye(class_count)
    mask = identity[present].sum(axis=0)
    # losses[i, j] is the probability of class j against class i.
    losses = graph.add_node("Mul", graph.add_gather(sides, indices), np.outer(mask, mask) * (1 - identity))
    products = graph.add_node("Mul", losses, graph.add_node("Transpose", losses, perm=[0, 2, 1]))
    squares = graph.add_reduction("ReduceSumSquare", losses, 2, keepdims=True)
    system = graph.add_node("Sub", graph.add_node("Mul", squares, identity), products)
    # Append a column for the right-hand side.
    system = graph.add_node("Pad", system, graph.add_constant([0, 0, 0, 0, 0, 1]))
    constant_terms = np.column_stack([np.outer(mask, mask) + np.diag(1 - mask), mask])
    system = graph.add_node("Add", system, constant_terms)

    def add_elimination_step(body: Graph, matrix: Tensor, pivot: Tensor) -> Tensor:
        """Gauss-Jordan elimination. A positive definite matrix needs no pivoting."""
        row = body.add_node("Gather", matrix, pivot, axis=1)
        row = body.add_node("Div", row, body.add_node("Gather", row, pivot, axis=2))
        unit_vector = body.add_node("Gather", identity, pivot, dtype=matrix.dtype, axis=1)
        factors = body.add_node("Sub", body.add_node("Gather", matrix, pivot, axis=2), unit_vector)
        return body.add_node("Sub", matrix, body.add_node("Mul", factors, row))

    pivots = graph.add_constant(present[:, None])
    reduced = graph.add_scan(add_elimination_step, system, pivots, shape=[None, *constant_terms.shape])
    solution = graph.add_gather(reduced, class_count, axis=2)
    return graph.add_node("Div", solution, graph.add_reduction("ReduceSum", solution, 1, keepdims=True))
