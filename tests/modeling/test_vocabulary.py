"""A model's vocabulary grows with its tokenizer."""

import copy
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers as tf

from hf_pretrain import InputError
from hf_pretrain.runner import tokenizer as choice
from hf_pretrain.runner.model import grow_embeddings

from ..launching import flags, run_recipe
from ..loss.test_families import small_t5gemma
from ..parts import make_model, make_tokenizer

OLD = make_tokenizer("bpe")


def settings(start, **changes):
    plain = {"extend_vocab": 0, "add_unknown_characters": False, "trust_remote_code": False}
    named = {"model_name_or_path": str(start), "tokenizer_name": "given", "resume_from_checkpoint": None}
    return SimpleNamespace(**plain | named | changes)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    OLD.save_pretrained(folder)
    make_model("llama", OLD).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "padding", "tied"),
    [
        ("llama", 0, False),
        ("llama", 1, True),
        ("qwen2", 8, False),
        ("bert", 0, True),
        ("roberta", 0, True),
        ("bart", 0, True),
        ("bart", 0, False),
        ("t5", 0, True),
    ],
)
def test_new_rows_start_from_their_pieces(kind, padding, tied, start):
    model = make_model(kind, OLD, vocab_size=len(OLD) + padding, tie_word_embeddings=tied)

    def tables():
        state, rows = model.state_dict(), model.config.vocab_size
        return {name: one.squeeze(0) for name, one in state.items() if rows in one.shape}

    for table in tables().values():
        table.normal_()  # Biases start at zero, which any init would match.
    before = {name: table.clone() for name, table in tables().items()}
    (grown := copy.deepcopy(OLD)).add_tokens(["渡船", "ferry"])
    state = torch.get_rng_state()
    assert grow_embeddings(model, grown, settings(start)) == range(len(OLD), len(OLD) + 2)
    assert torch.equal(state, torch.get_rng_state()) and model.config.vocab_size == len(OLD) + max(padding, 2)
    assert tables().keys() == before.keys()
    pieces = OLD("ferry", add_special_tokens=False).input_ids
    weights = 0.5 ** torch.arange(len(pieces))
    for name, table in tables().items():
        assert torch.equal(table[: len(OLD)], before[name][: len(OLD)])
        torch.testing.assert_close(table[len(OLD) + 1], weights @ before[name][pieces] / weights.sum(), msg=name)


def test_both_halves_of_t5gemma_grow(start):
    model = tf.AutoModelForSeq2SeqLM.from_config(small_t5gemma(len(OLD)))
    (grown := copy.deepcopy(OLD)).add_tokens(["ferry"])
    ids = torch.tensor([[5, *grow_embeddings(model, grown, settings(start))]])
    assert model(input_ids=ids, decoder_input_ids=ids).logits.shape == (1, 2, len(OLD) + 1)
    assert model.config.encoder.vocab_size == model.config.decoder.vocab_size == len(OLD) + 1


def test_changed_ids_are_refused_unless_the_run_began_with_them(start):
    model, other = make_model("llama", OLD), make_tokenizer("wordpiece")
    with pytest.raises(InputError, match=r"id 0 was '<s>' and is '\[PAD\]'"):
        grow_embeddings(model, other, settings(start))
    assert not grow_embeddings(model, other, settings(start, resume_from_checkpoint="checkpoint-1"))


def test_a_model_with_no_tokenizer_of_its_own(start, tmp_path):
    (model := make_model("llama", OLD, vocab_size=len(OLD) + 8)).save_pretrained(tmp_path)
    assert not grow_embeddings(model, OLD, settings(tmp_path))
    (grown := copy.deepcopy(OLD)).add_tokens(["ferry"])
    args = settings(tmp_path, tokenizer_name=str(start), extend_vocab=1)
    assert list(grow_embeddings(model, grown, args)) == [len(OLD)]


def test_tokens_are_learnt_once_and_a_resume_takes_them_from_the_checkpoint(start, text_file, tmp_path, monkeypatch):
    more = f"--model_name_or_path {start} --extend_vocab 5000 --max_steps 2 --save_steps 1 --max_length 8"
    first = tmp_path / "first"
    assert run_recipe("causal_lm", flags(text_file, first, more)) == 0
    log, tokenizer = (first / "train.log").read_text(), tf.AutoTokenizer.from_pretrained(first)
    assert "Tokens per character" in log and f"only {len(tokenizer) - len(OLD)} to learn" in log
    assert tf.AutoConfig.from_pretrained(first).vocab_size == len(tokenizer) > len(OLD)

    monkeypatch.delattr(choice, "extend_vocabulary")
    assert run_recipe("causal_lm", flags(text_file, tmp_path / "cached", f"{more} --max_steps 0")) == 0
    monkeypatch.setenv("HF_PRETRAIN_CACHE", str(tmp_path / "empty"))
    shutil.copytree(first / "checkpoint-1", tmp_path / "resumed" / "checkpoint-1")
    assert run_recipe("causal_lm", flags(text_file, tmp_path / "resumed", more)) == 0
    assert (tmp_path / "resumed/model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()


def test_token_files_have_no_text_to_learn_from(start, corpus, tmp_path, capsys):
    assert run_recipe("causal_lm", flags(corpus.path, tmp_path, f"--model_name_or_path {start} --extend_vocab 5")) == 2
    assert "token files have none" in capsys.readouterr().err


def test_a_trained_tokenizer_feeds_generate(text_file, tmp_path):
    assert run_recipe("bart", flags(text_file, tmp_path, "--max_steps 1")) == 0
    tokenizer, model = tf.AutoTokenizer.from_pretrained(tmp_path), tf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    inputs = tokenizer("今天天气很好。" * 400, truncation=True, return_tensors="pt")
    assert isinstance(tokenizer, tf.BertTokenizer) and inputs.input_ids.shape == (1, 32)
    assert len(model.generate(**inputs, max_new_tokens=2)) == 1
