"""Sparse weighted linear least squares over complex unknowns."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import splu

from tassel_edge.array_types import Float64Array
from tassel_edge.geometry.similarity import ComplexPoints

_CAUCHY_SCALE = 3  # standard deviations


class Derivative(NamedTuple):
    """A Wirtinger derivative. Each attribute is a scalar, or has one value for each residual.

    Attributes:
        unknown: The index of the unknown.
        direct: The derivative with respect to the unknown.
        conjugate: The derivative with respect to its complex conjugate.
    """

    unknown: ArrayLike
    direct: Float64Array | ComplexPoints | complex
    conjugate: Float64Array | ComplexPoints | complex = 0


class LinearSystem:
    """The linearized residuals of one Gauss-Newton step."""

    def __init__(self, unknown_count: int) -> None:
        self._unknown_count = unknown_count
        self._jacobians: list[sparse.csr_matrix] = []
        self._residuals: list[Float64Array] = []

    def add_residuals(
        self,
        residuals: ComplexPoints,
        derivatives: list[Derivative],
        *,
        sigma: ArrayLike,
        imaginary_sigma: ArrayLike | None = None,
        is_robust: bool = False,
    ) -> None:
        """Add one equation for each real and each imaginary part of `residuals` that is not NaN.

        Args:
            residuals: The residuals at the current estimate.
            derivatives: Their derivatives with respect to each unknown that they depend on.
            sigma: The standard deviation of the residuals.
            imaginary_sigma: That of their imaginary parts, if it differs.
            is_robust: Whether to down-weight outliers with a Cauchy loss.
        """
        if imaginary_sigma is None:
            imaginary_sigma = sigma
        count = len(residuals)
        sigmas = np.concatenate([np.full(count, sigma), np.full(count, imaginary_sigma)])
        components = np.concatenate([residuals.real, residuals.imag])
        is_valid = np.isfinite(components) & np.isfinite(sigmas)
        weights = np.where(is_valid, 1 / sigmas, 0)
        components = np.nan_to_num(components)
        if is_robust:
            weights /= np.hypot(1, components * weights / _CAUCHY_SCALE)

        values, columns = [], []
        for derivative in derivatives:
            direct = np.full(count, derivative.direct, complex)
            by_real = direct + derivative.conjugate
            by_imaginary = 1j * (direct - derivative.conjugate)
            column = np.tile(np.full(count, derivative.unknown), 2)
            for part, offset in ((by_real, 0), (by_imaginary, self._unknown_count)):
                values.append(weights * np.concatenate([part.real, part.imag]))
                columns.append(column + offset)
        rows = np.tile(np.arange(2 * count), len(values))
        entries = np.concatenate(values), (rows, np.concatenate(columns))
        self._jacobians.append(sparse.csr_matrix(entries, (2 * count, 2 * self._unknown_count)))
        self._residuals.append(weights * components)

    def solve_step(self) -> ComplexPoints:
        """Return the update of the unknowns that minimizes the weighted residuals."""
        jacobian = sparse.vstack(self._jacobians).tocsr()
        normal_matrix = jacobian.T @ jacobian
        # Slight damping leaves unconstrained unknowns unchanged.
        normal_matrix += sparse.diags(1e-10 * normal_matrix.diagonal() + 1e-12)
        # The matrix is symmetric positive definite, so pivoting would only add fill-in.
        factors = splu(normal_matrix.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        step = factors.solve(-jacobian.T @ np.concatenate(self._residuals))
        real, imaginary = step.reshape(2, -1)
        return np.asarray(real + 1j * imaginary)
