"""Dictionary encoding of a request's column, so that each distinct cell is parsed once."""

import struct
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np
import polars as pl

from engine.core.arrays import Integers

_TEXT_TYPES = frozenset({str, NoneType})


@dataclass(frozen=True)
class EncodedCells:
    """A dictionary-encoded column of JSON cells: row i has `distinct_cells[codes[i]]`."""

    distinct_cells: list[Any]
    codes: Integers

    @classmethod
    def from_texts(cls, texts: pl.Series) -> EncodedCells:
        """Dictionary-encode the strings `texts` as distinct cells and row codes. A null becomes None."""
        # Unlike the global categories, these are numbered from 0 and are freed with the series.
        categories = pl.Categories.random()
        categorical_texts = texts.cast(pl.Categorical(categories))
        distinct_texts = categories.to_series().to_list()
        codes = categorical_texts.to_physical().fill_null(len(distinct_texts)).to_numpy()
        return cls(distinct_texts + [None] * texts.has_nulls(), codes)

    @classmethod
    def from_cells(cls, cells: list[Any]) -> EncodedCells | None:
        """Dictionary-encode the JSON `cells` as distinct cells and row codes.

        Return None for fewer than two cells, for a list or an object, and for mixed types of numbers.
        """
        if len(cells) < 2:
            return None
        code_by_cell: dict[Any, int] = defaultdict(count().__next__)
        try:
            codes = itemgetter(*cells)(code_by_cell)
        except TypeError:
            return None
        is_text_only = set(map(type, code_by_cell)) <= _TEXT_TYPES
        if not is_text_only and len(set(map(type, cells)) - _TEXT_TYPES) > 1:  # True == 1 == 1.0
            return None
        return cls(list(code_by_cell), np.frombuffer(struct.Struct(f"{len(cells)}n").pack(*codes), np.intp))

    def expand_to_rows(self) -> list[Any]:
        """Decode the dictionary encoding into a list with one cell per row."""
        cells: list[Any] = np.array(self.distinct_cells, object)[self.codes].tolist()
        return cells
