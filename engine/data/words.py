"""The tokenizer of free text, which training and every prediction path share, and the detection of prose."""

import unicodedata
from collections.abc import Sequence

# Scripts that are written without spaces. They can't be segmented without a dictionary, so each character is
# a token, and a word pair is a character bigram.
_UNSPACED_SCRIPTS = (
    *("CJK ", "IDEOGRAPHIC ", "HIRAGANA ", "KATAKANA", "BOPOMOFO ", "YI "),
    *("THAI ", "LAO ", "KHMER ", "MYANMAR ", "TAI "),
)
_ZERO_WIDTH_SPACE = "\u200b"
_DOTTED_I = "i\u0307"  # the case folding of the Turkish İ

# With fewer distinct texts, too few words recur to justify a penalised fit, which has no standard errors.
MIN_PROSE_TEXTS = 50
_MIN_PROSE_WORDS = 5  # per text, on average
_MIN_ALPHABETIC_FRACTION = 0.75  # addresses, logs and lists of codes have more numbers and symbols
_MAX_CAPITALIZED_FRACTION = 0.6  # names and titles have more capitalised words
_MIN_DISTINCT_FRACTION = 0.5  # a column of repeated sentences is a category
_PROSE_SAMPLE_SIZE, _PROSE_SAMPLE_CHARACTERS = 100, 200


class _TranslationTable(dict[int, str]):
    """The `str.translate` table that puts spaces between tokens. Entries are computed on first use."""

    def __missing__(self, code_point: int) -> str:
        """Return the text that replaces the character `code_point` in tokenisation.

        An invisible character is removed, a separator becomes a space, and a one-character token is padded
        with spaces. The result is cached, except for unassigned, private-use and surrogate code points.
        """
        character = chr(code_point)
        category, name = unicodedata.category(character), unicodedata.name(character, "")
        if category in ("Cn", "Co", "Cs"):  # not cached: most code points are unassigned or private
            return " "
        if (category == "Cf" and character != _ZERO_WIDTH_SPACE) or name.startswith("VARIATION SELECTOR"):
            replacement = ""  # invisible, like a soft hyphen or a byte order mark
        elif category[0] in "LMN":
            replacement = f" {character} " if name.startswith(_UNSPACED_SCRIPTS) else character
        else:
            replacement = f" {character} " if category == "So" else " "
        self[code_point] = replacement
        return replacement


_TRANSLATION_TABLE = _TranslationTable()


def _normalize_unicode(text: str) -> str:
    """Return `text` normalised and case-folded, with spaces between its tokens."""
    # Case folding can decompose a character, so the text is normalised again.
    folded_text = unicodedata.normalize("NFKC", text).casefold().replace(_DOTTED_I, "i")
    return unicodedata.normalize("NFKC", folded_text).translate(_TRANSLATION_TABLE)


# `_normalize_unicode` maps each ASCII character to one, in any context. A table of bytes is much faster.
_ASCII_TRANSLATION_TABLE = bytes.maketrans(
    bytes(range(128)), _normalize_unicode(bytes(range(128)).decode()).encode()
)


def split_words(text: str) -> list[str]:
    """Return the tokens of `text`, in order, after NFKC normalisation and case folding.

    A token is a run of letters, combining marks and digits, one character of a script without spaces, or one
    symbol such as an emoji. Stored models depend on this definition, so a change needs a new file version.
    """
    return normalize_text(text).split()


def normalize_text(text: str) -> str:
    """Return the tokens that `split_words` defines for `text`, separated by one or more spaces."""
    if text.isascii():
        return text.encode().translate(_ASCII_TRANSLATION_TABLE).decode()
    return _normalize_unicode(text)


def is_prose(distinct_texts: Sequence[str], value_count: int) -> bool:
    """Return whether a column consists of natural-language sentences, not labels, names or identifiers.

    `distinct_texts` are the distinct values among its `value_count` non-missing values. A bounded sample of
    them is tested for length in words, fraction of alphabetic words and fraction of capitalised words.
    """
    if len(distinct_texts) < max(_MIN_DISTINCT_FRACTION * value_count, MIN_PROSE_TEXTS):
        return False
    indices = range(0, len(distinct_texts), -(-len(distinct_texts) // _PROSE_SAMPLE_SIZE))
    word_count = alphabetic_count = capitalized_count = 0.0
    for index in indices:
        for chunk in distinct_texts[index][:_PROSE_SAMPLE_CHARACTERS].split():
            tokens = split_words(chunk)
            # Two characters of a script without spaces count as one word.
            unspaced_count = sum(token.isalpha() and _is_unspaced_script(token[0]) for token in tokens)
            chunk_word_count = max(unspaced_count / 2, 1.0) if tokens else 0.0
            word_count += chunk_word_count
            alphabetic_count += chunk_word_count * (unspaced_count > 0 or _is_alphabetic_word(tokens))
            capitalized_count += chunk.istitle()
    return (
        alphabetic_count >= max(_MIN_PROSE_WORDS * len(indices), _MIN_ALPHABETIC_FRACTION * word_count)
        and capitalized_count <= _MAX_CAPITALIZED_FRACTION * word_count
    )


def _is_unspaced_script(character: str) -> bool:
    """Return whether `character` belongs to a script that is written without spaces."""
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)


def _is_alphabetic_word(tokens: Sequence[str]) -> bool:
    """Return whether `tokens`, from one whitespace-delimited string, are at most two and start with letters.

    This accepts "well-known" and rejects an identifier such as "4-b-7".
    """
    return len(tokens) <= 2 and all(token[0].isalpha() for token in tokens)
