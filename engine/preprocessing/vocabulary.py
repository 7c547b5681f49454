"""Fitting of each text column's vocabulary on a sample of the training rows, without using the target."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from engine.core.arrays import Integers, deduplicate_keys
from engine.data.design_matrix import TrainingRows
from engine.data.sampling import gather_rows, sample_indices
from engine.data.shards import Shards, sum_shards
from engine.data.table import Column
from engine.features.text import (
    END_INDEX,
    END_TOKEN,
    MAX_TEXT_TERMS,
    MAX_WORD_CHARACTERS,
    TextVariable,
    compute_pair_keys,
    iter_word_chunks,
    list_texts,
)
from engine.features.word_table import UNKNOWN_INDEX
from engine.spec.training import TrainingSpec

# The limit on text terms × outputs. A search stores that many coefficients for each fold and λ.
MAX_TEXT_COEFFICIENTS = 100_000
_MAX_L1_TEXT_COEFFICIENTS = 2_000  # an L1 fit forms the Hessian of its nonzero coefficients
_MIN_TEXTS_PER_TERM = 2
# A sample of this many characters has several times `MAX_TEXT_TERMS` distinct terms, in natural language.
_SAMPLE_CHARACTERS = 8_000_000
_MIN_SAMPLE_ROWS = 1_000


@dataclass(frozen=True)
class _TokenizedTexts:
    """The distinct `words` of some texts, and each chunk of `iter_word_chunks` as indices into them."""

    words: list[str]
    index_chunks: list[Integers]  # with `END_INDEX` after each text


def fit_text_variables(
    rows: Shards[TrainingRows], shard_sizes: Sequence[int], spec: TrainingSpec, output_count: int
) -> list[TextVariable]:
    """Fit a TF-IDF vocabulary for each column in `spec.text`, on a sample of the shards `rows`.

    A column in which no word recurs is omitted. The columns divide the term limit equally. `shard_sizes` are
    row counts, and `output_count` is the model's number of scores per row.
    """
    if not spec.text:
        return []
    max_coefficient_count = _MAX_L1_TEXT_COEFFICIENTS if spec.model.has_l1_penalty else MAX_TEXT_COEFFICIENTS
    max_term_count = max(min(MAX_TEXT_TERMS, max_coefficient_count // output_count) // len(spec.text), 1)
    row_count, variables = sum(shard_sizes), []
    character_counts = sum_shards(rows, partial(_count_characters, spec.text))
    for name, character_count in zip(spec.text, character_counts.tolist(), strict=True):
        sample_size = max(row_count * _SAMPLE_CHARACTERS // max(character_count, 1), _MIN_SAMPLE_ROWS)
        sample = gather_rows(rows, shard_sizes, sample_indices(row_count, sample_size, spec.seed), [name])
        tokens = _tokenize_column(sample.table[name])
        if count_by_term := _count_frequent_terms(tokens, max_term_count):
            variables.append(_build_text_variable(name, count_by_term, sample, tokens))
    return variables


def _count_characters(names: Sequence[str], rows: TrainingRows) -> Integers:
    """Return the total character count of each text column in `names` over one shard's `rows`."""
    return np.array([sum(map(len, list_texts(rows.table[name]))) for name in names])


def _tokenize_column(column: Column) -> _TokenizedTexts:
    """Split each text of `column` into words, which are numbered in order of first occurrence."""
    index_by_word = defaultdict(count().__next__, {END_TOKEN: END_INDEX})
    index_chunks: list[Integers] = [
        np.fromiter(map(index_by_word.__getitem__, words), np.int64, len(words))
        for words in map(str.split, iter_word_chunks(list_texts(column)))
    ]
    return _TokenizedTexts(list(index_by_word)[1:], index_chunks)


def _count_frequent_terms(tokens: _TokenizedTexts, max_term_count: int) -> dict[str, int]:
    """Return the number of texts in `tokens` that have each of the `max_term_count` most frequent terms.

    They are in descending order of that count. Ties put words before pairs, so a pair's words are included.
    """
    words, word_indices = tokens.words, np.concatenate(tokens.index_chunks)
    row_indices = np.cumsum(word_indices == END_INDEX)
    is_eligible = np.array([*(len(word) <= MAX_WORD_CHARACTERS for word in words), False, False])[
        word_indices
    ]
    frequent_indices, word_counts = _count_frequent_keys(
        word_indices[is_eligible], row_indices[is_eligible], max_term_count
    )
    terms = [words[index] for index in frequent_indices.tolist()]
    # The two negative indices select the last two entries.
    term_index_by_word = np.full(len(words) + 2, UNKNOWN_INDEX)
    term_index_by_word[frequent_indices] = np.arange(len(terms))
    positions, pair_keys = compute_pair_keys(term_index_by_word[word_indices], max_term_count)
    pair_keys, pair_counts = _count_frequent_keys(pair_keys, row_indices[positions], max_term_count)
    terms += [f"{terms[key // max_term_count]} {terms[key % max_term_count]}" for key in pair_keys.tolist()]
    text_counts = np.concatenate([word_counts, pair_counts])
    order = np.argsort(-text_counts, kind="stable")[:max_term_count]
    return dict(zip((terms[index] for index in order.tolist()), text_counts[order].tolist(), strict=True))


def _count_frequent_keys(
    keys: Integers, row_indices: Integers, max_key_count: int
) -> tuple[Integers, Integers]:
    """Return the `max_key_count` most frequent `keys`, and the number of distinct rows that contain each.

    `row_indices` has the row of each entry of `keys`. Keys in under `_MIN_TEXTS_PER_TERM` rows are omitted.
    """
    row_count = int(row_indices.max(initial=0)) + 1
    distinct_keys, text_counts = np.unique(
        deduplicate_keys(keys * row_count + row_indices) // row_count, return_counts=True
    )
    order = np.argsort(-text_counts, kind="stable")[:max_key_count]
    order = order[text_counts[order] >= _MIN_TEXTS_PER_TERM]
    return distinct_keys[order], text_counts[order]


def _build_text_variable(
    name: str, count_by_term: dict[str, int], sample: TrainingRows, tokens: _TokenizedTexts
) -> TextVariable:
    """Return the `TextVariable` of the column `name`, with each term's IDF and mean TF-IDF in `sample`.

    `tokens` has the texts of `sample`, and `count_by_term` the number of them that contain each term.
    """
    row_count, term_count = sample.table.row_count, len(count_by_term)
    text_count = np.count_nonzero(~sample.table[name].is_missing())
    text_counts = np.array(list(count_by_term.values()))
    # Rounding shortens the model file. Training uses the rounded values too.
    variable = TextVariable.model_construct(
        column=name,
        terms=list(count_by_term),
        idf=(1 + np.log((1 + text_count) / (1 + text_counts))).round(6).tolist(),
        means=[],
        terms_per_row=float(text_counts.sum() / row_count),
    )
    # The two negative indices select the last two entries.
    term_index_by_word = np.append(variable.get_word_indices(tokens.words), [END_INDEX, UNKNOWN_INDEX])
    encoded_terms = variable.encode_chunks(term_index_by_word[chunk] for chunk in tokens.index_chunks)
    weights = np.ones(row_count) if sample.weights is None else sample.weights
    weighted_values = encoded_terms.values * weights[encoded_terms.compute_entry_rows()]
    means = np.bincount(encoded_terms.term_indices, weighted_values, term_count) / weights.sum()
    return variable.model_copy(update={"means": means.round(9).tolist()})
