import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tassel_edge.geometry.similarity import Similarity2D, to_complex_points, to_xy

TRANSFORMS = st.builds(
    Similarity2D,
    st.complex_numbers(min_magnitude=0.1, max_magnitude=10),
    st.complex_numbers(max_magnitude=100),
)
POINTS = np.array([0, 1, 2j, 3 - 1j])


@given(TRANSFORMS, TRANSFORMS)
def test_composition_applies_right_operand_first(outer, inner):
    expected = outer.transform_points(inner.transform_points(POINTS))

    assert (outer @ inner).transform_points(POINTS) == pytest.approx(expected, abs=1e-9)


@given(TRANSFORMS)
def test_inverse_restores_points(transform):
    restored = transform.inverse().transform_points(transform.transform_points(POINTS))

    assert restored == pytest.approx(POINTS, abs=1e-9)


@given(TRANSFORMS)
def test_fit_points_recovers_transform(transform):
    fitted = Similarity2D.fit_points(POINTS, transform.transform_points(POINTS))

    assert tuple(fitted) == pytest.approx(tuple(transform), abs=1e-9)


@given(TRANSFORMS)
def test_matrix_matches_complex_arithmetic(transform):
    homogeneous = np.c_[to_xy(POINTS), np.ones(len(POINTS))] @ transform.to_matrix().T

    assert to_complex_points(homogeneous[:, :2]) == pytest.approx(
        transform.transform_points(POINTS), abs=1e-9
    )
