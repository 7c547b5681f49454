"""A text variable: its vocabulary of words and word pairs, and their TF-IDF encoding."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from engine.core.arrays import Floats, Integers
from engine.core.base_schema import Document
from engine.data.design_matrix import SparseTerms
from engine.data.table import Column
from engine.data.words import normalize_text, split_words
from engine.features.word_table import WordTable, look_up_words

MAX_TEXT_TERMS = 30_000  # over all text columns of a model; `SparseTerms` has 16-bit indices
MAX_WORD_CHARACTERS = 40
# The token that follows each text in a chunk of words. `split_words` never returns it.
END_TOKEN = "\0"
END_INDEX = -2
_LEADING_CHARACTERS = 40
_CHARACTERS_PER_CHUNK = 1 << 17  # so that a chunk's strings and arrays stay in the CPU cache
_MIN_WORD_TABLE_CHARACTERS = 5_000  # in a shorter chunk, a dictionary is faster


class TextVariable(Document):
    """A text column. A term's value is (1 + log count) × `idf`, and each row is scaled to unit length."""

    column: str
    terms: list[Annotated[str, Field(min_length=1, max_length=2 * MAX_WORD_CHARACTERS + 1)]] = Field(
        min_length=1, max_length=MAX_TEXT_TERMS
    )
    """Words, and pairs of adjacent words with a space between them. The most frequent are first."""
    idf: list[Annotated[float, Field(ge=1, le=100)]]
    """Each term's inverse document frequency: 1 + log((1 + texts) / (1 + texts with the term))."""
    means: list[Annotated[float, Field(ge=0, le=1)]]
    """Each term's training mean, estimated from a sample."""
    terms_per_row: float = Field(ge=0, le=MAX_TEXT_TERMS)
    """The mean number of nonzero terms in a training row."""

    @model_validator(mode="after")
    def _validate_terms(self) -> Self:
        """Check that `terms` are distinct words or pairs of those words, each with an `idf` and a mean."""
        term_set = set(self.terms) - {END_TOKEN}
        if not len(term_set) == len(self.terms) == len(self.idf) == len(self.means):
            raise ValueError("`terms` must be distinct, each with one value in `idf` and in `means`")
        for term in self.terms:
            if len(words := term.split(" ")) > 2 or not term_set.issuperset(words):
                raise ValueError(f"the term {term!r} must be a word, or a pair of words that are in `terms`")
        return self

    def encode_column(self, column: Column) -> SparseTerms:
        """Return the TF-IDF terms of each row of the category `column`. A missing value has no terms."""
        return self.encode_chunks(map(self._look_up_chunk, iter_word_chunks(list_texts(column))))

    def encode_chunks(self, index_chunks: Iterable[Integers]) -> SparseTerms:
        """Return the TF-IDF terms of tokenized texts, one row per text.

        Each of `index_chunks` has the words' indices in `terms`, with `END_INDEX` after each text.
        """
        return SparseTerms.from_chunks(list(map(self._encode_chunk, index_chunks)))

    def get_word_indices(self, words: list[str]) -> Integers:
        """Return the index in `terms` of each of `words`.

        `END_TOKEN` maps to `END_INDEX`, and a word that is not in `terms` to `UNKNOWN_INDEX`.
        """
        return look_up_words(self._index_by_word, words)

    def has_known_word(self, text: str) -> bool:
        """Return whether any word of `text` is in `terms`. A prefix is tested first, to limit tokenizing."""
        known_words = self._index_by_word.keys()
        leading_words = split_words(text[:_LEADING_CHARACTERS])[:-1]  # the last one may be truncated
        return not (known_words.isdisjoint(leading_words) and known_words.isdisjoint(split_words(text)))

    def _look_up_chunk(self, chunk: str) -> Integers:
        """Return the index in `terms` of each space-separated word of `chunk`, as `get_word_indices` does."""
        if len(chunk) < _MIN_WORD_TABLE_CHARACTERS:
            return self.get_word_indices(chunk.split())
        return self._word_table.look_up_text(chunk)

    def _encode_chunk(self, word_indices: Integers) -> SparseTerms:
        """Return the TF-IDF terms of the texts in `word_indices`, where `END_INDEX` follows each text."""
        term_count, (known_pair_keys, pair_term_indices) = len(self.terms), self._sorted_pairs
        row_indices = np.cumsum(word_indices == END_INDEX)
        row_count = int(row_indices[-1]) if len(word_indices) else 0
        positions, pair_keys = compute_pair_keys(word_indices, term_count)
        # A binary search is several times faster for sorted keys, so each key is sorted with its row.
        row_bits = row_count.bit_length()
        sorted_keys = np.sort(pair_keys << row_bits | row_indices[positions])
        pair_keys, pair_row_indices = sorted_keys >> row_bits, sorted_keys & (1 << row_bits) - 1
        match_indices = known_pair_keys.searchsorted(pair_keys)
        row_offsets = row_indices * term_count
        cell_keys = np.concatenate(
            [
                (row_offsets + word_indices).compress(word_indices >= 0),
                (pair_row_indices * term_count + pair_term_indices[match_indices]).compress(
                    known_pair_keys[match_indices] == pair_keys
                ),
            ]
        )
        cell_keys, counts = np.unique(cell_keys, return_counts=True)
        row_starts = cell_keys.searchsorted(term_count * np.arange(row_count + 1))
        cell_row_indices = np.repeat(np.arange(row_count), np.diff(row_starts))
        term_indices = cell_keys - cell_row_indices * term_count
        tf_idf_values = (1 + np.log(counts)) * self._idf_array[term_indices]
        tf_idf_values /= np.sqrt(np.bincount(cell_row_indices, tf_idf_values * tf_idf_values))[
            cell_row_indices
        ]
        return SparseTerms(row_starts, term_indices.astype(np.uint16), tf_idf_values, term_count)

    @cached_property
    def mean_array(self) -> Floats:
        """The training mean of each text term, as an array."""
        return np.array(self.means)

    @cached_property
    def _idf_array(self) -> Floats:
        """The inverse document frequency of each text term, as an array."""
        return np.array(self.idf)

    @cached_property
    def _index_by_word(self) -> dict[str, int]:
        """The index in `terms` of each word, and `END_INDEX` for `END_TOKEN`."""
        return {term: index for index, term in enumerate(self.terms) if " " not in term} | {
            END_TOKEN: END_INDEX
        }

    @cached_property
    def _word_table(self) -> WordTable:
        """The vectorised hash table that maps each vocabulary word to its index in `terms`."""
        return WordTable.from_mapping(self._index_by_word)

    @cached_property
    def _sorted_pairs(self) -> tuple[Integers, Integers]:
        """The word pairs' keys (see `compute_pair_keys`) in ascending order, and their indices in `terms`.

        A final sentinel key keeps `searchsorted` in bounds.
        """
        term_count, index_by_word = len(self.terms), self._index_by_word
        index_by_key = {term_count * term_count: 0}
        for index, term in enumerate(self.terms):
            first_word, _, second_word = term.partition(" ")
            if second_word:
                index_by_key[index_by_word[first_word] * term_count + index_by_word[second_word]] = index
        keys = sorted(index_by_key)
        return np.array(keys), np.array([index_by_key[key] for key in keys])


def list_texts(column: Column) -> list[str]:
    """Return the text of each row of the category `column`, with an empty string for a missing value."""
    return [column.levels[code] if code >= 0 else "" for code in column.values.tolist()]


def iter_word_chunks(texts: Iterable[str]) -> Iterator[str]:
    """Yield the space-separated words of `texts` in one or more strings, with `END_TOKEN` after each text."""
    normalized_texts: list[str] = []
    character_count = 0
    for text in texts:
        if character_count >= _CHARACTERS_PER_CHUNK:
            yield " ".join(normalized_texts)
            normalized_texts, character_count = [], 0
        normalized_texts += normalize_text(text), END_TOKEN
        character_count += len(text) + 1
    yield " ".join(normalized_texts)


def compute_pair_keys(word_indices: Integers, term_count: int) -> tuple[Integers, Integers]:
    """Return the position of each adjacent pair of non-negative `word_indices`, and its key.

    The key of the indices a and b, which are below `term_count`, is a × `term_count` + b.
    """
    positions = np.flatnonzero((word_indices[:-1] >= 0) & (word_indices[1:] >= 0))
    return positions, word_indices[positions] * term_count + word_indices[positions + 1]
