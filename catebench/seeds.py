"""Seeds and digests derived from content, never from a label or a position in a sweep."""

import hashlib
import json

import numpy as np

MAX_SMALL_POOL = 100
"""A larger pool gets cheaper simulations: their cost grows with the square or the cube of its size."""


def compute_digest(*parts: object) -> str:
    """Compute the SHA-256 hex digest of arrays and JSON-serializable values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(json.dumps([part], sort_keys=True).encode())
    return digest.hexdigest()


def derive_seed(seed: int, *role: object) -> int:
    """Derive a seed for ``role`` from a trial's ``seed``. It fits LightGBM's signed 32-bit integer."""
    return int(compute_digest(int(seed), *role)[:8], 16) >> 1


def draw_gaussian_errors(covariance: np.ndarray, draw_count: int) -> np.ndarray:
    """Draw seeded N(0, ``covariance``) errors of shape (draw_count, len(covariance))."""
    count = len(covariance)
    if count <= MAX_SMALL_POOL + 1:  # a pool and its reference
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        root = (eigenvectors * np.sqrt(eigenvalues.clip(min=0))) @ eigenvectors.T  # symmetric, so signs cancel
        return np.random.RandomState(0).standard_normal((draw_count, count)) @ root
    from scipy.linalg import blas, cholesky

    # Cholesky is ten times faster. The inflated diagonal exceeds the rounding error of a singular matrix.
    variances = np.diag(covariance)
    jittered = covariance.copy()
    np.fill_diagonal(jittered, np.where(variances == 0, 1, variances * (1 + 1e-13 * count)))
    factor = cholesky(jittered.T, lower=True, overwrite_a=True, check_finite=False)
    normals = np.random.RandomState(0).standard_normal((count, draw_count)) * (variances != 0)[:, None]
    return blas.dtrmm(1.0, factor, normals.T, side=1, lower=True, trans_a=True, overwrite_b=True)
