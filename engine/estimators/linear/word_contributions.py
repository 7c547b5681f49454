"""The words and word pairs that contribute most to each row's linear score."""

from itertools import pairwise

import numpy as np

from engine.core.arrays import Floats
from engine.data.design_matrix import SparseTerms
from engine.estimators.base import MAX_EXPLAINED_WORDS, WordContributions
from engine.features.text import TextVariable


def list_word_contributions(
    variable: TextVariable, coefficients: Floats, terms: SparseTerms
) -> list[WordContributions]:
    """Return coefficient × value for each row's `MAX_EXPLAINED_WORDS` largest `terms`, largest first.

    `coefficients` has shape (terms,) or (classes, terms). A term's magnitude is its largest over the classes.
    Each row's result is a dict keyed by the words of the text `variable`.
    """
    entry_row_indices = terms.compute_entry_rows()
    magnitudes = np.abs(np.atleast_2d(coefficients)).max(axis=0)[terms.term_indices] * terms.values
    order = np.lexsort((-magnitudes, entry_row_indices))
    ranks = np.arange(len(order)) - terms.row_starts[entry_row_indices]
    entry_indices = order[(ranks < MAX_EXPLAINED_WORDS) & (magnitudes[order] > 0)]
    term_indices = terms.term_indices[entry_indices]
    words = [variable.terms[index] for index in term_indices.tolist()]
    contributions = (coefficients[..., term_indices] * terms.values[entry_indices]).T.tolist()
    bounds = entry_row_indices[entry_indices].searchsorted(np.arange(terms.row_count + 1)).tolist()
    return [
        dict(zip(words[start_index:stop_index], contributions[start_index:stop_index], strict=True))
        for start_index, stop_index in pairwise(bounds)
    ]
