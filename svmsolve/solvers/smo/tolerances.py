"""SMO's violation targets, shrinking threshold and step limits, for both Python and compiled code."""

from svmsolve.compute.jit import jitable

COARSE_TOLERANCE = 0.3  # for a sample or an early outer iteration, whose active set will change anyway
OUTER_REDUCTION = 0.1  # of the violation per outer iteration; the inactive rows would undo more
SHRINKING_FRACTION = 0.25  # the shrinking threshold, as a fraction of the maximum violation
MIN_SHRINKING_THRESHOLD = 0.02  # or late iterations would miss rows that are about to move
ROUNDING_TOLERANCE = 1e-13  # a smaller relative violation is rounding error

WORKING_SET_REDUCTION = 0.1  # of the violation per working set; the other active rows would undo more
TARGET_FRACTION = 0.8  # a single working set aims below the target, to allow for float32 error
STEPS_PER_ROW = 20  # in one working set, before the gradient is recomputed
# Work is counted in multiply-adds, and not timed, so that results are reproducible.
STEP_WORK = 30  # of one pair step, per row of its working set


@jitable
def compute_shrinking_threshold(max_violation: float) -> float:
    """A row stays in the active set if its violation is above minus this threshold."""
    return max(SHRINKING_FRACTION * min(max_violation, 1.0), MIN_SHRINKING_THRESHOLD)


@jitable
def compute_target_violation(max_violation: float, kkt_tolerance: float) -> float:
    """Return the violation for this outer iteration to reach. `kkt_tolerance` is the final target."""
    is_early = max_violation > COARSE_TOLERANCE or kkt_tolerance < OUTER_REDUCTION**2 * max_violation
    if is_early:
        return max(min(OUTER_REDUCTION * max_violation, COARSE_TOLERANCE), ROUNDING_TOLERANCE)
    return max(kkt_tolerance, ROUNDING_TOLERANCE)
