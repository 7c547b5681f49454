"""The rows of one fit as positions on its axes: cached, or for a large table located again in each pass."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from engine.core.arrays import ALL_ROWS, Floats
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.shards import Shards, sum_shards
from engine.estimators.additive.axes import locate_rows
from engine.estimators.additive.document import Axis
from engine.estimators.additive.hessian_sample import choose_sample_size
from engine.estimators.additive.passes import CellLayout, LocatedRows, sum_cell_weights
from engine.glm.family import Family

# With pairs, the positions are 1.5 times the size of the table. Uncached, a pass is 3 times slower.
_MAX_CACHED_BYTES = 128 << 20
_POSITION_BYTES, _ROLE_BYTES_PER_ROW = 4, 24  # the roles are the target, weight and offset


@dataclass(frozen=True)
class _UnlocatedRows:
    """The rows of `block` that are in `fold_ids`, numbered from `first_row_index`."""

    axes: Sequence[Axis]
    fold_ids: FoldIds
    block: EncodedBlock
    first_row_index: int

    def locate_on_axes(self, axis_indices: Collection[int]) -> LocatedRows:
        """Return the rows' targets, weights and offsets, and their fractional node indices on each axis.

        Only the axes in `axis_indices` are computed. The positions on the others are 0. Rows outside
        `fold_ids` are omitted.
        """
        block, mask = self.block, self.block.get_fold_mask(self.fold_ids)
        row_selector = ALL_ROWS if mask.all() else np.flatnonzero(mask)
        return LocatedRows(
            locate_rows(self.axes, block.design, row_selector, np.float32, axis_indices),
            block.target[row_selector],
            None if block.weights is None else block.weights[row_selector],
            None if block.offset is None else block.offset[row_selector],
            self.first_row_index,
        )


@dataclass(frozen=True)
class TrainingSet:
    """The rows of one fit, and its family."""

    shards: Shards[LocatedRows] | Shards[_UnlocatedRows]
    row_count: int
    node_counts: Sequence[int]  # by axis
    masses: Sequence[Floats]  # by axis: its nodes' fractions of the training weight
    family: Family

    @classmethod
    def from_blocks(
        cls,
        blocks: Shards[EncodedBlock],
        fold_ids: FoldIds,
        shard_bounds: Sequence[int],
        axes: Sequence[Axis],
        family: Family,
    ) -> TrainingSet:
        """Build the training set of the rows of `blocks` in `fold_ids`, for a fit of `family` on `axes`.

        `shard_bounds` has each shard's first index among those rows, followed by the row count. The rows'
        positions on the axes are cached if they need at most `_MAX_CACHED_BYTES`.
        """
        *shard_starts, row_count = shard_bounds
        axis_indices, node_counts = range(len(axes)), [axis.node_count for axis in axes]
        shards: Shards[Any] = blocks.derive_shards(partial(_UnlocatedRows, axes, fold_ids), shard_starts)
        if (
            cache_bytes := row_count * (_POSITION_BYTES * len(axes) + _ROLE_BYTES_PER_ROW)
        ) <= _MAX_CACHED_BYTES:
            shards = shards.copy_with_added_bytes(cache_bytes).derive_shards(
                partial(_UnlocatedRows.locate_on_axes, axis_indices=axis_indices)
            )
        layout = CellLayout.from_axes([[index] for index in axis_indices], node_counts)
        weights = sum_shards(
            shards, partial(_call_with_located_rows, partial(sum_cell_weights, layout), axis_indices)
        )
        masses = [weights[cells] / weights[cells].sum() for cells in layout.slices]
        return cls(shards, row_count, node_counts, masses, family)

    @property
    def hessian_row_count(self) -> int:
        """The expected number of rows from which the dense block of the Hessian is computed."""
        return choose_sample_size(self.row_count, len(self.node_counts))

    @property
    def is_hessian_sampled(self) -> bool:
        """Whether the dense block of the Hessian is estimated from a sample of the rows."""
        return self.hessian_row_count < self.row_count

    def map_rows[Result](
        self, function: Callable[[LocatedRows], Result], axis_indices: Collection[int]
    ) -> Iterator[Result]:
        """Yield the result of `function` for each shard's `LocatedRows`, in shard order.

        `axis_indices` must include every axis whose positions `function` reads.
        """
        return self.shards.map_shards(partial(_call_with_located_rows, function, axis_indices))

    def sum_rows[Result](
        self, function: Callable[[LocatedRows], Result], axis_indices: Collection[int]
    ) -> Result:
        """Return the sum over the shards of `function`, called with each shard's `LocatedRows`.

        `axis_indices` must include every axis whose positions `function` reads.
        """
        shards: Shards[Any] = self.shards
        return sum_shards(shards, partial(_call_with_located_rows, function, axis_indices))


def _call_with_located_rows[Result](
    function: Callable[[LocatedRows], Result],
    axis_indices: Collection[int],
    rows: LocatedRows | _UnlocatedRows,
) -> Result:
    """Call `function` with `rows`, first computing their positions on `axis_indices` unless cached."""
    return function(rows if isinstance(rows, LocatedRows) else rows.locate_on_axes(axis_indices))
