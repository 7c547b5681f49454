"""Tokenizing, prose detection, and the TF-IDF encoding of text."""

import unicodedata
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfVectorizer

from engine.data.shards import DataSource
from engine.data.table import Column, Table
from engine.data.words import is_prose, split_words
from engine.features.text import TextVariable
from engine.features.word_table import WordTable, look_up_words
from engine.preprocessing import vocabulary
from engine.preprocessing.context import prepare_training
from engine.solvers.sparse_operator import SparseOperator
from engine.spec.training import TrainingSpec
from tests.support.documents import generate_documents


@pytest.mark.parametrize(
    ("text", "expected_words"),
    [
        ("Don't  STOP,\tme-now_2!", ["don", "t", "stop", "me", "now", "2"]),
        ("Café CAFÉ cafe", ["café", "café", "cafe"]),
        ("Straße STRASSE ΟΔΟΣ οδος İstanbul", ["strasse", "strasse", "οδοσ", "οδοσ", "istanbul"]),
        ("ＦＵＬＬ ﬁne soft\u00adware a\u200bb", ["full", "fine", "software", "a", "b"]),
        ("बहुत अच्छा है।", ["बहुत", "अच्छा", "है"]),
        ("정말 좋아요", ["정말", "좋아요"]),
        ("很好吃iPhone。がｶﾞ", ["很", "好", "吃", "iphone", "が", "ガ"]),
        ("ดีมาก", ["ด", "ี", "ม", "า", "ก"]),
        ("ok👍❤\ufe0f \ud800\0", ["ok", "👍", "❤"]),
    ],
    ids=range(9),
)
def test_split_words_any_normal_form_returns_expected_words(text, expected_words):
    for form in ("NFC", "NFD"):
        assert split_words(unicodedata.normalize(form, text)) == expected_words


def test_split_words_ascii_text_matches_unicode_path():
    text = "".join(map(chr, np.random.default_rng(0).integers(128, size=5_000)))
    assert [*split_words(text), "é"] == split_words(f"{text} é")


def test_word_table_lookup_with_hash_collisions_and_long_words_matches_dict_lookup():
    rng = np.random.default_rng(0)
    suffixes = ["".join(characters) for characters in rng.choice(list("ab1é好\0"), (60_000, 7))]
    words = list(dict.fromkeys("x" * rng.integers(20) + suffix[: rng.integers(1, 8)] for suffix in suffixes))
    index_by_word = {word: index for index, word in enumerate(words[::2])}
    table = WordTable.from_mapping(index_by_word)
    for text in (" ".join(words), f"  {words[1]}   {words[0]} ", " ", ""):
        assert_array_equal(table.look_up_text(text), look_up_words(index_by_word, text.split()))


@pytest.mark.parametrize(
    ("template", "is_expected_prose"),
    [
        ("The parcel came late, and order {} wasn't complete.", True),
        ("THE PARCEL CAME LATE AND ORDER {} WAS WRONG", True),
        ("这个产品非常好用，我买了{}个，下次还会再买。", True),
        ("यह उत्पाद बहुत अच्छा है और मैंने {} खरीदे", True),
        ("{} North Main Street, Apt 4, Springfield, IL 62704", False),
        ("Maria del Carmen Garcia Lopez Smith{}", False),
        ("https://example.org/a/long/path/to/the/page/{}", False),
        ("fe3a9c1b-dead-beef-aaaa-bbbbccccdddd{}", False),
        ("blue cotton shirt {}", False),
    ],
    ids=range(9),
)
def test_is_prose_accepts_only_sentences_that_are_mostly_distinct(template, is_expected_prose):
    texts = [template.format(index) for index in range(300)]
    assert is_prose(texts, len(texts)) == is_expected_prose
    assert not is_prose(texts, 10 * len(texts))


def fit_text_variable(documents, labels, rows_per_shard=1_000):
    """Fit a vocabulary to `documents` and the target `labels`, in shards of `rows_per_shard` rows.

    Return the fitted text variable, and the table column that contains `documents`.
    """
    table = Table.from_arrays({"review": documents, "label": labels})
    source = DataSource.from_table(table, rows_per_shard=rows_per_shard)
    context = prepare_training(source, TrainingSpec(target="label", text=["review"]), lambda _: None)
    return context.feature_statistics.texts[0], table["review"]


def test_encode_column_several_chunks_matches_scikit_learn():
    documents, labels = generate_documents(900, vocabulary_size=400)
    variable, column = fit_text_variable(documents, labels)
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    expected = vectorizer.fit_transform(documents)
    assert sorted(variable.terms) == sorted(vectorizer.vocabulary_)
    expected = expected[:, [vectorizer.vocabulary_[term] for term in variable.terms]]
    assert abs(SparseOperator(variable.encode_column(column), 1).build_matrix() - expected).max() < 1e-6
    assert_allclose(variable.means, np.ravel(expected.mean(axis=0)), atol=1e-7)


@pytest.mark.parametrize("texts", [[], [None], ["", "?!", "unknown"]])
def test_encode_column_without_vocabulary_words_scores_zero(texts):
    variable = TextVariable(column="review", terms=["a", "a a"], idf=[1, 2], means=[0, 0], terms_per_row=1)
    terms = variable.encode_column(Column.from_values(np.array(texts, object)))
    assert terms.compute_scores(np.ones(2)).tolist() == [0] * len(texts)


def test_vocabulary_with_row_sampling_and_term_limit_is_independent_of_sharding(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_TEXT_TERMS", 300)
    monkeypatch.setattr(vocabulary, "_SAMPLE_CHARACTERS", 1)
    documents, labels = generate_documents(1_500, mean_word_count=10, vocabulary_size=400)
    documents[::7], documents[1::7] = None, "x" * 41
    variable, _ = fit_text_variable(documents, labels, 2_000)
    assert variable.model_dump() == fit_text_variable(documents, labels, 170)[0].model_dump()
    assert len(variable.terms) == 300 and "x" * 41 not in variable.terms
    assert all(previous_idf <= next_idf for previous_idf, next_idf in pairwise(variable.idf))
