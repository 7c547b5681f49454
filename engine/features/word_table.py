"""A hash table of words in NumPy arrays, which looks up all words of a long text without creating strings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Self

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import Integers

UNKNOWN_INDEX = -1
_KEY_BYTES = 16
_SLOT_BITS = 18  # at least eight slots per word, so that few collide
_EMPTY_SLOT = -1
_HASH_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
# Row n selects the first n bytes of a key.
_KEY_MASKS = (255 * np.tri(_KEY_BYTES + 1, _KEY_BYTES, -1, np.uint8)).view(np.uint64)

Keys = NDArray[np.uint64]  # shape (words, 2): the leading `_KEY_BYTES` bytes of each word


def look_up_words(index_by_word: Mapping[str, int], words: Sequence[str]) -> Integers:
    """Return the value in `index_by_word` of each of `words`, or else `UNKNOWN_INDEX`."""
    return np.fromiter(map(index_by_word.get, words, repeat(UNKNOWN_INDEX)), np.int64, len(words))


@dataclass(frozen=True)
class WordTable:
    """A direct-mapped cache of `index_by_word`, which is consulted only for a collision or a long word."""

    index_by_word: Mapping[str, int]
    keys: Keys
    values: Integers  # one per key
    key_index_by_slot: NDArray[np.int32]

    @classmethod
    def from_mapping(cls, index_by_word: Mapping[str, int]) -> Self:
        """Build the hash table of `index_by_word`, whose words have no spaces.

        If several words hash to one slot, the slot stores the first.
        """
        keys = _extract_word_keys(" ".join(index_by_word).encode())[0]
        slot_indices, key_indices = np.unique(_compute_hash_indices(keys), return_index=True)
        key_index_by_slot = np.full(1 << _SLOT_BITS, _EMPTY_SLOT, np.int32)
        key_index_by_slot[slot_indices] = key_indices
        return cls(index_by_word, keys, np.array(list(index_by_word.values())), key_index_by_slot)

    def look_up_text(self, text: str) -> Integers:
        """Return the value in `index_by_word` of each word of `text`, or `UNKNOWN_INDEX` if it is absent.

        The only whitespace in `text` must be the space character.
        """
        encoded_text = text.encode()
        keys, start_offsets, stop_offsets = _extract_word_keys(encoded_text)
        key_indices = self.key_index_by_slot.take(_compute_hash_indices(keys))
        is_occupied, differences = key_indices != _EMPTY_SLOT, self.keys.take(key_indices, axis=0) ^ keys
        word_indices = np.where(is_occupied, self.values.take(key_indices), UNKNOWN_INDEX)
        is_ambiguous = (differences[:, 0] | differences[:, 1] != 0) | (
            stop_offsets - start_offsets >= _KEY_BYTES
        )
        positions = np.flatnonzero(is_occupied & is_ambiguous)
        byte_ranges = zip(start_offsets[positions].tolist(), stop_offsets[positions].tolist(), strict=True)
        word_indices[positions] = look_up_words(
            self.index_by_word,
            [encoded_text[start_offset:stop_offset].decode() for start_offset, stop_offset in byte_ranges],
        )
        return word_indices


def _extract_word_keys(encoded_text: bytes) -> tuple[Keys, Integers, Integers]:
    """Return the key, and the start and stop byte offsets, of each space-separated word of `encoded_text`.

    A key is the word's first `_KEY_BYTES` bytes, each XORed with the space character, and padded with zeros.
    """
    # After the XOR only a space is 0, so a key's zero padding differs from every byte of a word.
    masked_bytes = np.frombuffer(b" " + encoded_text + b" " * _KEY_BYTES, np.uint8) ^ ord(" ")
    is_space = masked_bytes == 0
    start_offsets, stop_offsets = np.flatnonzero(is_space[:-1] != is_space[1:]).reshape(-1, 2).T
    windows = np.ndarray(len(encoded_text) + 1, f"V{_KEY_BYTES}", masked_bytes, offset=1, strides=(1,))
    keys = windows[start_offsets].view(np.uint64).reshape(-1, 2)
    return (
        keys & _KEY_MASKS.take(stop_offsets - start_offsets, axis=0, mode="clip"),
        start_offsets,
        stop_offsets,
    )


def _compute_hash_indices(keys: Keys) -> Integers:
    """Return the multiplicative hash of each of `keys`, which has `_SLOT_BITS` bits."""
    hashes = keys[:, 0] * _HASH_MULTIPLIERS[0] + keys[:, 1] * _HASH_MULTIPLIERS[1]
    slot_indices: Integers = (hashes >> 64 - _SLOT_BITS).astype(np.intp)
    return slot_indices
