"""One shard's rows with the operator and caches that Newton's method reuses between data passes.

θ is flat here: output-major, over the columns of a `DesignOperator`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from engine.core.arrays import ALL_ROWS, Floats, Integers, Mask
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.glm.family import Family
from engine.solvers.design_operator import DesignOperator

_MAX_CHUNK_VALUES = 1 << 17  # scores per chunk, so that the loss's temporaries fit in the per-core cache
_MAX_CACHED_MASKS = 12  # per shard, at one byte per row each


class HessianCacheKey:
    """Cache key for the per-row curvatures shared by all Hessian-vector products at one θ."""


CurvatureOperator = Callable[[Floats], Floats]
OperatorsByChunk = dict[int, CurvatureOperator]  # keyed by each chunk's first row


@dataclass(frozen=True)
class PreparedShard:
    """An encoded block with its centred design operator and its per-fit caches."""

    block: EncodedBlock
    matrix: DesignOperator
    family: Family
    is_only_shard: bool  # if so, work within the shard is divided among threads
    max_cache_entries: int  # the limit on the keys in `operator_cache`
    operator_cache: WeakKeyDictionary[HessianCacheKey, OperatorsByChunk] = field(
        default_factory=WeakKeyDictionary
    )
    _row_masks: dict[FoldIds, Mask | None] = field(default_factory=dict)

    @classmethod
    def from_block(
        cls,
        centres: Floats,
        family: Family,
        block: EncodedBlock,
        is_only_shard: bool = False,
        max_cache_entries: int = 0,
    ) -> PreparedShard:
        """Return a shard for `block` and `family`, with the dense terms centred at `centres`.

        `is_only_shard` enables threads within the shard. `max_cache_entries` limits the number of θ values
        whose per-row curvatures are cached.
        """
        return cls(block, DesignOperator(block.design, centres), family, is_only_shard, max_cache_entries)

    def compute_scores(
        self, thetas: Floats, row_selector: slice | Integers = slice(None), is_exact: bool = True
    ) -> Floats:
        """Return Xθ + offset for each flat θ in `thetas`: shape (thetas, rows) or (thetas, rows, classes).

        `row_selector` selects the rows of the design X. Unless `is_exact`, sparse terms are multiplied in
        float32.
        """
        scores = self.matrix.compute_scores(
            thetas.reshape(-1, self.matrix.column_count), row_selector, is_exact
        )
        if self.block.offset is not None:
            scores += self.block.offset[row_selector]
        return self.reshape_scores(scores, len(thetas))

    def reshape_scores(self, scores: Floats, theta_count: int) -> Floats:
        """Reshape multinomial `scores` from (`theta_count`·classes, rows) to (`theta_count`, rows, classes).

        For any other family, return `scores` unchanged.
        """
        return (
            scores.reshape(theta_count, len(scores) // theta_count, -1).swapaxes(1, 2)
            if self.family.has_score_per_class
            else scores
        )

    def multiply_by_transpose(
        self, derivatives: Floats, weights: Floats | None, row_slice: slice, is_exact: bool = True
    ) -> Floats:
        """Return Xᵀ(`weights`·`derivatives`), shape (thetas, parameters), for the design X at `row_slice`.

        `derivatives` has shape (thetas, rows) or (thetas, rows, classes), and is multiplied by `weights` in
        place. Unless `is_exact`, sparse terms are multiplied in float32.
        """
        derivatives = derivatives.swapaxes(1, 2) if self.family.has_score_per_class else derivatives[:, None]
        if weights is not None:
            derivatives *= weights[:, None]
        return self.matrix.multiply_by_transpose(
            derivatives.reshape(-1, derivatives.shape[-1]), row_slice, is_exact
        ).reshape(len(derivatives), -1)

    def get_row_mask(self, fold_ids: FoldIds) -> Mask | None:
        """Return the cached mask of the rows in `fold_ids`, or None if that is every row."""
        if fold_ids in self._row_masks:
            return self._row_masks[fold_ids]
        is_in_folds = self.block.get_fold_mask(fold_ids)
        row_mask = None if is_in_folds.all() else is_in_folds
        if len(self._row_masks) < _MAX_CACHED_MASKS:
            self._row_masks[fold_ids] = row_mask
        return row_mask

    def compute_weights(self, training_sets: Sequence[FoldIds], row_slice: slice = ALL_ROWS) -> Floats | None:
        """Return the row weights of each training set, 0 outside it, or None if all weights are 1.

        The shape is (sets, rows), or (1, rows) when one row of weights applies to all sets.
        """
        masks = [
            self.get_row_mask(fold_ids)
            for fold_ids in (training_sets if len(set(training_sets)) > 1 else training_sets[:1])
        ]
        if all(mask is None for mask in masks):
            return None if self.block.weights is None else self.block.weights[None, row_slice]
        row_masks = np.empty((len(masks), len(self.block.fold_id[row_slice])), np.bool_)
        for row_mask, mask in zip(row_masks, masks, strict=True):
            row_mask[:] = True if mask is None else mask[row_slice]
        return self.block.mask_weights(row_masks, row_slice)

    def get_cached_operators(self, cache_key: HessianCacheKey) -> OperatorsByChunk:
        """Return the per-chunk curvature operators that are cached under `cache_key`.

        If the key is new and the cache is full, return an empty dict that is not stored.
        """
        if len(self.operator_cache) < self.max_cache_entries:
            self.operator_cache.setdefault(cache_key, {})
        return self.operator_cache.get(cache_key, {})

    def count_vectors(self, thetas: Floats) -> int:
        """Return the number of coefficient vectors in `thetas`: one per θ and output."""
        return thetas.size // self.matrix.column_count

    def iter_chunks(self, vector_count: int) -> Iterator[slice]:
        """Iterate over row slices small enough that `vector_count` scores per row fit in the CPU cache.

        A design with sparse terms has a single slice of all rows.
        """
        if self.block.design.sparse:  # each chunk copies every coefficient, which would evict the scores
            return iter([slice(0, self.block.design.row_count)])
        chunk_row_count = min(
            max(_MAX_CHUNK_VALUES // vector_count, 384), next(self.matrix.iter_row_chunks(vector_count)).stop
        )
        return (
            slice(start_index, start_index + chunk_row_count)
            for start_index in range(0, self.block.design.row_count, chunk_row_count)
        )

    @cached_property
    def halves(self) -> list[PreparedShard]:
        """The first and second half of the rows as separate shards, for two threads."""
        middle_index = self.block.design.row_count // 2
        blocks = [
            self.block.take_rows(row_slice) for row_slice in (slice(middle_index), slice(middle_index, None))
        ]
        return [
            PreparedShard.from_block(
                self.matrix.centres, self.family, block, max_cache_entries=self.max_cache_entries
            )
            for block in blocks
        ]
