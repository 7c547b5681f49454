"""Feature importances of a linear fit, with the contributions of nearly collinear features stabilised.

Nearly collinear features can get large contributions of opposite sign, which cancel in the score. The
contributions of such a group are recomputed as in principal components regression: each member retains its
projection on the group's high-variance directions, and the remainder is divided among the members. Their sum,
θ and the predictions are unchanged.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import NO_TERM, DesignMatrix, TermMetadata
from engine.estimators.linear.estimator import StabilizedGroup
from engine.solvers.rank import invert_from_cholesky, try_cholesky

Columns = tuple[str, ...]

# A feature is nearly collinear from this variance inflation factor, and a direction from its reciprocal.
MIN_VIF = 20.0
# Only the largest contributions are compared, since the cost is quadratic in their count.
_MAX_COMPARED_CONTRIBUTIONS = 200
# A group is stabilised if that divides the sum of its contributions' SDs by at least this factor.
_MIN_CANCELLATION = 1.5
# Two nearly collinear features are in one group from this partial correlation, or from this correlation.
_MIN_PARTIAL_CORRELATION, _MIN_CORRELATION = 0.3, 0.9
_MIN_EIGENVALUE = 1e-15  # smaller eigenvalues of a correlation matrix are rounding error


@dataclass(frozen=True)
class CollinearGroup:
    """Features or interactions whose contributions to one output's score are nearly collinear."""

    vifs: dict[Columns, float]
    is_cancelling: bool


@dataclass(frozen=True)
class ContributionAnalysis:
    """The importances of a fit's features, its nearly collinear groups, and those that were stabilised."""

    importances: dict[str, float]
    collinear_groups: list[CollinearGroup]
    stabilized_groups: list[StabilizedGroup]


def analyze_contributions(
    terms: TermMetadata, theta: Floats, sample: DesignMatrix, should_stabilize: bool
) -> ContributionAnalysis:
    """Return a linear fit's feature importances and nearly collinear groups, over the rows of `sample`.

    `theta` has shape (1 + `terms`, outputs). A feature's importance is the standard deviation of its
    contribution, as a norm over the outputs. An interaction is divided equally among its features. With
    `should_stabilize`, mutually cancelling contributions within a group are redistributed first.
    """
    used_term_indices = np.flatnonzero(theta[1:].any(axis=1)).tolist()
    components = list(dict.fromkeys(terms.columns[term_index] for term_index in used_term_indices))
    if not components:
        return ContributionAnalysis({}, [], [])
    features = list(dict.fromkeys(name for column_names in components for name in column_names))
    membership = _build_membership_matrix(features, components) if max(map(len, components)) > 1 else None
    contribution_stds, collinear_groups, stabilized_groups = np.zeros(len(features)), [], []
    for output_index, coefficients in enumerate(theta[1:].T):
        contributions = _compute_centred_contributions(terms, coefficients, sample, components)
        for member_indices, vifs in _find_collinear_groups(contributions):
            member_columns, original_contributions = (
                [components[index] for index in member_indices],
                contributions[member_indices],
            )
            retained_fractions, remainder_fractions = _compute_redistribution_fractions(
                original_contributions
            )
            stabilized_contributions = retained_fractions[:, None] * original_contributions + np.outer(
                remainder_fractions, (1 - retained_fractions) @ original_contributions
            )
            is_cancelling = (
                _compute_rms(original_contributions).sum()
                >= _MIN_CANCELLATION * _compute_rms(stabilized_contributions).sum()
            )
            collinear_groups.append(
                CollinearGroup(dict(zip(member_columns, vifs.tolist(), strict=True)), bool(is_cancelling))
            )
            if is_cancelling and should_stabilize:
                contributions[member_indices] = stabilized_contributions
                stabilized_groups.append(
                    StabilizedGroup(
                        output=output_index,
                        members=[list(column_names) for column_names in member_columns],
                        retained=retained_fractions.tolist(),
                        shares=remainder_fractions.tolist(),
                    )
                )
        feature_contributions = contributions if membership is None else membership @ contributions
        contribution_stds = np.hypot(contribution_stds, _compute_rms(feature_contributions))
    importances = dict(zip(features, contribution_stds.tolist(), strict=True))
    return ContributionAnalysis(importances, collinear_groups, stabilized_groups)


def _build_membership_matrix(features: list[str], components: list[Columns]) -> sparse.csr_array:
    """Return the matrix that divides each of `components` equally among its `features`.

    A component is the tuple of columns of a main effect or interaction. The shape is (features, components).
    """
    index_by_feature = {name: index for index, name in enumerate(features)}
    entries = [
        (1 / len(column_names), index_by_feature[name], index)
        for index, column_names in enumerate(components)
        for name in column_names
    ]
    fractions, feature_indices, component_indices = zip(*entries, strict=True)
    return sparse.csr_array((fractions, (feature_indices, component_indices)))


def _compute_centred_contributions(
    terms: TermMetadata, coefficients: Floats, sample: DesignMatrix, components: list[Columns]
) -> Floats:
    """Return each component's mean-centred contribution to the scores of `sample`: (components, rows).

    A component is a tuple of columns. Its contribution is the sum of `coefficients` times values, over the
    `terms` that use exactly those columns.
    """
    used_term_indices = np.flatnonzero(coefficients[: len(sample.dense)]).tolist()
    group_starts = np.cumsum([len(sample.dense), *(group.width for group in sample.coded)])[:-1].tolist()
    used_groups = [
        (group_start, group)
        for group_start, group in zip(group_starts, sample.coded, strict=True)
        if coefficients[group_start : group_start + group.width].any()
    ]
    sparse_starts = np.cumsum([len(terms) - terms.sparse_count, *(block.width for block in sample.sparse)])
    sparse_contributions = {
        group_start: block.compute_scores(coefficients[group_start : group_start + block.width])
        for group_start, block in zip(sparse_starts[:-1].tolist(), sample.sparse, strict=True)
        if coefficients[group_start : group_start + block.width].any()
    }
    first_term_indices = [
        *used_term_indices,
        *(group_start for group_start, _ in used_groups),
        *sparse_contributions,
    ]
    contributions = np.empty((len(first_term_indices), sample.row_count))
    for index, scores in enumerate(sparse_contributions.values(), len(used_term_indices) + len(used_groups)):
        contributions[index] = scores
    if used_term_indices:
        dense_contributions = contributions[: len(used_term_indices)]
        np.concatenate(
            [sample.dense[term_index] for term_index in used_term_indices], out=dense_contributions.ravel()
        )
        dense_contributions *= coefficients[used_term_indices, None]
    for index, (group_start, group) in enumerate(used_groups, len(used_term_indices)):
        contributions[index] = np.where(group.codes == NO_TERM, 0, coefficients[group_start + group.codes])
        contributions[index] *= 1 if group.values is None else group.values
    row_columns = [terms.columns[term_index] for term_index in first_term_indices]
    if row_columns != components:  # usually each component is one term or group, which saves a copy
        index_by_columns = {column_names: index for index, column_names in enumerate(components)}
        indices = np.array([index_by_columns[column_names] for column_names in row_columns], np.intp)
        summation = sparse.csr_array(
            (np.ones(len(indices)), (indices, np.arange(len(indices)))), shape=(len(components), len(indices))
        )
        contributions = summation @ contributions
    contributions -= contributions.mean(axis=1, keepdims=True)
    return contributions


def _find_collinear_groups(contributions: Floats) -> Iterator[tuple[Integers, Floats]]:
    """Yield the indices and variance inflation factors (VIFs) of each nearly collinear group.

    `contributions` has shape (components, rows). A VIF is 1 / (1 − R²) for the regression of one component on
    all others, so for features with one term each it is the standard VIF.
    """
    contribution_stds = _compute_rms(contributions)
    # With under two rows per contribution, sampling noise alone would cause collinearity.
    max_compared_count = min(_MAX_COMPARED_CONTRIBUTIONS, contributions.shape[1] // 2)
    compared_indices = np.sort(np.argsort(-contribution_stds, kind="stable")[:max_compared_count])
    compared_indices = compared_indices[
        (contribution_stds[compared_indices] > 0) & np.isfinite(contribution_stds[compared_indices])
    ]
    if len(compared_indices) < 2:
        return
    correlations = _compute_correlations(
        contributions if len(compared_indices) == len(contributions) else contributions[compared_indices]
    )
    if (cholesky_factor := try_cholesky(correlations)) is not None:
        precision = invert_from_cholesky(cholesky_factor)
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(correlations)
        precision = eigenvectors / np.maximum(eigenvalues, _MIN_EIGENVALUE) @ eigenvectors.T
    vifs = precision.diagonal()
    if vifs.max() < MIN_VIF:
        return
    is_inflated = vifs >= MIN_VIF
    partial_correlations = np.abs(precision) / np.sqrt(np.outer(vifs, vifs))
    # An inflated feature may be the sum of many others, none of which is inflated itself.
    is_linked = (partial_correlations >= _MIN_PARTIAL_CORRELATION) | (
        np.abs(correlations) >= _MIN_CORRELATION
    )
    _, labels = connected_components(is_linked & is_inflated, directed=False)
    for label in np.unique(labels[is_inflated]):
        if len(member_indices := np.flatnonzero(labels == label)) > 1:
            yield compared_indices[member_indices], vifs[member_indices]


def _compute_redistribution_fractions(contributions: Floats) -> tuple[Floats, Floats]:
    """Return the fractions that redistribute a collinear group's centred `contributions`, (members, rows).

    The first array has the fraction of its contribution that each member retains, after removing the
    low-variance principal components. The second has each member's fraction of the removed total.
    """
    contribution_stds = _compute_rms(contributions)
    eigenvalues, eigenvectors = np.linalg.eigh(_compute_correlations(contributions))
    low_variance_directions = eigenvectors[:, : max(np.count_nonzero(eigenvalues <= 1 / MIN_VIF), 1)]
    loadings = np.vecdot(low_variance_directions, low_variance_directions)
    return 1 - low_variance_directions @ (
        contribution_stds @ low_variance_directions
    ) / contribution_stds, loadings / loadings.sum()


def _compute_correlations(centred_values: Floats) -> Floats:
    """Return the correlation matrix of the rows of `centred_values`. No row may be all zeros."""
    products = centred_values @ centred_values.T
    norms = np.sqrt(products.diagonal())
    correlations: Floats = products / norms / norms[:, None]
    return correlations


def _compute_rms(values: Floats) -> Floats:
    """Return the root mean square of each row of `values`."""
    rms: Floats = np.sqrt(np.vecdot(values, values) / values.shape[1])
    return rms
