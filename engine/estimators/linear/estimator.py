"""The `Estimator` of a linear model, and the computation of its scores for new rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from engine.core.arrays import Floats
from engine.core.base_schema import Document
from engine.data.target import TargetEncoding
from engine.estimators.base import RowPredictor, ScoreComponent, ScoreDecomposition, validate_family
from engine.estimators.family_document import FamilyDocument, serialize_family
from engine.estimators.linear.term_views import build_term_views
from engine.estimators.linear.word_contributions import list_word_contributions
from engine.features.bases import Value
from engine.features.encoder import Encoder, TermGroup, VariableValues
from engine.features.names import INTERCEPT
from engine.features.text import TextVariable
from engine.glm.family import Family
from engine.spec.results import Coefficient
from engine.spec.terms import TermViews


class StabilizedGroup(Document):
    """The redistribution of nearly collinear contributions c to one output, which preserves their sum.

    Member i gets retainedᵢ·cᵢ + sharesᵢ·Σⱼ(1 − retainedⱼ)·cⱼ.
    """

    output: int = Field(ge=0)
    members: list[list[str]]
    """Each member's features: one, or those of an interaction."""
    retained: list[float]
    shares: list[float]

    @model_validator(mode="after")
    def _validate_members(self) -> Self:
        """Raise `ValueError` unless `members` are distinct and `shares` sum to 1.

        `retained` and `shares` must each have one value per member.
        """
        if (
            not len(self.members)
            == len(set(map(tuple, self.members)))
            == len(self.retained)
            == len(self.shares)
        ):
            raise ValueError("`members` must be distinct, each with one value in `retained` and in `shares`")
        if not math.isclose(sum(self.shares), 1):
            raise ValueError(f"`shares` must sum to 1, but sum to {sum(self.shares)}")
        return self


class LinearDocument(FamilyDocument):
    """A linear model's `estimator` section of the model file."""

    kind: Literal["linear"]
    theta: list[list[float]] = Field(min_length=1)
    """For each output: the intercept, then a value for each of the encoder's terms."""
    stabilized_groups: list[StabilizedGroup] = []
    """They affect explanations and effect curves only."""


@dataclass(frozen=True)
class LinearEstimator:
    """Implements `Estimator` for the coefficients and family of a generalised linear model."""

    theta: Floats  # (1 + terms, outputs), in data units
    family: Family
    stabilized_groups: Sequence[StabilizedGroup] = ()

    kind = "linear"

    def bind_encoder(self, encoder: Encoder, target_encoding: TargetEncoding) -> BoundLinearEstimator:
        """Return the predictor that applies `theta` to the terms of `encoder`, for `target_encoding`."""
        return BoundLinearEstimator(self.theta, self.family, encoder, target_encoding, self.stabilized_groups)

    def to_document(self) -> LinearDocument:
        """Serialise the family, the coefficients (one row per output) and `stabilized_groups`."""
        fields = {"kind": self.kind, **serialize_family(self.family)}
        return LinearDocument.model_validate(
            {**fields, "theta": self.theta.T.tolist(), "stabilized_groups": self.stabilized_groups}
        )

    @classmethod
    def from_document(
        cls, document: LinearDocument, encoder: Encoder, target_encoding: TargetEncoding
    ) -> Self:
        """Load `document`. Raise `ValueError` unless `theta` matches `encoder` and `target_encoding`."""
        family = document.build_family()
        output_count = validate_family(family, target_encoding)
        coefficient_count = 1 + len(encoder.dense_terms) + sum(len(group.names) for group in encoder.groups)
        coefficient_count += encoder.text_term_count
        if len(document.theta) != output_count or any(
            len(row) != coefficient_count for row in document.theta
        ):
            raise ValueError(f"`theta` must be {output_count} list(s) of {coefficient_count:,} values")
        if groups := document.stabilized_groups:
            members = [(group.output, tuple(member)) for group in groups for member in group.members]
            term_columns = set(encoder.terms.columns)
            if len(set(members)) < len(members) or any(
                output >= output_count or column_names not in term_columns for output, column_names in members
            ):
                raise ValueError(
                    f"`stabilized_groups` must be disjoint, with `output` below {output_count} and `members` "
                    "that are the features of terms"
                )
        return cls(np.ascontiguousarray(np.array(document.theta).T), family, groups)


@dataclass(frozen=True)
class BoundLinearEstimator:
    """Implements `BoundEstimator`, `HasCoefficients`, `HasTermViews` and `HasStabilizedFit`.

    The raw score is θᵀφ(x) plus the offsets.
    """

    theta: Floats  # (1 + terms, outputs)
    family: Family
    encoder: Encoder
    target_encoding: TargetEncoding
    stabilized_groups: Sequence[StabilizedGroup]

    def predict_raw(self, values: VariableValues, offsets: Mapping[str, Floats], row_count: int) -> Floats:
        """Return the linear predictor of `values` plus `offsets`: shape (`row_count`[, classes])."""
        zeros = np.zeros(
            (self._scorer.output_count, row_count) if self.target_encoding.is_per_class else row_count
        )
        return np.ascontiguousarray(self._scorer.compute_score(values, sum(offsets.values(), zeros)).T)

    def compute_contributions(
        self, values: VariableValues, offsets: Mapping[str, Floats], row_count: int
    ) -> ScoreDecomposition:
        """Decompose the scores of the `row_count` rows in `values` by term, and by each of `offsets`.

        A term's contribution is relative to its training mean, and the baseline is the mean training score.
        """
        encoder, scorer = self.encoder, self._scorer
        mean_effects = scorer.list_mean_effects()
        text_blocks = list(zip(encoder.texts, scorer.text_coefficients, values.texts, strict=True))

        def generate_components() -> Iterator[ScoreComponent]:
            """Yield (column names, contribution) for each dense term, categorical group and text column.

            Each contribution is relative to its training mean.
            """
            dense_entries = zip(
                encoder.dense_terms,
                scorer.dense_coefficients,
                encoder.compute_dense_terms(values, np),
                encoder.centres,
                strict=True,
            )
            for term, coefficient, value, centre in dense_entries:
                yield term.columns, coefficient * (value - centre)
            for (group, table), mean_effect in zip(scorer.effect_tables, mean_effects, strict=True):
                yield group.columns, look_up_effect(group, table, values) - mean_effect
            for text, coefficients, sparse_terms in text_blocks:
                yield (
                    (text.column,),
                    sparse_terms.compute_scores(coefficients) - _compute_mean_text_effect(text, coefficients),
                )

        shape = (scorer.output_count,) if self.target_encoding.is_per_class else ()
        baseline = np.reshape(scorer.compute_mean_score(), shape)
        components = chain(
            _stabilize_components(generate_components(), self.stabilized_groups),
            (((name,), offset) for name, offset in offsets.items()),
        )
        words = {
            text.column: list_word_contributions(text, coefficients, terms)
            for text, coefficients, terms in text_blocks
        }
        return ScoreDecomposition(baseline, components, words=words)

    def build_stabilized_estimator(self) -> LinearEstimator:
        """Return an estimator without the mutually cancelling effects of nearly collinear features.

        The coefficients of each member of `stabilized_groups` are multiplied by its `retained` fraction. The
        intercept is adjusted so that the mean training score is unchanged.
        """
        theta = self.theta.copy()
        for group in self.stabilized_groups:
            retained_by_member = dict(zip(map(tuple, group.members), group.retained, strict=True))
            theta[1:, group.output] *= [retained_by_member.get(key, 1) for key in self.encoder.terms.columns]
        theta[0] += np.ravel(
            self._scorer.compute_mean_score() - LinearScorer(self.encoder, theta).compute_mean_score()
        )
        return LinearEstimator(theta, self.family)

    def get_row_predictor(self) -> RowPredictor | None:
        """Return the function that predicts a single row, or None if the model has a score per class."""
        return None if self.target_encoding.is_per_class else self._predict_row

    def list_coefficients(self) -> list[Coefficient]:
        """List the coefficients by output, with the intercept first and the terms in display order."""
        terms, target_encoding = self.encoder.terms, self.target_encoding
        indexed_terms = [
            (INTERCEPT, 0),
            *((terms.names[index], 1 + index) for index in terms.display_order.tolist()),
        ]
        return [
            Coefficient.model_validate(
                {"term": term, "class": class_label, "value": self.theta.item(index, output_index)}
            )
            for output_index, class_label in enumerate(
                target_encoding.classes if target_encoding.is_per_class else [None]
            )
            for term, index in indexed_terms
        ]

    def build_term_views(self, coefficients: Sequence[Coefficient] = ()) -> TermViews:
        """Return an effect table per variable or interaction, with the standard errors in `coefficients`."""
        return build_term_views(
            self.theta,
            self.family,
            self.encoder,
            self.target_encoding,
            self._scorer.effect_tables,
            coefficients or self.list_coefficients(),
        )

    def _predict_row(self, values: VariableValues) -> float | None:
        """Return one row's expected value, or None if its score is not finite."""
        if self.encoder.bases:  # only these terms are computed by NumPy, which could emit a warning
            with np.errstate(all="ignore"):
                score = self._scorer.compute_score(values)
        else:
            score = self._scorer.compute_score(values)
        return float(self.family.link.inverse(score)) if math.isfinite(score) else None

    @cached_property
    def _scorer(self) -> LinearScorer:
        """The cached `LinearScorer` of `theta`."""
        return LinearScorer(self.encoder, self.theta)


class LinearScorer:
    """θ arranged as one coefficient per dense term, and one array per coded group and text of an encoder.

    The score is summed term by term, never by BLAS, so a row's rounding is independent of the batch.
    With several outputs, each coefficient is a column vector and the score has shape (outputs, rows).
    """

    def __init__(self, encoder: Encoder, theta: Floats) -> None:
        """Split `theta`, shape (1 + terms, outputs), by the term layout of `encoder`."""
        self._encoder, self.output_count = encoder, theta.shape[1]
        start_index = 1 + len(encoder.dense_terms)
        coefficients: list[Any] = (
            theta[:start_index, 0].tolist() if self.output_count == 1 else list(theta[:start_index, :, None])
        )
        self.intercept, *self.dense_coefficients = coefficients
        self.effect_tables: list[tuple[TermGroup, Floats]] = []  # by slot, on the last axis
        for group in encoder.groups:
            proportions = [encoder.categories[index].shares for index in group.category_indices]
            table = _build_effect_table(
                group, theta[start_index : start_index + len(group.names)], proportions
            )
            self.effect_tables.append((group, table[0] if self.output_count == 1 else table))
            start_index += len(group.names)
        self.text_coefficients: list[Floats] = []  # by term, on the last axis
        for text in encoder.texts:
            table = np.ascontiguousarray(theta[start_index : start_index + len(text.terms)].T)
            self.text_coefficients.append(table[0] if self.output_count == 1 else table)
            start_index += len(text.terms)

    def compute_score(self, values: VariableValues, score: Value = 0.0) -> Value:
        """Add the linear predictor of the variables' `values` to `score`, and return the sum.

        `score` is the offset, or zeros. An array is updated in place.
        """
        score += self.intercept
        for coefficient, term in zip(
            self.dense_coefficients, self._encoder.compute_dense_terms(values, np), strict=True
        ):
            score += coefficient * term
        for group, table in self.effect_tables:
            score += look_up_effect(group, table, values)
        for index, sparse_terms in enumerate(values.texts):
            score += sparse_terms.compute_scores(self.text_coefficients[index])
        return score

    def list_mean_effects(self) -> list[Value]:
        """Return the training mean of the score contribution of each categorical term group."""
        encoder = self._encoder
        # The index after the last level denotes an unknown level, whose effect is the mean effect.
        unknown_indices = [np.array([len(category.levels)]) for category in encoder.categories]
        mean_row = VariableValues([number.fill for number in encoder.numbers], [], unknown_indices)
        return [look_up_effect(group, table, mean_row) for group, table in self.effect_tables]

    def compute_mean_score(self) -> Value:
        """Return the training mean of the linear predictor, without offsets."""
        terms = zip(self.dense_coefficients, self._encoder.centres, strict=True)
        dense_mean = sum((coefficient * centre for coefficient, centre in terms), 0.0)
        text_mean = sum(
            map(_compute_mean_text_effect, self._encoder.texts, self.text_coefficients, strict=True)
        )
        return self.intercept + dense_mean + sum(self.list_mean_effects()) + text_mean


def _compute_mean_text_effect(text: TextVariable, coefficients: Floats) -> Floats:
    """Return the training mean of the effect of `text`, for `coefficients` (..., terms): shape (..., 1)."""
    mean_effect: Floats = (coefficients * text.mean_array).sum(axis=-1, keepdims=True)
    return mean_effect


def _stabilize_components(
    components: Iterator[ScoreComponent], groups: Sequence[StabilizedGroup]
) -> Iterator[ScoreComponent]:
    """Yield the (columns, contribution) `components`, redistributed within each of the collinear `groups`.

    The sum of the contributions is unchanged. `StabilizedGroup` has the formula.
    """
    contribution_by_member: dict[tuple[str, ...], Value] = {
        tuple(member): 0.0 for group in groups for member in group.members
    }
    for column_names, component in components:
        if column_names in contribution_by_member:
            contribution_by_member[column_names] = contribution_by_member[column_names] + component
        else:
            yield column_names, component
    for group in groups:
        member_contributions = [
            np.atleast_2d(contribution_by_member[tuple(member)])[group.output] for member in group.members
        ]
        remainder = sum(
            (1 - retained_fraction) * contribution
            for retained_fraction, contribution in zip(group.retained, member_contributions, strict=True)
        )
        for contribution, retained_fraction, remainder_fraction in zip(
            member_contributions, group.retained, group.shares, strict=True
        ):
            contribution[:] = retained_fraction * contribution + remainder_fraction * remainder
    yield from contribution_by_member.items()


def look_up_effect(group: TermGroup, table: Floats, values: VariableValues) -> Value:
    """Return the contribution of the categorical term `group` to the score of each row in `values`.

    It is the entry of `table` for the row's levels, times the numeric variable if `group` interacts with one.
    """
    level_index = group.compute_slot(values)
    effect = table.item(level_index) if type(level_index) is int else table.take(level_index, axis=-1)
    return effect if group.number_index is None else effect * values.numbers[group.number_index]


def _build_effect_table(group: TermGroup, theta: Floats, proportions: Sequence[Sequence[float]]) -> Floats:
    """Return the coefficient of each combination of the levels of `group`: shape (outputs, combinations).

    `theta` has the group's coefficients, shape (terms, outputs). An unknown level gets the mean effect of the
    known levels, weighted by their training `proportions`.
    """
    table = np.concatenate([theta, np.zeros((1, theta.shape[1]))])[group.term_by_slot]  # NO_TERM is -1
    for axis, weights in enumerate(proportions):
        effects_by_level = np.moveaxis(table, axis, -1)
        effects_by_level[..., -1] = (effects_by_level[..., :-1] * weights).sum(axis=-1)
    return np.ascontiguousarray(table.reshape(-1, theta.shape[1]).T)
