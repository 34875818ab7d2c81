"""Platt scaling: a logistic regression of each binary problem's labels on its standardized scores.

In all functions, problem p has the entries `starts[p]:starts[p + 1]`.
"""

import math
from typing import NamedTuple

import numpy as np

from svmsolve.compute.arrays import EPSILON, Array, Floats, Indices
from svmsolve.compute.jit import compiled, inlined
from svmsolve.results.decisions import Sigmoids

MIN_STD = 1e-12  # scores are of order 1, so a smaller standard deviation is rounding error
# Uninformative or inverted scores get this slope: nearly constant probabilities, in the order of the scores.
MIN_SLOPE = 1e-3  # in log odds per standard deviation
MAX_LOG_ODDS = 40.0  # its probability rounds to 1; used where only one class has weight
MIN_LOSS_DECREASE = 1e-14  # a smaller decrease in the mean log loss is lost to rounding
MAX_ITERATIONS = 200  # Newton's method takes about 10, including step halvings
DAMPING = 1e-12  # keeps the Hessian invertible when the sigmoid saturates on every row


class Moments(NamedTuple):
    """The weighted mean and standard deviation of each problem's scores. Both are 0 if it has no weight."""

    means: Floats
    stds: Floats

    @classmethod
    def from_scores(cls, starts: Indices, scores: Floats, weights: Floats) -> "Moments":
        moments = cls(np.zeros(len(starts) - 1), np.zeros(len(starts) - 1))
        _fill_moments(starts, scores, weights, moments.means, moments.stds)
        return moments

    @property
    def divisors(self) -> Floats:
        """The standard deviations, with infinity for constant scores, which then standardize to 0."""
        return np.where(self.stds > MIN_STD, self.stds, np.inf)

    def standardize_scores(self, scores: Floats, problem_indices: Indices) -> Floats:
        z_scores: Floats = (scores - self.means[problem_indices]) / self.divisors[problem_indices]
        return z_scores


class CalibrationData(NamedTuple):
    """Arrays with one element per entry."""

    scores: Floats
    is_positive: Array
    frequencies: Floats  # the number of observations that each entry represents


class _LogLoss(NamedTuple):
    """The mean log loss, with its gradient and Hessian in the slope and the offset."""

    value: float
    gradient_slope: float
    gradient_offset: float
    hessian_slope: float
    hessian_mixed: float
    hessian_offset: float


class _RegressionData(NamedTuple):
    scores: Floats  # mean 0 and variance 1 in each problem
    targets: Floats
    weights: Floats  # sum to 1 in each problem


def fit_sigmoids(starts: Indices, data: CalibrationData, problems_per_class: int) -> Sigmoids:
    """Fit one sigmoid per problem. Every problem needs at least one entry.

    `problems_per_class` is the number of problems whose probabilities are coupled for one class.
    """
    problem_count = len(starts) - 1
    problem_indices = np.arange(problem_count).repeat(np.diff(starts))

    def sum_by_problem(values: Floats) -> Floats:
        return np.add.reduceat(values, starts[:-1])

    # Laplace smoothing keeps the targets away from 0 and 1, so that a few rows cannot give certainty.
    # Pairwise coupling sums the smoothing of a class's problems, so they share one pseudocount.
    pseudocount = 1 / problems_per_class
    positives = sum_by_problem(data.frequencies * data.is_positive)
    negatives = sum_by_problem(data.frequencies * ~data.is_positive)
    positive_targets = (positives + pseudocount) / (positives + 2 * pseudocount)
    negative_targets = pseudocount / (negatives + 2 * pseudocount)
    targets = np.where(data.is_positive, positive_targets[problem_indices], negative_targets[problem_indices])

    totals = positives + negatives
    weights = data.frequencies / np.where(totals > 0, totals, 1.0)[problem_indices]
    moments = Moments.from_scores(starts, data.scores, weights)
    regression = _RegressionData(moments.standardize_scores(data.scores, problem_indices), targets, weights)

    slopes = np.zeros(problem_count)
    offsets = MAX_LOG_ODDS * (np.sign(positives) - np.sign(negatives))
    _fit_problems(starts, np.flatnonzero((positives > 0) & (negatives > 0)), regression, slopes, offsets)
    slopes /= moments.divisors
    return Sigmoids(slopes, offsets - slopes * moments.means)


@compiled
def _fill_moments(starts: Indices, scores: Floats, weights: Floats, means: Floats, stds: Floats) -> None:
    for problem in range(len(means)):
        total_weight = 0.0
        total_score = 0.0
        for i in range(starts[problem], starts[problem + 1]):
            total_weight += weights[i]
            total_score += weights[i] * scores[i]
        if total_weight == 0:
            continue
        mean = total_score / total_weight
        sum_squares = 0.0
        for i in range(starts[problem], starts[problem + 1]):
            sum_squares += weights[i] * (scores[i] - mean) ** 2
        means[problem] = mean
        stds[problem] = math.sqrt(sum_squares / total_weight)


@compiled
def _fit_problems(
    starts: Indices, problem_indices: Indices, data: _RegressionData, slopes: Floats, offsets: Floats
) -> None:
    for problem in problem_indices:
        start = starts[problem]
        stop = starts[problem + 1]
        rows = _RegressionData(data.scores[start:stop], data.targets[start:stop], data.weights[start:stop])
        slopes[problem], offsets[problem] = _fit_sigmoid(rows)


@inlined
def _fit_sigmoid(rows: _RegressionData) -> tuple[float, float]:
    """Return the slope and the offset, by Newton's method from the best constant model."""
    mean_target = 0.0
    for i in range(len(rows.scores)):
        mean_target += rows.weights[i] * rows.targets[i]
    mean_target = min(mean_target, 1 - EPSILON)  # very uneven weights can round it up to 1
    slope = MIN_SLOPE
    offset = math.log(mean_target / (1 - mean_target))
    loss = _compute_log_loss(rows, slope, offset)
    if loss.gradient_slope >= 0:  # the loss is convex, so no larger slope is better
        return slope, offset
    step_size = 1.0
    for _ in range(MAX_ITERATIONS):
        determinant = loss.hessian_slope * loss.hessian_offset - loss.hessian_mixed**2
        slope_step = (
            loss.hessian_mixed * loss.gradient_offset - loss.hessian_offset * loss.gradient_slope
        ) / determinant
        offset_step = (
            loss.hessian_mixed * loss.gradient_slope - loss.hessian_slope * loss.gradient_offset
        ) / determinant
        decrease = -step_size * (loss.gradient_slope * slope_step + loss.gradient_offset * offset_step)
        if decrease < MIN_LOSS_DECREASE:
            break
        trial_loss = _compute_log_loss(rows, slope + step_size * slope_step, offset + step_size * offset_step)
        if trial_loss.value < loss.value:
            slope += step_size * slope_step
            offset += step_size * offset_step
            loss = trial_loss
            step_size = 1.0
        else:
            step_size /= 2
    return max(slope, MIN_SLOPE), offset


@compiled
def _compute_log_loss(rows: _RegressionData, slope: float, offset: float) -> _LogLoss:
    value = 0.0
    gradient_slope = 0.0
    gradient_offset = 0.0
    hessian_slope = DAMPING
    hessian_mixed = 0.0
    hessian_offset = DAMPING
    for i in range(len(rows.scores)):
        score = rows.scores[i]
        weight = rows.weights[i]
        log_odds = slope * score + offset
        min_odds = math.exp(-abs(log_odds))  # of the less likely class, so it cannot overflow
        max_probability = 1 / (1 + min_odds)
        min_probability = min_odds * max_probability
        probability = max_probability if log_odds > 0 else min_probability
        value += weight * (max(log_odds, 0.0) - rows.targets[i] * log_odds - math.log(max_probability))
        error = weight * (probability - rows.targets[i])
        curvature = weight * max_probability * min_probability
        gradient_slope += error * score
        gradient_offset += error
        hessian_slope += curvature * score * score
        hessian_mixed += curvature * score
        hessian_offset += curvature
    return _LogLoss(value, gradient_slope, gradient_offset, hessian_slope, hessian_mixed, hessian_offset)
