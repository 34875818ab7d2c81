"""Features Φ with ΦΦᵀ = K up to rounding, for a low-rank kernel matrix.

The method is block randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022), which reads only the
pivot rows of K. The rank is low for a polynomial kernel on few columns, for any kernel on mostly duplicate
rows, and for a smooth kernel in two or three dimensions.
"""

import numpy as np
import scipy

from svmsolve.compute.arrays import Floats, Indices
from svmsolve.compute.kernel.gram import Gram
from svmsolve.compute.matrix.sampling import sample_rows
from svmsolve.compute.threads import check_cancelled

BLOCK_ROWS = 96  # candidate pivots: enough for BLAS speed, few enough that most are independent
MIN_PIVOT = 0.01  # relative to the largest residual; a smaller pivot would amplify rounding errors
SAMPLE_PER_RANK = 1.25  # rows per unit of rank in a trial run, which rejects most high-rank matrices
MIN_DIAGONAL = 1e-300  # a smaller K_ii counts as 0, since its inverse could overflow
RESIDUAL_TOLERANCE = 1e-12  # relative to K_ii; rounding leaves about a tenth of this


def compute_low_rank_features(gram: Gram, diagonal: Floats, max_rank: int) -> Floats | None:
    """Return one row of Φ per row of K, or None if the rank exceeds `max_rank` or K is indefinite."""
    if not (diagonal >= 0).all():
        return None
    n = len(diagonal)
    sample = sample_rows(np.arange(n), SAMPLE_PER_RANK * max_rank / n)
    if _compute_factor(gram.take_subset(sample), diagonal[sample], max_rank) is None:  # a cheap rejection
        return None
    factor = _compute_factor(gram, diagonal, max_rank)
    return None if factor is None or not len(factor) else np.ascontiguousarray(factor.T)


def _compute_factor(gram: Gram, diagonal: Floats, max_rank: int) -> Floats | None:
    """Return Φᵀ. Each row's residual is measured relative to its K_ii."""
    n = len(diagonal)
    weight = np.divide(1, diagonal, out=np.zeros(n), where=diagonal > MIN_DIAGONAL)
    residual = weight * diagonal  # the diagonal of K − ΦΦᵀ, relative to K_ii
    factor = np.empty((max_rank, n))
    rank = 0
    rng = np.random.default_rng(0)
    while (max_residual := residual.max(initial=0)) > RESIDUAL_TOLERANCE:
        check_cancelled()
        current = factor[:rank]
        candidates = _sample_candidates(residual, rng)
        schur = gram.compute_square_block(candidates) - current[:, candidates].T @ current[:, candidates]
        selected, lower = _select_pivots(schur, np.sqrt(weight[candidates]), MIN_PIVOT * max_residual)
        if not 0 < len(selected) <= max_rank - rank:
            return None
        pivots = candidates[selected]
        rows = gram.compute_block(pivots, np.arange(n)) - current[:, pivots].T @ current
        # L⁻¹ rows. BLAS is column-major, so the transposes need no copy.
        new_rows = scipy.linalg.blas.dtrsm(1.0, lower, rows.T, side=1, lower=1, trans_a=1, overwrite_b=1).T
        factor[rank : rank + len(new_rows)] = new_rows
        rank += len(new_rows)
        residual -= weight * np.einsum("ij,ij->j", new_rows, new_rows)
        if not residual.min() > -RESIDUAL_TOLERANCE:
            return None
    return factor[:rank]


def _sample_candidates(residual: Floats, rng: np.random.Generator) -> Indices:
    """Sample rows in proportion to their residual, and include the row with the largest."""
    weights = np.maximum(residual, 0)
    sampled = rng.choice(len(weights), BLOCK_ROWS, p=weights / weights.sum())
    return np.unique(np.append(sampled, residual.argmax()))


def _select_pivots(block: Floats, scale: Floats, min_pivot: float) -> tuple[Indices, Floats]:
    """Return independent rows of `block`, pivoted after scaling by `scale`, and their Cholesky factor L."""
    lower, order, rank, _ = scipy.linalg.lapack.dpstrf(block * np.outer(scale, scale), min_pivot, lower=1)
    selected = order[:rank] - 1  # LAPACK indices are 1-based
    return selected, lower[:rank, :rank] / scale[selected, None]
