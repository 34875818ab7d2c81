"""Converts the scores of binary problems to class scores, predicted classes and probabilities.

A *code* is an index into `classes`. A row belongs to several problems, and its values in those form one row
of a *table*. For one-vs-one the table has a column for each other class, as in LIBSVM. For one-vs-rest it has
a column for each class.
"""

import math
from functools import cached_property, lru_cache
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np

from svmsolve.certificate.rounding import MARGIN_TOLERANCE
from svmsolve.compute.arrays import Array, Floats, Indices
from svmsolve.compute.jit import compiled, inlined
from svmsolve.compute.matrix.row_loops import unsigned
from svmsolve.errors import InputError
from svmsolve.problem.spec import TaskName

type Scheme = Literal["binary", "ovo", "ovr", "regression", "one_class"]  # how scores map to predictions

REST = -1  # the code of a one-vs-rest problem's negative side
MAX_LISTED_CLASSES = 8  # keeps an error message short
MIN_PAIR_PROBABILITY = 1e-7  # as in LIBSVM; it keeps coupled probabilities far above rounding error


class Pairing(NamedTuple):
    """The binary problems of a scheme and a number of classes."""

    negative: Indices  # each problem's negative code
    positive: Indices
    problems: Indices  # classes by table columns: the problem of each cell

    def select_labels(self, problem: int, classes: Array) -> Array:
        """One problem's two labels."""
        if self.negative[problem] == REST:
            return np.array([False, True])
        return classes[[self.negative[problem], self.positive[problem]]]


def get_single_scheme(task: TaskName) -> Scheme:
    """The scheme of a model with one problem."""
    return "binary" if task == "classification" else task


def list_class_pairs(class_count: int) -> list[tuple[int, int]]:
    """The one-vs-one problems, in order. The second class of each pair is positive."""
    return [(first, second) for first in range(class_count) for second in range(first + 1, class_count)]


@lru_cache(maxsize=8)
def get_problems_by_class(class_count: int) -> Indices:
    """For each class, the indices of its one-vs-one problems, ascending."""
    first, second = np.triu_indices(class_count, 1)
    problems = np.zeros((class_count, class_count - 1), np.intp)
    problems[first, second - 1] = np.arange(len(first))
    problems[second, first] = np.arange(len(first))
    return problems


@lru_cache(maxsize=8)
def get_pairing(scheme: Scheme, class_count: int) -> Pairing:
    if scheme == "ovr":
        codes = np.arange(class_count)
        return Pairing(np.full(class_count, REST), codes, np.broadcast_to(codes, (class_count, class_count)))
    negative, positive = np.triu_indices(class_count, 1)
    return Pairing(negative, positive, get_problems_by_class(class_count))


def combine_scores(
    scheme: Scheme, class_count: int, scores: Floats, absent_indices: tuple[int, ...] = ()
) -> Floats:
    """The decision function: shape (rows,) for one problem, and otherwise (rows, classes).

    `scores` is problems by rows, with one-vs-one problems in the order of `list_class_pairs`. The classes in
    `absent_indices` are never predicted.
    """
    if scheme not in ("ovo", "ovr"):
        positive: Floats = scores[0]
        return positive
    if scheme == "ovr":
        if absent_indices:  # every other class may score below any constant
            scores = scores.copy()
            scores[list(absent_indices)] = scores.min(axis=0) - 1
        return scores.T
    votes = np.zeros((scores.shape[1], class_count))
    _count_votes(np.ascontiguousarray(scores.T), np.zeros(class_count), votes)
    return votes


def select_codes(decision: Floats) -> Array:
    """Each row's predicted code."""
    if decision.ndim == 1:
        return (decision > 0).astype(np.intp)
    codes: Array = decision.argmax(axis=1)
    return codes


def is_vote_decided(class_count: int, scores: Floats, errors: Floats) -> Array:
    """Whether each row has a class that wins all its problems by more than `errors`, and so wins the vote.

    `scores` is rows by one-vs-one problems.
    """
    wins = np.zeros((class_count, len(scores)), np.intp)
    for problem, (negative, positive) in enumerate(combinations(range(class_count), 2)):
        wins[positive] += scores[:, problem] > errors
        wins[negative] += scores[:, problem] < -errors
    is_clear: Array = wins.max(axis=0) == class_count - 1
    return is_clear


@compiled
def _count_votes(scores: Floats, sums: Floats, votes: Floats) -> None:
    """Give each class its number of wins, plus a fraction that increases with the sum of its scores.

    `scores` is rows by problems, `votes` is rows by classes, and `sums` is a workspace. The last two must be
    zero on entry.
    """
    n, class_count = votes.shape
    for i in range(n):
        problem = unsigned(0)
        for negative in range(class_count):
            losses = 0.0
            total = 0.0
            for positive in range(unsigned(negative + 1), unsigned(class_count)):
                score = scores[i, problem]
                win = 1.0 if score > 0 else 0.0
                votes[i, positive] += win
                sums[positive] += score
                losses += win
                total += score
                problem += unsigned(1)
            wins = votes[i, negative] + (class_count - 1 - negative - losses)
            margin = sums[negative] - total
            # Mapped into (−1/3, 1/3), the sum breaks ties and never outweighs a vote.
            votes[i, negative] = wins + margin / (3 * (abs(margin) + 1))
            sums[negative] = 0


class DecisionRule:
    """The part of a model that maps the problems' scores to a prediction."""

    classes: Array
    scheme: Scheme
    absent_indices: tuple[int, ...]

    @property
    def task(self) -> TaskName:
        return self.scheme if self.scheme in ("regression", "one_class") else "classification"

    @property
    def pairing(self) -> Pairing:
        return get_pairing(self.scheme, len(self.classes))

    @cached_property
    def _codes_by_label(self) -> dict[object, int]:
        return {label: code for code, label in enumerate(self.classes.tolist())}

    def get_problem_table(self, labels: Array) -> Indices:
        """The problem of each cell, for rows with these codes. Other tasks have one problem."""
        if self.task != "classification":
            return np.zeros((len(labels), 1), np.intp)
        return np.asarray(self.pairing.problems[labels])

    def encode_label(self, label: object) -> int:
        value = label.item() if isinstance(label, np.generic) else label
        if value not in self._codes_by_label:
            suffix = ", ..." if len(self.classes) > MAX_LISTED_CLASSES else ""
            class_list = ", ".join(map(repr, self.classes[:MAX_LISTED_CLASSES].tolist())) + suffix
            raise InputError(f"the label {value!r} is not among the model's classes: {class_list}")
        return self._codes_by_label[value]

    def predict_codes(self, scores: Floats) -> Array:
        """`scores` is rows by problems."""
        if self.scheme == "one_class":  # a row on the boundary is an inlier
            return (scores[:, 0] >= 0).astype(np.intp)
        return select_codes(self._combine_scores(scores))

    def _combine_scores(self, scores: Floats) -> Floats:
        return combine_scores(self.scheme, len(self.classes), scores.T, self.absent_indices)


def get_positive_table(rule: DecisionRule, codes: Array) -> Array:
    """Whether each row has the positive class in each of its problems."""
    columns = np.arange(rule.pairing.problems.shape[1])
    return np.asarray(columns == codes[:, None] if rule.scheme == "ovr" else columns < codes[:, None])


def compute_margin_table(rule: DecisionRule, codes: Array, scores: Floats) -> Floats:
    """Sign a table of scores so that they are positive on each row's correct side.

    The margin against a class with zero weight is infinite.
    """
    true_codes = codes[:, None]
    columns = np.arange(scores.shape[1])
    is_positive = get_positive_table(rule, codes)
    margins = np.where(is_positive, scores, -scores)
    if 0 < len(rule.absent_indices) < len(rule.classes) - 1:
        others = columns if rule.scheme == "ovr" else columns + ~is_positive
        margins[np.isin(others, rule.absent_indices) & (others != true_codes)] = np.inf
    return margins


def find_rivals(rule: DecisionRule, codes: Array, margins: Floats) -> Array:
    """The code of the other class against which each row's margin is smallest."""
    if rule.scheme == "ovr":
        is_own = np.arange(len(rule.classes)) == codes[:, None]
        margins = np.where(is_own, np.inf, margins)
    # A row often lies on two margins. Such a tie goes to the first class, regardless of rounding.
    columns: Array = (margins <= margins.min(axis=1, keepdims=True) + MARGIN_TOLERANCE).argmax(axis=1)
    if rule.scheme == "ovr":
        return columns
    return np.asarray(columns + (columns >= codes))  # the columns skip the row's own class


class Sigmoids(NamedTuple):
    """In each problem, the positive class has the probability 1 / (1 + exp(−slope × score − offset))."""

    slopes: Floats  # negative only in an imported model
    offsets: Floats

    def compute_probabilities(
        self, scheme: Scheme, class_count: int, present: Indices, scores: Floats
    ) -> Floats:
        """Rows by classes, from scores that are rows by problems. Classes not in `present` get 0."""
        if scheme != "ovo":
            return np.exp(self.compute_log_probabilities(scheme, class_count, present, scores))
        probabilities = np.zeros((len(scores), class_count))
        system = np.empty((len(present), len(present)))
        solution = np.empty(len(present))
        _couple_pairs(
            np.ascontiguousarray(self._compute_log_odds(scores)), present, system, solution, probabilities
        )
        return probabilities

    def compute_log_probabilities(
        self, scheme: Scheme, class_count: int, present: Indices, scores: Floats
    ) -> Floats:
        """Accurate even where a probability underflows."""
        if scheme == "ovo":
            with np.errstate(divide="ignore"):
                return np.log(self.compute_probabilities(scheme, class_count, present, scores))
        log_odds = self._compute_log_odds(scores)
        if scheme == "binary":
            log_odds = log_odds * [-1.0, 1.0]
        logs = -np.logaddexp(0.0, -log_odds)
        if len(present) < class_count:
            logs[:, np.setdiff1d(np.arange(class_count), present)] = -np.inf
        elif scheme == "binary":  # the two already sum to 1
            return logs
        logs -= logs.max(axis=1, keepdims=True)
        logs -= np.log(np.exp(logs).sum(axis=1, keepdims=True))
        return logs

    def _compute_log_odds(self, scores: Floats) -> Floats:
        return scores * self.slopes + self.offsets


@compiled
def _couple_pairs(
    log_odds: Floats, present: Indices, system: Floats, solution: Floats, probabilities: Floats
) -> None:
    """Pairwise coupling, by the second method of Wu, Lin and Weng (2004).

    With r_ij the probability of class i against j, it minimizes pᵀQp = Σ (r_ji p_i − r_ij p_j)² over the
    pairs, subject to Σp = 1. That p is a multiple of (Q + 11ᵀ)⁻¹ 1.

    `system` and `solution` are workspaces.
    """
    n, class_count = probabilities.shape
    for row in range(n):
        _fill_system(log_odds[row], present, class_count, system)
        solution[:] = 1.0
        _solve_linear_system(system, solution)
        total = 0.0
        for i in range(len(present)):
            total += solution[i]
        for i in range(len(present)):
            probabilities[row, present[i]] = solution[i] / total


@inlined
def _fill_system(log_odds: Floats, present: Indices, class_count: int, system: Floats) -> None:
    """The upper triangle of Q + 11ᵀ."""
    for i in range(len(present)):
        system[i, i] = 1.0
    for i in range(len(present)):
        negative = present[i]
        problem_offset = negative * (2 * class_count - negative - 1) // 2
        for j in range(i + 1, len(present)):
            problem = problem_offset + present[j] - negative - 1
            second = 1 / (1 + math.exp(-log_odds[problem]))
            second = min(max(second, MIN_PAIR_PROBABILITY), 1 - MIN_PAIR_PROBABILITY)
            first = 1 - second
            system[i, i] += second * second
            system[j, j] += first * first
            system[i, j] = 1 - first * second


@inlined
def _solve_linear_system(system: Floats, solution: Floats) -> None:
    """In-place Gaussian elimination on the upper triangle. A positive definite matrix needs no pivoting.

    For a few classes, the overhead of calling LAPACK would exceed the solve time.
    """
    size = len(solution)
    for pivot in range(size):
        for i in range(pivot + 1, size):
            factor = system[pivot, i] / system[pivot, pivot]
            solution[i] -= factor * solution[pivot]
            source = system[pivot, i:]
            target = system[i, i:]
            for j in range(len(target)):
                target[j] -= factor * source[j]
    for i in range(size - 1, -1, -1):
        remainder = solution[i]
        for j in range(i + 1, size):
            remainder -= system[i, j] * solution[j]
        solution[i] = remainder / system[i, i]
