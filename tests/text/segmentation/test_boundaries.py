import itertools

import numpy as np
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from hf_pretrain.text.encoder import Encoder
from hf_pretrain.text.segmentation.boundaries import DOCUMENT, SENTENCE, WORD
from hf_pretrain.text.tokenization.tokenizers import train_tokenizer
from hf_pretrain.text.tokenization.tokie import Tokie
from hf_pretrain.text.tokenization.vocabulary import Vocabulary

from ...parts import documents, from_hub, make_tokenizer

SENTENCES = [
    "今天下雨。|明天呢？！|不知道；|再说",
    "他说：“走吧。”|（她没动。）|天黑了",
    '他说:"走吧."|她没动;|天黑了',
    '他走了。|"等等！"|她喊',
    "圆周率是3.14左右.|约为0.5.|结果如下",
    "1.概述如下。|2.方法",
    "Pi is 3.14, e.g. here.| It works; really!| Does it?!| Yes...| Fine",
    'Mr. Smith met J. Doe in the U.S. today.| "Why?" he asked.| (So did I.)| See Fig. 3 now',
    "red fox runs.| blue owl sits.| old cat naps",
    "नाव निकली।| बारिश हुई॥| हम लौटे",
    "کشتی چلی۔| بارش ہوئی؟| ہم لوٹے",
    "ទូក ចេញ។|មេឃ ភ្លៀង៕|យើង",
    "概述如下．|これです．|それは",
]


def pieces(encoder, text, level, bare=False):
    tokens, offsets, levels = encoder([text])
    levels = encoder.find_boundaries(tokens, offsets) if bare else levels
    spellings, at = encoder.vocabulary.spellings
    cuts = itertools.pairwise([*np.flatnonzero(levels >= level), len(tokens)])
    groups = (b"".join(spellings[at[token] : at[token + 1]].tobytes() for token in tokens[a:b]) for a, b in cuts)
    return [group.decode().replace(" ", "") for group in groups]


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
def test_sentences_end_where_a_reader_would_end_them(kind, bare):
    encoder = Encoder(Vocabulary(train_tokenizer(SENTENCES, 261 if kind == "bpe" else 600, kind)))
    for marked in SENTENCES:
        assert pieces(encoder, marked.replace("|", ""), SENTENCE, bare) == marked.replace(" ", "").split("|")


def test_a_wide_dot_in_a_number_or_a_name_ends_no_sentence():
    encoder = Encoder(Vocabulary(train_tokenizer(SENTENCES, 261, "bpe")))
    sentences = ["1．均值为1．38％。", "如Mr．Cat和Ｏ．Ｋ。"]
    assert pieces(encoder, "".join(sentences), SENTENCE) == sentences


def test_every_terminal_of_unicode_ends_a_sentence():
    encoder = Encoder(Vocabulary(train_tokenizer(SENTENCES, 261, "bpe")))
    terminals = regex.findall(r"\p{Sentence_Terminal}", "".join(map(chr, range(0x110000))))
    sentences = [f"Word{terminal}" for terminal in terminals]
    assert len(sentences) > 150 and pieces(encoder, " ".join(sentences), SENTENCE) == sentences


@pytest.mark.parametrize("bare", [False, True])
def test_words_come_from_spaces_and_from_the_segmenter(tokenizer, bare):
    encoder = Encoder(Vocabulary(tokenizer))
    assert pieces(encoder, "The lighthouse keeper, unhurried.", WORD, bare) == [
        "The",
        "lighthouse",
        "keeper",
        ",",
        "unhurried",
        ".",
    ]
    assert pieces(encoder, "学习语言需要时间。", WORD, bare) == ["学习", "语言", "需要", "时间", "。"]


def test_a_closing_quote_that_the_tokenizer_lacks_stays_with_its_sentence():
    encoder = Encoder(Vocabulary(train_tokenizer(["走吧。天黑了"], 100, "wordpiece")))
    assert pieces(encoder, "“走吧。”天黑了 Zed 了", SENTENCE) == ["�走吧。�", "天黑了�了"]


def test_special_tokens_never_come_from_text(tokenizer):
    vocabulary = Vocabulary(tokenizer)
    ids, _ = vocabulary.encode([" ".join(tokenizer.all_special_tokens)])
    assert len(ids) > len(tokenizer.all_special_tokens) and not vocabulary.special[ids].any()


def test_ordinary_text_gets_the_tokenizers_own_ids(tokenizer):
    texts = documents(20)
    expected = tokenizer(texts, add_special_tokens=False).input_ids
    assert Vocabulary(tokenizer).encode(texts)[0].tolist() == [token for row in expected for token in row]


ENCODERS = [Encoder(Vocabulary(make_tokenizer(family))) for family in ("wordpiece", "bpe", "unigram")]


@given(st.lists(st.text() | st.text('天气。”.e 3"\n'), min_size=1, max_size=4), st.sampled_from(ENCODERS))
def test_a_documents_boundaries_do_not_depend_on_its_neighbours(texts, encoder):
    tokens, offsets, levels = encoder(texts)
    assert levels.tolist() == [level for text in texts for level in encoder([text])[2]]
    assert np.flatnonzero(levels == DOCUMENT).tolist() == sorted(set(offsets.tolist()) - {len(tokens)})


@pytest.mark.parametrize("name", ["google-bert/bert-base-chinese", "facebook/bart-base", "google-t5/t5-small"])
def test_the_faster_back_end_gives_identical_ids(name, real_data):
    from hf_pretrain.text.reading.documents import Documents
    from hf_pretrain.text.reading.records import ReadOptions

    files = [*sorted(real_data.glob("zh/*.jsonl")), real_data / "en/books.jsonl"]
    texts = [text[:3000] for file in files for text in Documents(file, ReadOptions(max_documents=25))]
    encoder = Encoder(Vocabulary(from_hub(AutoTokenizer, name)))
    expected = encoder(texts)
    assert encoder.try_tokie(texts[:3])
    assert all(map(np.array_equal, encoder(texts), expected))


def test_a_back_end_that_differs_is_not_used(monkeypatch):
    encoder = Encoder(Vocabulary(make_tokenizer("bpe")))
    expected = encoder(["The river"])[0]
    monkeypatch.setattr(Tokie, "_encode", lambda self, texts: (np.zeros(1, int), np.arange(2)))
    assert not encoder.try_tokie(["The river"])
    assert np.array_equal(encoder(["The river"])[0], expected)
