"""The design matrix and the row containers that solvers and trees consume."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import ALL_ROWS, Floats, Integers, Mask, RowSelector
from engine.data.table import Table

NO_TERM = -1

# Validation assigns each row a fold id. A training or test set is a tuple of fold ids.
FoldIds = tuple[int, ...]


@dataclass(frozen=True)
class CodedTerms:
    """`width` terms of which at most one is non-zero per row, stored as codes, not one-hot columns."""

    codes: NDArray[np.int32]  # the row's term index, or NO_TERM (a reference level; for a tree, missing)
    width: int
    values: Floats | None = None  # the term's value in a number × category interaction; None means 1

    def take_rows(self, row_selector: RowSelector) -> CodedTerms:
        """Return the terms of the rows that `row_selector` (indices, a mask or a slice) selects."""
        return CodedTerms(
            self.codes[row_selector], self.width, None if self.values is None else self.values[row_selector]
        )


@dataclass(frozen=True)
class SparseTerms:
    """`width` terms of which few are non-zero per row, such as words, in compressed sparse row form."""

    row_starts: Integers  # each row's first entry, then the number of entries
    term_indices: NDArray[np.uint16]  # one per entry
    values: Floats  # one per entry
    width: int

    @classmethod
    def from_chunks(cls, chunks: Sequence[SparseTerms]) -> SparseTerms:
        """Concatenate one or more `chunks` by row."""
        if len(chunks) == 1:
            return chunks[0]
        row_starts = np.cumsum(np.concatenate([[0], *(np.diff(chunk.row_starts) for chunk in chunks)]))
        return cls(
            row_starts,
            concatenate_field(chunks, "term_indices"),
            concatenate_field(chunks, "values"),
            chunks[0].width,
        )

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.row_starts) - 1

    def take_rows(self, row_selector: RowSelector) -> SparseTerms:
        """Return the terms of the rows that `row_selector` selects.

        For a contiguous slice, the result's entry arrays are views, not copies.
        """
        if (
            isinstance(row_selector, slice)
            and (row_range := range(self.row_count)[row_selector])
            and row_range.step == 1
        ):
            row_starts = self.row_starts[row_range.start : row_range.stop + 1]
            entry_slice = slice(row_starts[0], row_starts[-1])
            return SparseTerms(
                row_starts - row_starts[0],
                self.term_indices[entry_slice],
                self.values[entry_slice],
                self.width,
            )
        entry_counts = np.diff(self.row_starts)[row_selector]
        row_starts = np.append(0, np.cumsum(entry_counts))
        entry_indices = np.repeat(self.row_starts[:-1][row_selector] - row_starts[:-1], entry_counts)
        entry_indices += np.arange(len(entry_indices))
        return SparseTerms(
            row_starts, self.term_indices[entry_indices], self.values[entry_indices], self.width
        )

    def compute_entry_rows(self) -> Integers:
        """Return the row index of each stored entry of this sparse matrix."""
        return np.repeat(np.arange(self.row_count), np.diff(self.row_starts))

    def compute_scores(self, coefficients: Floats) -> Floats:
        """Return each row's dot product with `coefficients` of shape (..., width), with shape (..., rows).

        Entries are added in order, so a row's rounding is independent of the other rows.
        """
        entry_row_indices = self.compute_entry_rows()
        scores = [
            np.bincount(entry_row_indices, vector[self.term_indices] * self.values, self.row_count)
            for vector in coefficients.reshape(-1, self.width)
        ]
        return np.array(scores, np.float64).reshape(*coefficients.shape[:-1], self.row_count)


@dataclass(frozen=True)
class DesignMatrix:
    """φ(x) without the intercept: the dense terms, then each coded group's terms, then each sparse block's.

    Every array is contiguous and treated as read-only. An untransformed dense term shares the table's
    array, so encoding a numeric table copies nothing.
    """

    row_count: int
    dense: Sequence[Floats]
    coded: Sequence[CodedTerms] = ()
    sparse: Sequence[SparseTerms] = ()

    @property
    def width(self) -> int:
        """The total number of terms."""
        return (
            len(self.dense)
            + sum(group.width for group in self.coded)
            + sum(terms.width for terms in self.sparse)
        )

    def take_rows(self, row_selector: RowSelector) -> DesignMatrix:
        """Return the design matrix of the rows that `row_selector` (indices, a mask or a slice) selects."""
        row_count = len(np.broadcast_to(False, self.row_count)[row_selector])
        return DesignMatrix(
            row_count,
            [term[row_selector] for term in self.dense],
            [group.take_rows(row_selector) for group in self.coded],
            [block.take_rows(row_selector) for block in self.sparse],
        )


@dataclass(frozen=True)
class TermMetadata:
    """The description of each term that is known before fitting, in design matrix order."""

    names: Sequence[str]
    columns: Sequence[tuple[str, ...]]  # the features that each term depends on
    is_scaled: Mask  # False for 0/1 indicators, which `standardize` skips
    centres: Floats  # approximate means (0 for coded terms), subtracted to avoid cancellation
    display_order: Integers  # term indices; of two aliased terms, the later in this order is dropped
    sparse_count: int = 0  # the number of trailing terms that are stored as `SparseTerms`
    sparse_entries_per_row: float = 0.0

    def __len__(self) -> int:
        """Return the number of terms, excluding the intercept."""
        return len(self.names)

    @property
    def values_per_row(self) -> int:
        """The approximate number of values stored per row of the design matrix.

        There is one for each scaled (numeric) term, each categorical variable and each sparse entry.
        """
        categories = {
            columns for columns, is_scaled in zip(self.columns, self.is_scaled, strict=True) if not is_scaled
        }
        return int(self.is_scaled.sum()) + len(categories) + round(self.sparse_entries_per_row)


@dataclass(frozen=True)
class TrainingRows:
    """One shard's filtered rows, with derived columns. Every row has a target and a positive weight."""

    table: Table
    target: Floats  # regression: as observed; binary: 1 for the positive class; multiclass: the class index
    weights: Floats | None
    offset: Floats | None
    fold_id: NDArray[np.int8]


@dataclass(frozen=True)
class EncodedBlock:
    """`TrainingRows` with the table encoded as a design matrix."""

    design: DesignMatrix
    target: Floats  # on the fitted scale, after `target_transform`
    weights: Floats | None
    offset: Floats | None
    fold_id: NDArray[np.int8]
    variant_designs: Sequence[DesignMatrix] = ()  # one for each of `FitResult.variant_encoders`

    @classmethod
    def from_blocks(cls, blocks: Sequence[EncodedBlock]) -> EncodedBlock:
        """Concatenate `blocks` by row into one block."""
        designs = [block.design for block in blocks]
        # One large allocation gets huge pages, so it is much faster to fill than many small ones.
        dense_terms = np.empty((len(designs[0].dense), sum(design.row_count for design in designs)))
        for term, *chunks in zip(dense_terms, *(design.dense for design in designs), strict=True):
            np.concatenate(chunks, out=term)
        coded_groups = [
            CodedTerms(
                concatenate_field(chunks, "codes"), chunks[0].width, concatenate_field(chunks, "values")
            )
            for chunks in zip(*(design.coded for design in designs), strict=True)
        ]
        sparse_groups = [
            SparseTerms.from_chunks(chunks)
            for chunks in zip(*(design.sparse for design in designs), strict=True)
        ]
        row_arrays = (
            concatenate_field(blocks, field) for field in ("target", "weights", "offset", "fold_id")
        )
        return cls(
            DesignMatrix(dense_terms.shape[1], list(dense_terms), coded_groups, sparse_groups), *row_arrays
        )

    def get_fold_mask(self, fold_ids: FoldIds) -> Mask:
        """Return a mask of the rows whose fold id is in `fold_ids`."""
        is_selected = np.zeros(np.iinfo(np.int8).max + 1, dtype=np.bool_)
        is_selected[list(fold_ids)] = True
        return is_selected.take(self.fold_id)

    def mask_weights(self, row_mask: Mask, row_slice: slice = ALL_ROWS) -> Floats:
        """Return the row weights in `row_slice`, with 0 where `row_mask`, shape (..., rows), is False.

        If the block has no weights, each row has weight 1.
        """
        return row_mask.astype(np.float64) if self.weights is None else row_mask * self.weights[row_slice]

    def take_rows(self, row_selector: RowSelector) -> EncodedBlock:
        """Return a block of the rows that `row_selector` (indices, a mask or a slice) selects."""
        weights = None if self.weights is None else self.weights[row_selector]
        offset = None if self.offset is None else self.offset[row_selector]
        variant_designs = [design.take_rows(row_selector) for design in self.variant_designs]
        return EncodedBlock(
            self.design.take_rows(row_selector),
            self.target[row_selector],
            weights,
            offset,
            self.fold_id[row_selector],
            variant_designs,
        )


def concatenate_field(objects: Sequence[object], field_name: str) -> Any:
    """Concatenate the array attribute `field_name` of `objects`. Return None if the attribute is None."""
    arrays = [getattr(instance, field_name) for instance in objects]
    return None if arrays[0] is None else np.concatenate(arrays)
