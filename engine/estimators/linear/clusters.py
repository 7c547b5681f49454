"""The choice of a linear model's `covariance`, and each row's cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from engine.core.arrays import Integers
from engine.core.errors import EngineError
from engine.data.design_matrix import TrainingRows
from engine.data.shards import require_memory
from engine.data.table import Column, concatenate_columns
from engine.preprocessing.context import TrainingContext, split_by_shard
from engine.preprocessing.folds import rank_keys
from engine.solvers.newton.solver import MAX_UNPENALISED_PARAMETERS
from engine.spec.linear import Covariance, LinearSpec
from engine.spec.results import Diagnostic

# With fewer clusters, clustered errors are biased low and vary too much to be the default.
MIN_DEFAULT_CLUSTERS = 40
_BYTES_PER_ROW = 40  # the column, its sorted copy and the ids


@dataclass(frozen=True)
class Clusters:
    """Each row's cluster, as an id below `count`. The ids of rows outside the final fit are arbitrary."""

    ids_by_shard: Sequence[Integers]
    count: int


@dataclass(frozen=True)
class CovarianceChoice:
    """The covariance estimator of an unpenalised fit, with its clusters if its kind is `cluster`."""

    covariance: Covariance
    clusters: Clusters | None = None
    diagnostics: Sequence[Diagnostic] = ()


def choose_covariance(context: TrainingContext, model: LinearSpec, parameter_count: int) -> CovarianceChoice:
    """Choose the estimator of the coefficients' covariance, and read the cluster ids if it needs them.

    It is `model.covariance` if set. The default clusters by the validation group of `context` if there are
    `MIN_DEFAULT_CLUSTERS` groups, and is otherwise classical. Raise `EngineError` if a robust covariance is
    requested with `parameter_count` above `MAX_UNPENALISED_PARAMETERS`, or with one cluster.
    """
    covariance, group_column = model.covariance, getattr(context.spec.validation, "group", None)
    is_too_large = parameter_count > MAX_UNPENALISED_PARAMETERS
    if covariance and covariance.kind != "classical":
        if is_too_large:
            raise EngineError(
                "too_many_terms",
                f"The model has {parameter_count:,} coefficients, but `covariance.kind: {covariance.kind}` "
                f"is limited to {MAX_UNPENALISED_PARAMETERS:,}. Use `classical`, or fewer terms.",
            )
        if covariance.kind != "cluster":
            return CovarianceChoice(covariance)
        column = covariance.column or group_column or ""
        return _build_cluster_choice(column, _read_clusters(context, column))
    classical_covariance = Covariance(kind="classical")
    if not (group_column and context.spec.cluster_by_group):
        return CovarianceChoice(classical_covariance)
    clusters = _read_clusters(context, group_column)
    if clusters.count < MIN_DEFAULT_CLUSTERS:
        reason = (
            f"its {clusters.count:,} groups are fewer than the {MIN_DEFAULT_CLUSTERS} that clustering needs"
        )
    elif is_too_large:
        reason = f"clustering is limited to {MAX_UNPENALISED_PARAMETERS:,} coefficients"
    else:
        return (
            CovarianceChoice(classical_covariance)
            if covariance
            else _build_cluster_choice(group_column, clusters)
        )
    message = (
        f"The standard errors are not clustered by {group_column!r}, because {reason}. They assume "
        "independent rows, so they are too small if the rows of a group are correlated."
    )
    diagnostic = Diagnostic(
        code="errors_not_clustered", severity="warning", message=message, columns=[group_column]
    )
    return CovarianceChoice(classical_covariance, diagnostics=[diagnostic])


def _build_cluster_choice(column: str, clusters: Clusters) -> CovarianceChoice:
    """Return the cluster-robust `CovarianceChoice` for `column`, with a warning if it has few `clusters`.

    Raise `too_few_rows` if `column` has only one value in the training rows.
    """
    diagnostics = []
    if clusters.count < 2:
        raise EngineError(
            "too_few_rows",
            f"`covariance.column` {column!r} has one value in the training rows, but clustering needs at "
            "least 2. Choose another column, or `covariance.kind: hc1`.",
        )
    if clusters.count < MIN_DEFAULT_CLUSTERS:
        message = (
            f"{column!r} has {clusters.count:,} clusters. With fewer than {MIN_DEFAULT_CLUSTERS}, clustered "
            "standard errors tend to be too small."
        )
        diagnostics = [Diagnostic(code="few_clusters", severity="warning", message=message, columns=[column])]
    return CovarianceChoice(Covariance(kind="cluster", column=column), clusters, diagnostics)


def _read_clusters(context: TrainingContext, column: str) -> Clusters:
    """Return the rows' cluster ids by shard: one id per distinct value of `column`.

    Only the training rows of the stored model in `context` are counted. Raise `EngineError` if reading the
    column would exceed the memory limit.
    """
    summary = context.row_summary
    keys = summary.fold_keys if column == getattr(context.spec.validation, "group", None) else None
    if keys is None:
        operation, hint = f"Clustering by {column!r}", "`covariance.kind: hc1`"
        require_memory(context.rows, summary.row_count * _BYTES_PER_ROW, operation, hint)
        keys = concatenate_columns(list(context.target_rows.map_shards(partial(_get_cluster_column, column))))
    is_training_row = np.isin(context.fold_assignment.fold_id, context.final_fit_fold_ids)
    cluster_ids, cluster_count = rank_keys(keys, is_training_row)
    return Clusters(split_by_shard(cluster_ids, summary.shard_sizes), cluster_count)


def _get_cluster_column(name: str, rows: TrainingRows) -> Column:
    """Return the column `name` of one shard's `rows`, without unused levels."""
    return rows.table[name].drop_unused_levels()
