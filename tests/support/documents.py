"""Generated documents for tests and benchmarks of text columns."""

from itertools import product

import numpy as np

_SYLLABLES = [consonant + vowel for consonant, vowel in product("bdfgklmnprstvz", "aeiou")]
_POSITIVE_WORDS, _NEGATIVE_WORDS = (
    ("great", "tasty", "fresh", "lovely"),
    ("awful", "stale", "bland", "broken"),
)
_NEUTRAL_WORDS = (
    *("the", "a", "box", "of", "tea", "was", "and", "it", "we", "this"),
    *("arrived", "today", "with", "my", "order", "coffee", "really", "quite"),
)


def generate_documents(row_count, mean_word_count=60, vocabulary_size=50_000, seed=0):
    """Return `row_count` documents of synthetic words, as an object array, and their boolean labels.

    Word frequencies follow Zipf's law, a third of the words depend on the previous word, and document lengths
    are log-normal. The label is drawn from a logistic model of a tenth of the words.
    """
    rng = np.random.default_rng(seed)
    words = np.array(["".join(syllables) for syllables in product(_SYLLABLES, repeat=3)], dtype=object)
    words = rng.permutation(words)[:vocabulary_size]
    frequencies = 1 / (np.arange(vocabulary_size) + 2.7) ** 1.1
    frequencies /= frequencies.sum()
    document_lengths = 3 + rng.lognormal(np.log(mean_word_count - 3) - 0.18, 0.6, row_count).astype(int)
    word_indices = rng.choice(vocabulary_size, document_lengths.sum(), p=frequencies)
    successors = rng.choice(vocabulary_size, vocabulary_size, p=frequencies)
    word_positions = 1 + np.flatnonzero(rng.random(len(word_indices) - 1) < 1 / 3)
    word_indices[word_positions] = successors[word_indices[word_positions - 1]]
    effects = rng.normal(size=vocabulary_size) * (rng.random(vocabulary_size) < 0.1)
    start_indices = np.cumsum(document_lengths) - document_lengths
    scores = np.add.reduceat(effects[word_indices], start_indices) / np.sqrt(document_lengths)
    labels = 2.5 * (scores - scores.mean()) / scores.std() + rng.logistic(size=row_count) > 0
    documents = [
        " ".join(chunk).capitalize() + "." for chunk in np.split(words[word_indices], start_indices[1:])
    ]
    return np.array(documents, dtype=object), labels


def generate_reviews(row_count, seed=0):
    """Return the columns of `row_count` short reviews: `review`, `price`, `shop`, and three targets.

    `rating` is a number, `liked` a boolean and `grade` one of three classes. "not" negates the sentiment.
    """
    rng = np.random.default_rng(seed)
    is_positive, is_negated = rng.random(row_count) < 0.5, rng.random(row_count) < 0.25
    reviews = [
        " ".join(
            [
                *rng.choice(_NEUTRAL_WORDS, 4),
                *["not"] * int(has_negation),
                rng.choice(_POSITIVE_WORDS if has_positive_word else _NEGATIVE_WORDS),
                *rng.choice(_NEUTRAL_WORDS, 3),
            ]
        )
        for has_positive_word, has_negation in zip(is_positive, is_negated, strict=True)
    ]
    price, shop = rng.normal(10, 2, row_count), rng.choice(["north", "south", "west"], row_count)
    rating = 2.0 * (is_positive != is_negated) - 0.1 * price + rng.normal(0, 0.4, row_count)
    return {
        "review": np.array(reviews, dtype=object),
        "price": price,
        "shop": shop,
        "rating": rating,
        "liked": rating > 0,
        "grade": np.array(["low", "middle", "top"])[np.digitize(rating, [-0.8, 0.8])],
    }
