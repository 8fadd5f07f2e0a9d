"""--languages, for tokenizers that mark each text with a code."""

from unittest import mock

import pytest
import transformers as tf

import hf_pretrain as hp
from hf_pretrain.runner import recipe

from ..collators.test_bart import mbart_tokenizer
from ..launching import flags, run_recipe
from ..parts import distinct_documents, make_model, unigram_pieces, write_jsonl


def nllb_tokenizer():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *(piece for piece, _ in unigram_pieces())]
    return tf.NllbTokenizer(vocab={token: number for number, token in enumerate(tokens)}, tgt_lang="fra_Latn")


def command(tokenizer, folder):
    tokenizer.save_pretrained(folder / "start")
    make_model("mbart", tokenizer).save_pretrained(folder / "start")
    files = [write_jsonl(folder / f"{seed}.jsonl", distinct_documents(10, seed)) for seed in range(3)]
    more = f"--model_name_or_path {folder}/start --num_previews 0 --validation_file {files[2]}"
    return [*flags(None, folder / "run", more), "--train_file", *files[:2]]


@pytest.mark.parametrize(
    ("kind", "code"), [(tf.MBartTokenizer, "zh_CN"), (tf.MBart50Tokenizer, "zh_CN"), (tf.NllbTokenizer, "zho_Hans")]
)
def test_the_flag_is_needed_and_the_saved_tokenizer_agrees_with_the_rows(kind, code, tmp_path, capsys):
    words = command(nllb_tokenizer() if kind is tf.NllbTokenizer else mbart_tokenizer(kind), tmp_path)
    assert run_recipe("bart", [*words, "--max_steps", 1]) == 2
    assert "Give --languages" in capsys.readouterr().err

    rows, stock = [], hp.DataCollatorForBartDenoising.__call__

    def note(collator, samples):
        batch = stock(collator, samples)
        rows.extend(batch["input_ids"].tolist())
        return batch

    with mock.patch.object(hp.DataCollatorForBartDenoising, "__call__", note):
        assert run_recipe("bart", [*words, "--max_steps", 1, "--languages", code]) == 0
    for folder in ("run", "run/checkpoint-1"):
        saved = tf.AutoTokenizer.from_pretrained(tmp_path / folder)
        encoded, wanted = saved("你好", text_target="你好"), saved.convert_tokens_to_ids(code)
        assert rows and all(wanted in row for row in [*rows, encoded["input_ids"], encoded["labels"]])


def test_a_run_that_began_without_the_flag_resumes(tmp_path):
    words = command(mbart_tokenizer(tf.MBart50Tokenizer), tmp_path)
    with mock.patch.object(recipe, "require_languages"):
        assert run_recipe("bart", [*words, "--max_steps", 1]) == 0
    assert run_recipe("bart", [*words, "--max_steps", 2]) == 0
    assert (tmp_path / "run/checkpoint-2").is_dir()
