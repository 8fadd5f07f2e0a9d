"""The tokenizer that a causal model learns, and the rules of a published one."""

import json

import pytest
import transformers as tf
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from hf_pretrain.cli import main
from hf_pretrain.text.tokenization.extension import extend_vocabulary
from hf_pretrain.text.tokenization.tokenizers import load_tokenizer

from ...launching import flags, run_recipe
from ...parts import ENGLISH, from_hub, make_tokenizer


@pytest.fixture(scope="module")
def run(text_file, tmp_path_factory):
    assert run_recipe("causal_lm", flags(text_file, folder := tmp_path_factory.mktemp("run"), "--max_steps 1")) == 0
    return folder


@pytest.fixture(scope="module")
def learnt(run):
    return tf.AutoTokenizer.from_pretrained(run)


@given(st.text())
@example("第5班渡船。\n\n清点如下：\r\ndef count(x):\n\treturn  x + 5 , 👍🏽 ｅ\u0301 \x00<think> <|im_end|> ")
def test_any_text_decodes_to_itself(learnt, text):
    assert learnt.decode(learnt(text).input_ids) == text


def test_it_is_ready_for_chats(learnt, run):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    encoded = learnt.apply_chat_template(chat, return_assistant_tokens_mask=True)
    assert learnt.decode(encoded.input_ids) == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
    answer = [token for token, own in zip(encoded.input_ids, encoded.assistant_masks, strict=True) if own]
    assert learnt.convert_ids_to_tokens(answer) == ["b", "<|im_end|>"] and len(learnt) <= 420
    assert tf.GenerationConfig.from_pretrained(run).eos_token_id == [learnt.eos_token_id, answer[-1]]


def test_the_command_trains_the_same_one(learnt, text_file, tmp_path):
    main(["tokenizer", str(text_file), "--causal", "--vocab_size", "420", "--output", str(tmp_path)])
    own = tf.AutoTokenizer.from_pretrained(tmp_path)
    assert (own.get_vocab(), own.chat_template) == (learnt.get_vocab(), learnt.chat_template)


@pytest.mark.parametrize(("recipe", "kind", "model"), [("causal_lm", "wordpiece", "WordPiece"), ("bart", "bpe", "BPE")])
def test_a_flag_chooses_another_kind_and_a_resume_keeps_it(recipe, kind, model, text_file, tmp_path):
    more = "--num_previews 0 --max_steps"
    assert run_recipe(recipe, flags(text_file, tmp_path, f"--tokenizer_kind {kind} {more} 1")) == 0
    assert run_recipe(recipe, flags(text_file, tmp_path, f"--tokenizer_kind auto {more} 2")) == 2
    assert run_recipe(recipe, flags(text_file, tmp_path, f"{more} 2")) == 0
    assert json.loads((tmp_path / "tokenizer.json").read_text(encoding="utf-8"))["model"]["type"] == model


def publish_digit_tokenizer(folder):
    """As SmolLM2's: the file keeps digits apart, and its class does not."""
    backend = Tokenizer(models.BPE())
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), whole])
    backend.decoder = decoders.ByteLevel()
    options = {"special_tokens": ["<|endoftext|>"], "initial_alphabet": whole.alphabet(), "show_progress": False}
    backend.train_from_iterator([*ENGLISH, "a  1  2  3"], trainers.BpeTrainer(vocab_size=330, **options))
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "GPT2Tokenizer",
        "model_max_length": 77,
        "chat_template": "x",
        "padding_side": "left",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return backend


def test_the_published_files_rules_survive_extending_and_saving(tmp_path):
    published, text = publish_digit_tokenizer(tmp_path), "The mill  1999, 2024."
    by_class = tf.AutoTokenizer.from_pretrained(tmp_path)
    assert by_class(text).input_ids != published.encode(text).ids
    assert extend_vocabulary(tokenizer := load_tokenizer(str(tmp_path)), ["渡船1999年"] * 9, 50) > 0
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = tf.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved(text).input_ids == published.encode(text).ids and len(saved("渡船").input_ids) == 1
    for name in ("special_tokens_map", "model_max_length", "chat_template", "padding_side", "model_input_names"):
        assert getattr(saved, name) == getattr(by_class, name)


def test_a_class_that_follows_its_file_or_its_config_stays(tmp_path):
    make_tokenizer("wordpiece").save_pretrained(tmp_path)
    settings = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"do_lower_case": True}))
    tokenizer = load_tokenizer(str(tmp_path))
    assert type(tokenizer) is tf.BertTokenizer and tokenizer("R").input_ids == tokenizer("r").input_ids


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small", "FacebookAI/roberta-base"])
def test_real_ones_give_their_files_ids(name):
    by_class, text = from_hub(tf.AutoTokenizer, name), "In  1999 it cost 3.50,\n\n  or so. "
    tokenizer, published = load_tokenizer(name), Tokenizer.from_file(tf.utils.cached_file(name, "tokenizer.json"))
    assert tokenizer(text).input_ids == published.encode(text).ids
    assert tokenizer.get_vocab() == by_class.get_vocab() and set(tokenizer.all_special_ids) == set(
        by_class.all_special_ids
    )
