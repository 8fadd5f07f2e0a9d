"""Before and after: "before" is the published model, with its own tokenizer, on the same text."""

import copy
import math
import re

import pytest
import torch
import transformers as tf

from ..cluster.runs import read
from ..launching import flags, history, run_recipe
from ..parts import CHINESE, ENGLISH, documents, make_model, make_tokenizer, write_jsonl
from .contract import publish, train

TEXTS = {"zh": "".join(CHINESE[:2]), "en": ENGLISH[0]}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A model that has learnt something, so that changing it does harm."""
    folder = tmp_path_factory.mktemp("learnt")
    text = write_jsonl(folder / "text.jsonl", documents(200))
    more = "--max_steps 40 --max_length 64 --vocab_size 300 --num_previews 0 --save_strategy no"
    assert run_recipe("causal_lm", flags(text, folder / "start", more)) == 0
    return folder / "start"


@pytest.fixture(scope="module")
def validation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("validation")
    return "--validation_file " + " ".join(str(write_jsonl(folder / f"{name}.jsonl", [TEXTS[name]])) for name in TEXTS)


def bits_per_byte(folder, text):
    """By the model's own loss. A document ends with the end token, and its first token is not predicted."""
    tokenizer, model = tf.AutoTokenizer.from_pretrained(folder), tf.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
    size = len(text.encode()) - len(tokenizer.tokenize(text)[0])
    return model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) / math.log(2) / size


def before_in_card(folder):
    rows = [re.split(r"\s*\|\s*", line)[1:-1] for line in (folder / "README.md").read_text().splitlines()]
    at = next(number for number, row in enumerate(rows) if row[:1] == ["Corpus"])
    body = rows[at + 2 : rows.index([], at)]
    return {row[0]: float(row[rows[at].index("Bits per byte before")]) for row in body}


@pytest.mark.parametrize(
    "more",
    [
        "",
        "--extend_vocab 60",
        "--use_peft --load_in_4bit",
        "--config_overrides num_hidden_layers=1",
        "--tokenizer_name",
    ],
)
def test_before_is_the_published_model_whatever_the_run_does_to_it(more, start, validation, text, tmp_path):
    if more == "--tokenizer_name":
        (grown := copy.deepcopy(tf.AutoTokenizer.from_pretrained(start))).add_tokens(["散步", "iver"])
        more += f" {grown.save_pretrained(tmp_path / 'grown') and tmp_path / 'grown'}"
    more += f" {validation} --max_length 64 --learning_rate 1e-9"
    assert [
        train("causal", start, text, tmp_path / "out", more + extra)[0] for extra in (" --max_runtime 0.01", "")
    ] == [75, 0]
    before, log = before_in_card(tmp_path / "out"), (tmp_path / "out/train.log").read_text()
    assert [before[name] for name in TEXTS] == pytest.approx(
        [bits_per_byte(start, one) for one in TEXTS.values()], abs=1e-4
    )
    assert min(before["zh"], before["en"]) < before["(pooled)"] < max(before["zh"], before["en"])
    is_changed = not more.startswith(" ")
    assert log.count("as it was published") == is_changed
    if "4bit" not in more:  # Rounding may happen to help.
        for said in (log, (tmp_path / "out/README.md").read_text()):
            assert ("The final model is worse than the starting model on zh, with" in said) == is_changed


def test_a_row_that_is_too_long_for_the_published_model_is_cut_and_loses_no_text(text, tmp_path):
    start = publish(tmp_path / "start", "causal", "gpt2", n_positions=32)
    model = tf.AutoModelForCausalLM.from_pretrained(start)
    model.lm_head.weight.data.zero_()  # Each token then costs the same, and each is a byte.
    model.save_pretrained(start)
    validation = write_jsonl(tmp_path / "zh.jsonl", ["".join(CHINESE[:3])])
    assert train("causal", start, text, tmp_path / "out", f"--extend_vocab 200 --validation_file {validation}")[0] == 0
    size = len("".join(CHINESE[:3]).encode())
    assert before_in_card(tmp_path / "out")["zh"] == pytest.approx(
        math.log2(model.config.vocab_size) * (size + 1) / size, abs=1e-4
    )


def test_a_corpus_that_joins_later_has_a_before_too(start, validation, text, tmp_path):
    assert train("causal", start, text, tmp_path, "--max_length 64")[0] == 0
    assert train("causal", start, text, tmp_path, f"{validation} --max_length 64 --max_steps 3")[0] == 0
    assert before_in_card(tmp_path)["zh"] == pytest.approx(bits_per_byte(start, TEXTS["zh"]), abs=1e-4)


def test_a_denoiser_with_new_tokens_has_no_before(text, tmp_path):
    start, out = publish(tmp_path / "start", "encoder", "bert"), tmp_path / "out"
    assert train("encoder", start, text, out, "--extend_vocab 20")[0] == 0
    card = (out / "README.md").read_text()
    assert history(out)[0]["step"] == 0 and "Loss before" not in card and 'There is no "before"' in card


def test_the_card_has_the_mixture_and_the_tokenizer_follows_a_longer_row(start, text, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", documents(60, seed=1))
    more = f"--train_file {text} {other} --train_weights 3 1 --max_length 96"
    assert train("causal", start, None, out := tmp_path / "out", more)[0] == 0
    assert (
        "## Mixture\n\n| From step | other | text |\n|---|---|---|\n| 1 | 25% | 75% |"
        in (out / "README.md").read_text()
    )
    assert train("causal", start, None, alone := tmp_path / "alone", f"{more} --max_steps 0")[0] == 0
    published = read(alone / "eval_results.json")["eval_bits_per_byte"]  # Step 0 has another RoPE.
    assert before_in_card(out)["(pooled)"] == pytest.approx(published, abs=1e-4)
    assert [read(folder / "tokenizer_config.json")["model_max_length"] for folder in (start, out)] == [64, 96]


def test_a_pinyin_model_with_overrides_starts_from_its_step_0(text, tmp_path):
    make_model("bert", make_tokenizer("wordpiece")).save_pretrained(start := tmp_path / "start")
    make_tokenizer("wordpiece").save_pretrained(start)
    more = f"--model_name_or_path {start} --config_overrides hidden_dropout_prob=0.2 --max_steps 1 --eval_runs 2"
    assert run_recipe("pinyin", flags(text, tmp_path / "out", more)) == 0
    assert "Loss before" in (tmp_path / "out/README.md").read_text()
