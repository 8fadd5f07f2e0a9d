import copy
import json

import pytest
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

from hf_pretrain import InputError, prepare
from hf_pretrain.text.tokenization.extension import extend_vocabulary
from hf_pretrain.text.tokenization.merges import learn_pieces
from hf_pretrain.text.tokenization.tokenizers import train_tokenizer
from hf_pretrain.text.tokenization.unknown import add_unknown_characters
from hf_pretrain.text.tokenization.vocabulary import Vocabulary

from ...parts import ENGLISH, make_tokenizer, unigram_pieces, write_jsonl

GREEK = ["το πλοιο φευγει την αυγη", "την αυγη το λιμανι ξυπνα", "中文的句子 中文的句子"] * 3


def old_tokenizer(kind):
    """Classes that transformers rebuilds from their vocabulary, each with tokens added beyond its model's."""
    if kind == "bytes":
        model = json.loads(make_tokenizer("bpe").backend_tokenizer.to_str())["model"]
        tokenizer = tf.GPT2Tokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    elif kind == "fallback":
        letters = sorted({"▁", *"".join(ENGLISH).replace(" ", "")})
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, "he", "▁t"]
        tokenizer = tf.LlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, [("h", "e"), ("▁", "t")])
    elif kind == "unigram":
        tokenizer = tf.T5Tokenizer([("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *unigram_pieces()], extra_ids=3)
    else:
        tokenizer = copy.deepcopy(make_tokenizer("wordpiece"))
    tokenizer.add_tokens(["lighthouse"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]}, replace_extra_special_tokens=False)
    return tokenizer


def ids(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize("kind", ["bytes", "fallback", "unigram", "wordpiece"])
def test_new_tokens_are_pieces_that_plain_transformers_loads(kind, tmp_path):
    old, new, again = (old_tokenizer(kind) for _ in range(3))
    count = extend_vocabulary(new, GREEK, 500)
    assert 20 < count < 500 and extend_vocabulary(again, GREEK[::-1], 20) == 20
    assert again.get_vocab().items() < new.get_vocab().items() and len(again) == len(old) + 20
    new.save_pretrained(tmp_path)
    loaded = tf.AutoTokenizer.from_pretrained(tmp_path)
    assert type(loaded) is type(old) and len(loaded) == len(old) + count
    assert old.get_vocab().items() < loaded.get_vocab().items() and loaded.get_added_vocab() == old.get_added_vocab()
    for text in [*ENGLISH, "a lighthouse<|turn|>"]:
        assert ids(loaded, text) == ids(old, text)
    unseen = "το λιμανι φευγει"
    assert ids(loaded, unseen) == ids(new, unseen) and loaded.decode(ids(loaded, unseen)) == unseen
    assert len(ids(loaded, unseen)) <= 4


@pytest.mark.parametrize("kind", ["bytes", "fallback", "unigram"])
def test_a_new_token_spells_the_pieces_that_it_replaces(kind):
    tokenizer = old_tokenizer(kind)
    old = Vocabulary(tokenizer)
    assert extend_vocabulary(tokenizer, ENGLISH * 2, 40) == 40
    new = Vocabulary(tokenizer)
    for token, pieces in zip(new.tokens[len(old) :], new.older_pieces(len(old)), strict=True):
        assert "".join(old.tokens[piece] for piece in pieces) == token
    before, after = (one.encode(ENGLISH)[1] for one in (old, new))
    assert after[-1] < before[-1] and all(after[1:] - after[:-1] <= before[1:] - before[:-1])


def test_a_wordpiece_does_not_cut_an_old_word_in_more_pieces():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "un", "##happy", "##h", "##a", "##p", "##y", "##x"]
    tokenizer = tf.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)})
    extend_vocabulary(tokenizer, ["unha unha unx unx"], 10)
    assert tokenizer.tokenize("unhappy unx") == ["un", "##happy", "unx"]


def test_pairs_are_merged_by_their_current_counts():
    words = [(list("aaaa"), 2), (list("abc"), 5), (list("bc"), 2), (list("xy"), 1)]
    assert [piece.text for piece in learn_pieces(words, "abcxy", str.__add__)] == ["bc", "aa", "abc", "aaaa"]


def test_a_tokenizer_of_whole_words_is_refused():
    backend = Tokenizer(models.WordLevel({"?": 0, "a": 1}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(InputError, match="another kind"):
        extend_vocabulary(tf.PreTrainedTokenizerFast(tokenizer_object=backend), GREEK, 5)


@pytest.mark.parametrize("how", ["add_tokens", "characters", "extend"])
def test_a_corpus_matches_its_tokenizer_after_tokens_are_appended(how, tokenizer, tmp_path):
    tokenizer = copy.deepcopy(tokenizer)
    corpus = prepare(write_jsonl(tmp_path / "a.jsonl", ENGLISH), tmp_path / "corpus", tokenizer)
    before = ids(tokenizer, "Quick 中文的句子")
    if how == "extend":
        extend_vocabulary(tokenizer, GREEK, 200)
    elif how == "characters" and Vocabulary(tokenizer).family != "bytes":
        add_unknown_characters(tokenizer, ["Quick 中文的句子"])
    else:
        tokenizer.add_tokens(["句子", "Quick"])
    assert ids(tokenizer, "Quick 中文的句子") != before
    corpus.check_tokenizer(Vocabulary(tokenizer))
    with pytest.raises(InputError, match="another tokenizer"):
        corpus.check_tokenizer(Vocabulary(train_tokenizer(GREEK, 600, "bpe")))
