"""Seeded synthetic data for every family and link with a smooth loss."""

from dataclasses import dataclass, replace

import numpy as np

from engine.data.design_matrix import CodedTerms, DesignMatrix, EncodedBlock, TermMetadata
from engine.data.shards import MemoryShards
from engine.glm.families import FAMILIES, make_family
from engine.glm.family import NonsmoothFamily
from engine.solvers.base import Problem

_PARAMETER_VALUES = {None: [None], "power": [1.5, 3.0], "alpha": [0.7]}
FAMILIES_BY_ID = {
    "-".join(filter(None, [name, link, value and str(value)])): make_family(
        name, link, **({family.parameter_name: value} if value else {})
    )
    for name, family in FAMILIES.items()
    if not issubclass(family, NonsmoothFamily)
    for link in family.losses_by_link
    for value in _PARAMETER_VALUES[family.parameter_name]
}


def generate_target(family, signal, rng, class_count=3):
    """Draw a target for `family` from `rng`, whose distribution depends on `signal`, shape (rows,).

    A multinomial target has `class_count` classes.
    """
    if family.has_score_per_class:
        return (
            np.outer(signal, np.arange(class_count)) + rng.gumbel(size=(len(signal), class_count))
        ).argmax(axis=1) * 1.0
    if family.is_classification:
        return (signal + rng.logistic(size=len(signal)) > 0) * 1.0
    mean = 3 * np.exp(signal / 4)
    allows_zeros = family.is_count or (family.parameter_name == "power" and family.parameter < 2)
    return rng.poisson(mean) * 1.0 if allows_zeros else rng.gamma(8, mean / 8)


def compute_cost(sample, theta, penalty):
    """Return the weighted mean loss of `theta` on `sample`, plus `penalty` on standardised coefficients."""
    weights = np.ones(len(sample.y)) if sample.weights is None else sample.weights
    beta = theta[1:].copy()
    beta[: sample.x.shape[1]] *= np.sqrt(np.cov(sample.x.T, aweights=weights, bias=True).diagonal())[:, None]
    return np.average(
        sample.family.compute_loss(sample.y, sample.compute_scores(theta)), weights=weights
    ) + penalty.compute_cost(beta)


@dataclass(frozen=True)
class SyntheticData:
    """Features and a target as NumPy arrays, convertible to a solver `Problem` or a reference's input."""

    family: object
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None
    codes: np.ndarray | None = None  # one category, whose level −1 is the reference
    fold_id: np.ndarray | None = None

    @classmethod
    def generate_sample(
        cls, family, row_count=300, column_count=3, level_count=0, with_weights_and_offset=False, seed=0
    ):
        """Return `row_count` rows of `column_count` correlated features, and a target for `family`.

        The features have varied scales and means. A positive `level_count` adds one category with that many
        levels besides the reference. `with_weights_and_offset` adds row weights and, unless `family` is
        multinomial, offsets.
        """
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((row_count, column_count)) + 0.5 * rng.standard_normal((row_count, 1))
        signal = x @ rng.standard_normal(column_count) / np.sqrt(column_count)
        codes = rng.integers(-1, level_count, row_count) if level_count else None
        y = generate_target(family, signal + (0.3 * (codes % 3) if level_count else 0), rng)
        x = x * rng.uniform(0.2, 5, column_count) + rng.uniform(-10, 10, column_count)
        if not with_weights_and_offset:
            return cls(family, x, y, codes=codes)
        offset = None if family.has_score_per_class else rng.uniform(0, 0.05, row_count)
        return cls(family, x, y, rng.uniform(0.5, 2, row_count), offset, codes)

    @property
    def full_matrix(self):
        """The dense design matrix: a column of ones, `x`, and one indicator column per level."""
        indicators = [] if self.codes is None else [self.codes[:, None] == np.arange(self.codes.max() + 1)]
        return np.column_stack([np.ones(len(self.y)), self.x, *indicators])

    def take_rows(self, row_indices):
        """Return a copy that contains only the rows selected by `row_indices`."""
        arrays = {name: array for name, array in vars(self).items() if isinstance(array, np.ndarray)}
        return replace(self, **{name: array[row_indices] for name, array in arrays.items()})

    def compute_scores(self, theta):
        """Return the linear predictor for the coefficients `theta`, including any offset.

        `theta` has shape (terms, outputs). The result has shape (rows,), or (rows, classes) if multinomial.
        """
        scores = self.full_matrix @ theta
        return (
            scores
            if self.family.has_score_per_class
            else scores[:, 0] + (0 if self.offset is None else self.offset)
        )

    def compute_means(self, theta):
        """Return each row's predicted mean for the coefficients `theta` of shape (terms, outputs)."""
        return self.family.compute_mean(self.compute_scores(theta))

    def to_problem(self, shard_boundaries=(), **options):
        """Return a solver `Problem` of this data, with shards split at the row indices `shard_boundaries`.

        `options` are additional `Problem` fields, such as `has_intercept`.
        """
        row_count, dense_count = self.x.shape
        coded_terms = (
            [] if self.codes is None else [CodedTerms(self.codes.astype(np.int32), int(self.codes.max()) + 1)]
        )
        design = DesignMatrix(row_count, list(np.ascontiguousarray(self.x.T)), coded_terms)
        fold_id = np.zeros(row_count, np.int8) if self.fold_id is None else self.fold_id.astype(np.int8)
        block, boundaries = (
            EncodedBlock(design, self.y, self.weights, self.offset, fold_id),
            [0, *shard_boundaries, row_count],
        )
        names = [f"x{index}" for index in range(design.width)]
        centres = np.append(self.x.mean(axis=0), np.zeros(design.width - dense_count))
        term_indices = np.arange(design.width)
        return Problem(
            MemoryShards(
                [
                    block.take_rows(row_slice)
                    for row_slice in map(slice, boundaries[:-1], boundaries[1:], strict=True)
                ]
            ),
            TermMetadata(
                names,
                [(name,) for name in names[:dense_count]] + [("level",)] * (len(names) - dense_count),
                term_indices < dense_count,
                centres,
                term_indices,
            ),
            self.family,
            np.diff(boundaries).tolist(),
            fold_count=int(fold_id.max()) + 1,
            output_count=int(self.y.max()) + 1 if self.family.has_score_per_class else 1,
            **options,
        )
