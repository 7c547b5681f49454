"""Basis expansions: nonlinear functions of numeric columns that keep the model linear in θ.

A basis uses only arithmetic operators and `MathBackend`, so the same code computes NumPy arrays and
generates SQL. To add one, subclass `_Basis` and add it to the `Basis` union.
"""

from collections.abc import Sequence
from itertools import accumulate, combinations_with_replacement, groupby, pairwise
from math import comb
from typing import Annotated, Any, Literal, Protocol, Self

import numpy as np
from pydantic import AfterValidator, Field

from engine.core.arrays import Floats
from engine.core.base_schema import Document

MAX_DEGREE = 50
MAX_POINTS = 500
# e^±300 is effectively 0 or ∞ here, and some databases raise an error if exp underflows.
_EXPONENT_BOUND = 300.0

# An array, or an SQL expression.
Value = Any


class MathBackend(Protocol):
    """The element-wise functions that a basis needs: the `numpy` module, or its SQL equivalent."""

    def exp(self, value: Value, /) -> Value:
        """Return the elementwise exponential of `value`."""

    def maximum(self, left_operand: Value, right_operand: Value, /) -> Value:
        """Return the elementwise maximum of `left_operand` and `right_operand`."""

    def minimum(self, left_operand: Value, right_operand: Value, /) -> Value:
        """Return the elementwise minimum of `left_operand` and `right_operand`."""


def _validate_ascending(points: list[float]) -> list[float]:
    """Return `points`, or raise `ValueError` unless they are strictly ascending."""
    for point, next_point in pairwise(points):
        if next_point <= point:
            raise ValueError(
                f"the values must be in strictly ascending order, but {next_point} follows {point}"
            )
    return points


PointCount = Annotated[int, Field(ge=2, le=MAX_POINTS)]
Points = Annotated[
    list[float], Field(min_length=1, max_length=MAX_POINTS), AfterValidator(_validate_ascending)
]


class _Basis(Document):
    """The base class of basis expansions over `columns`."""

    columns: list[str] = Field(min_length=1, max_length=10_000)

    def count_terms(self) -> int:
        """Return an upper bound on the number of terms, without enumerating them."""
        raise NotImplementedError

    def get_max_power(self) -> int:
        """Return the highest power of a column in any term; 0 if the terms are scale-invariant."""
        return 0

    def is_fitted(self) -> bool:
        """Return whether all data-dependent parameters (knots, centres, width) are set."""
        return True

    def fit_samples(self, samples: Sequence[Floats]) -> list[Self]:
        """Return the fitted bases that replace this one, given one training sample per column."""
        return [self]

    def list_terms(self, names: Sequence[str]) -> list[tuple[str, tuple[int, ...]]]:
        """Return (name, indices of the columns used) for each fitted term, given the columns' `names`."""
        raise NotImplementedError

    def compute_terms(self, columns: Sequence[Value], backend: MathBackend) -> list[Value]:
        """Evaluate the terms on `columns`, in the order of `list_terms`."""
        raise NotImplementedError


class Polynomial(_Basis):
    """Raw powers of the columns, and their products, up to a total degree."""

    kind: Literal["polynomial"]
    degree: int = Field(2, ge=1, le=MAX_DEGREE)
    cross: bool = True
    """Whether to include products of different columns. If `false`, only powers are generated."""

    def count_terms(self) -> int:
        """Return the number of monomials up to `degree`, with products of columns only if `cross`."""
        column_count = len(self.columns)
        return comb(column_count + self.degree, self.degree) - 1 if self.cross else column_count * self.degree

    def get_max_power(self) -> int:
        """Return the highest power of a column in any term, which is `degree`."""
        return self.degree

    def list_terms(self, names: Sequence[str]) -> list[tuple[str, tuple[int, ...]]]:
        """Return each monomial's name over `names`, such as `a^2*b`, with the indices of its columns."""
        terms = []
        for monomial in self._list_monomials():
            powers = {index: len(list(occurrences)) for index, occurrences in groupby(monomial)}
            factors = [
                names[index] if power == 1 else f"{names[index]}^{power}" for index, power in powers.items()
            ]
            terms.append(("*".join(factors), tuple(powers)))
        return terms

    def compute_terms(self, columns: Sequence[Value], backend: MathBackend) -> list[Value]:
        """Return the monomials of `columns`, in the order of `list_terms`. `backend` is unused."""
        products: dict[tuple[int, ...], Value] = {}
        for monomial in self._list_monomials():
            last_factor = columns[monomial[-1]]
            products[monomial] = products[monomial[:-1]] * last_factor if len(monomial) > 1 else last_factor
        return list(products.values())

    def _list_monomials(self) -> list[tuple[int, ...]]:
        """Return the monomials as tuples of column indices, lowest degree first. (0, 0, 1) is x₀²x₁."""
        indices, degrees = range(len(self.columns)), range(1, self.degree + 1)
        if self.cross:
            return [
                monomial for degree in degrees for monomial in combinations_with_replacement(indices, degree)
            ]
        return [(index,) * degree for degree in degrees for index in indices]


class _CentredBasis(_Basis):
    """A basis with one term f((x − centre) / width) per centre and column."""

    kind: str
    centres: PointCount | Points = 8
    """The centres, or the number of centres to place at evenly spaced training quantiles."""
    width: float | None = Field(None, gt=0)
    """The scale of each basis function. Default: derived from the mean spacing of the centres."""

    def count_terms(self) -> int:
        """Return the number of basis terms: the column count × the centre count."""
        return len(self.columns) * (self.centres if isinstance(self.centres, int) else len(self.centres))

    def is_fitted(self) -> bool:
        """Return whether the basis has one column, explicit `centres` and a `width`."""
        return len(self.columns) == 1 and isinstance(self.centres, list) and self.width is not None

    def fit_samples(self, samples: Sequence[Floats]) -> list[Self]:
        """Return one basis per column, with its centres and width fitted to its entry in `samples`."""
        fitted_bases = []
        for column, sample in zip(self.columns, samples, strict=True):
            centres = _resolve_points(self.centres, sample)
            spacing = float(np.diff(centres).mean() if len(centres) > 1 else sample.std()) or 1.0
            basis_width = self.width or self._get_default_width(spacing)
            fitted_bases.append(
                self.model_copy(update={"columns": [column], "centres": centres, "width": basis_width})
            )
        return fitted_bases

    def list_terms(self, names: Sequence[str]) -> list[tuple[str, tuple[int, ...]]]:
        """Return one term per centre, named by the kind, the column in `names`, the centre and the width."""
        return [
            (f"{self.kind}({names[0]}, {centre:.12g}, {self.width:.6g})", (0,))
            for centre in _require_points(self.centres)
        ]

    def compute_terms(self, columns: Sequence[Value], backend: MathBackend) -> list[Value]:
        """Return the basis function of (`columns[0]` − centre) / `width` for each centre, using `backend`."""
        return [
            self._evaluate_basis_function((columns[0] - centre) / self.width, backend)
            for centre in _require_points(self.centres)
        ]

    def _get_default_width(self, spacing: float) -> float:
        """Return the default `width` for centres with this mean `spacing`."""
        raise NotImplementedError

    def _evaluate_basis_function(self, distance: Value, backend: MathBackend) -> Value:
        """Evaluate the basis function at `distance` = (x − centre) / width."""
        raise NotImplementedError


class Gaussian(_CentredBasis):
    """Gaussian radial basis functions: exp(−(x − centre)² / (2·width²))."""

    kind: Literal["gaussian"]

    def _get_default_width(self, spacing: float) -> float:
        """Return the default `width`, which equals `spacing`, the mean distance between centres."""
        return spacing

    def _evaluate_basis_function(self, distance: Value, backend: MathBackend) -> Value:
        """Return exp(−`distance`² / 2) with `backend`, bounding the exponent to prevent underflow."""
        return backend.exp(backend.maximum(distance * distance * -0.5, -_EXPONENT_BOUND))


class Sigmoid(_CentredBasis):
    """Logistic sigmoid basis functions: σ((x − centre) / width)."""

    kind: Literal["sigmoid"]

    def _get_default_width(self, spacing: float) -> float:
        """Return the default `width`: half of `spacing`, the mean distance between centres."""
        return spacing / 2

    def _evaluate_basis_function(self, distance: Value, backend: MathBackend) -> Value:
        """Return 1 / (1 + exp(−`distance`)) with `backend`, bounding the exponent on both sides."""
        bounded_distance = backend.minimum(backend.maximum(distance, -_EXPONENT_BOUND), _EXPONENT_BOUND)
        return 1.0 / (1.0 + backend.exp(-bounded_distance))


class Spline(_Basis):
    """Cubic B-splines of each column. The fitted function is constant beyond the boundary knots."""

    kind: Literal["spline"]
    knots: PointCount | Annotated[Points, Field(min_length=2)] = 5
    """The knots, including both boundaries, or the number to place at evenly spaced training quantiles."""
    cumulative: bool = Field(False, exclude_if=lambda is_cumulative: not is_cumulative)
    """Sum each B-spline with the later ones, so that every term rises from 0 to 1. `monotone` implies it."""

    def count_terms(self) -> int:
        """Return the number of spline terms: the column count × (the knot count + 1)."""
        return len(self.columns) * (1 + (self.knots if isinstance(self.knots, int) else len(self.knots)))

    def is_fitted(self) -> bool:
        """Return whether the basis has one column and explicit `knots`."""
        return len(self.columns) == 1 and isinstance(self.knots, list)

    def fit_samples(self, samples: Sequence[Floats]) -> list[Self]:
        """Return one basis per column, with at least two knots, fitted to its entry in `samples`."""
        fitted_bases = []
        for column, sample in zip(self.columns, samples, strict=True):
            knots = _resolve_points(self.knots, sample)
            if len(knots) == 1:
                knots = [knots[0], knots[0] + max(1.0, abs(knots[0]))]
            fitted_bases.append(self.model_copy(update={"columns": [column], "knots": knots}))
        return fitted_bases

    def list_terms(self, names: Sequence[str]) -> list[tuple[str, tuple[int, ...]]]:
        """Return the terms `spline(column, k)` of the column in `names`, with k from 1."""
        return [
            (f"spline({names[0]}, {term_number})", (0,)) for term_number in range(1, self.count_terms() + 1)
        ]

    def compute_terms(self, columns: Sequence[Value], backend: MathBackend) -> list[Value]:
        """Return the cubic B-splines of `columns[0]` except the first, computed with `backend`.

        They follow the Cox–de Boor recursion from degree 1, with three extra knots at each end. With
        `cumulative`, each term is the sum of its B-spline and all later ones.
        """
        knots = _require_points(self.knots)
        x = backend.minimum(backend.maximum(columns[0], knots[0]), knots[-1])
        lower_padding = [knots[0] - step * (knots[1] - knots[0]) for step in (3, 2, 1)]
        upper_padding = [knots[-1] + step * (knots[-1] - knots[-2]) for step in (1, 2, 3)]
        extended_knots = lower_padding + knots + upper_padding
        knot_distances = [x - knot for knot in extended_knots]

        def compute_recursion_weights(degree: int) -> list[Value]:
            """Return the Cox–de Boor weights (x − tᵢ) / (tᵢ₊ₖ − tᵢ) over the knots t, for k = `degree`."""
            return [
                knot_distances[index] / (extended_knots[index + degree] - extended_knots[index])
                for index in range(len(knot_distances) - degree)
            ]

        splines = [
            backend.maximum(backend.minimum(left_weight, 1.0 - right_weight), 0.0)
            for left_weight, right_weight in pairwise(compute_recursion_weights(1))
        ]
        for degree in (2, 3):
            adjacent_pairs = zip(pairwise(compute_recursion_weights(degree)), pairwise(splines), strict=True)
            splines = [
                left_weight * left_spline + (1.0 - right_weight) * right_spline
                for (left_weight, right_weight), (left_spline, right_spline) in adjacent_pairs
            ]
        # B-splines sum to 1, which is collinear with the intercept, so drop the first.
        return list(accumulate(splines[:0:-1]))[::-1] if self.cumulative else splines[1:]


def _resolve_points(points: int | list[float], sample: Floats) -> list[float]:
    """Return `points` if it is a list, or else up to that many evenly spaced quantiles of `sample`."""
    if isinstance(points, list):
        return points
    quantiles: list[float] = np.unique(np.quantile(sample, np.linspace(0, 1, points))).tolist()
    return quantiles


def _require_points(points: int | list[float]) -> list[float]:
    """Return the knots or centres `points`, asserting that they are a fitted list and not a count."""
    assert isinstance(points, list), "the basis must be fitted before use"
    return points


Basis = Annotated[Polynomial | Gaussian | Sigmoid | Spline, Field(discriminator="kind")]
