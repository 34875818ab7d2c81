"""The step lengths that combine the directions of several working sets."""

from svmsolve.compute.arrays import Floats
from svmsolve.compute.jit import compiled

SWEEP_COUNT = 30  # of coordinate ascent. Any number gives an ascent step


@compiled
def optimize_step_lengths(curvatures: Floats, slopes: Floats, lengths: Floats) -> None:
    """Maximise slopes·t − ½ tᵀ curvatures t over 0 ≤ t ≤ 1, from t = `lengths` = 0. Overwrites `slopes`."""
    for _ in range(SWEEP_COUNT):
        for i in range(len(lengths)):
            length = 1.0 if slopes[i] >= 0 else 0.0
            if curvatures[i, i] > 0:
                length = min(1.0, max(0.0, lengths[i] + slopes[i] / curvatures[i, i]))
            change = length - lengths[i]
            lengths[i] = length
            for j in range(len(lengths)):
                slopes[j] -= change * curvatures[i, j]
