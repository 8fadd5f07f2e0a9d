import json
import re
import shutil

import numpy as np
import pytest
import transformers as tf
from hf_pretrain.recipes.bart import BartArguments

from hf_pretrain import PinyinInputModel
from hf_pretrain.cli import main
from hf_pretrain.runner.settings.hardware import hardware_defaults

from ..collators.test_bart import mbart_tokenizer
from ..launching import final_weights, flags, history, parse_settings, run_recipe
from ..parts import CHINESE, ENGLISH, counting_tokenizer, documents, make_model, make_tokenizer, write_jsonl

RECIPES = {
    "bart": tf.AutoModelForSeq2SeqLM,
    "causal_lm --isolate_documents": tf.AutoModelForCausalLM,
    "t5 --objective ul2": tf.AutoModelForSeq2SeqLM,
    "mlm --architecture roberta": tf.AutoModelForMaskedLM,
    "pinyin --eval_runs 3": PinyinInputModel,
    "accelerate_loop": tf.AutoModelForSeq2SeqLM,
}


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("recipe", RECIPES)
def test_three_starts_and_an_exact_resume(recipe, text_file, tmp_path, monkeypatch, capsys):
    name, _, own = recipe.partition(" ")
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    settings = f"{own} --max_steps 3 --dropout 0.1 --gradient_accumulation_steps 2"
    assert run_recipe(name, flags(text_file, whole, settings)) == 0
    assert {path.name for path in whole.iterdir()} >= {
        "checkpoint-3",
        "trainer_state.json",
        "train.log",
        "loss.png",
        "README.md",
    }
    assert read(whole / "eval_results.json").keys() >= {"eval_loss", "eval_perplexity", "eval_accuracy"}
    assert re.search(
        r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d Model: .* parameters", (whole / "train.log").read_text(), re.MULTILINE
    )
    assert any("accuracy" in line for line in history(whole))

    assert run_recipe(name, flags(text_file, cut, f"{settings} --max_runtime 0.1")) == 75
    assert read(cut / "status.json")["status"] == "stopped" and not (cut / "model.safetensors").exists()
    moved = shutil.copy(text_file, tmp_path / "moved.jsonl")
    for _ in range(2):  # The second time it is finished, and trains no further step.
        assert run_recipe(name, flags(moved, cut, settings)) == 0
        assert final_weights(cut) == final_weights(whole)

    monkeypatch.chdir(whole)
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", (whole / "README.md").read_text(), re.DOTALL)[1])
    assert capsys.readouterr().out.strip()

    trained = RECIPES[recipe].from_pretrained(whole).get_input_embeddings().weight
    for start, kept in (("model_name_or_path", True), ("config_name", False)):
        assert (
            run_recipe(
                name,
                flags(text_file, tmp_path / start, f"{own} --{start} {whole} --max_steps 1 --learning_rate 0 --seed 1"),
            )
            == 0
        )
        assert RECIPES[recipe].from_pretrained(tmp_path / start).get_input_embeddings().weight.equal(trained) == kept


@pytest.mark.parametrize("recipe", ["bart", "causal_lm", "t5", "mlm --architecture modernbert", "pinyin --eval_runs 3"])
def test_the_default_needs_no_network(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("It reached for the network."))
    name, _, own = recipe.partition(" ")
    assert run_recipe(name, flags(None, tmp_path, f"{own} --max_steps 1")) == 0


def test_the_plain_loop_trains_as_the_trainer_does(text_file, tmp_path):
    runs = []
    for name in ("bart", "accelerate_loop"):
        run_recipe(name, flags(text_file, tmp_path / name, "--max_steps 4 --gradient_accumulation_steps 2"))
        runs.append(read(tmp_path / name / "eval_results.json")["eval_loss"])
    assert runs[0] == pytest.approx(runs[1], abs=1e-5)


def test_one_seed_fixes_everything_and_saved_settings_repeat_a_run(text_file, tmp_path):
    import torch

    try:
        assert run_recipe("bart", flags(text_file, tmp_path / "a", "--max_steps 2 --full_determinism --seed 3")) == 0
        assert run_recipe("bart", ["--config", tmp_path / "a/settings.json", "--output_dir", tmp_path / "b"]) == 0
    finally:
        torch.use_deterministic_algorithms(False)
    run_recipe("bart", flags(text_file, tmp_path / "c", "--max_steps 2 --seed 4"))
    assert final_weights(tmp_path / "a") == final_weights(tmp_path / "b") != final_weights(tmp_path / "c")
    config, tokenizer = tf.AutoConfig.from_pretrained(tmp_path / "a"), tf.AutoTokenizer.from_pretrained(tmp_path / "a")
    ids = config.pad_token_id, config.bos_token_id, config.eos_token_id, config.decoder_start_token_id
    assert tokenizer.convert_ids_to_tokens(ids) == [
        "[PAD]",
        "[CLS]",
        "[SEP]",
        "[SEP]",
    ] and config.init_std == pytest.approx(0.056, abs=1e-3)


def test_text_is_prepared_again_only_when_it_changes(tmp_path, capsys):
    text, prepared = write_jsonl(tmp_path / "a.jsonl", documents(50)), []
    for number in range(3):
        if number == 2:
            write_jsonl(text, documents(50, seed=1))
        run_recipe("bart", flags(text, tmp_path / str(number), "--max_steps 1"))
        prepared.append("Preparing" in capsys.readouterr().err)
    assert prepared == [True, False, True]
    settings = (tmp_path / "0/settings.json").read_bytes()
    assert run_recipe("bart", flags(text, tmp_path / "0", "--max_steps 2")) == 2
    assert "it is now that of" in capsys.readouterr().err and (tmp_path / "0/settings.json").read_bytes() == settings


def test_a_mixture_of_text_and_token_files(corpus, text_file, tmp_path, capsys):
    np.concatenate(list(corpus)).astype("<u2").tofile(tmp_path / "a.bin")
    more = f"--dtype uint16 --tokenizer_name {corpus.path}/tokenizer --train_weights 2 1 1 --max_tokens 2000"
    assert (
        run_recipe(
            "bart", [*flags(None, tmp_path / "out", more), "--train_file", text_file, corpus.path, tmp_path / "a.bin"]
        )
        == 0
    )
    assert capsys.readouterr().out.count("passes over it") == 3
    assert 1800 < history(tmp_path / "out")[-2]["tokens_seen"] < 2200


def test_mbart_with_a_language_for_each_corpus(tmp_path, capsys):
    (tokenizer := mbart_tokenizer(tf.MBartTokenizer)).save_pretrained(tmp_path / "start")
    make_model("mbart", tokenizer).save_pretrained(tmp_path / "start")
    files = write_jsonl(tmp_path / "zh.jsonl", CHINESE * 2), write_jsonl(tmp_path / "en.jsonl", ENGLISH * 9)
    more = f"--model_name_or_path {tmp_path}/start --preset mbart --languages zh_CN en_XX --temperature 3 --max_steps 1"
    assert run_recipe("bart", [*flags(None, tmp_path / "out", more), "--train_file", *files]) == 0
    output = capsys.readouterr().out
    assert re.search("。</s> ?zh_CN", output) and re.search("</s> ?en_XX", output)


def test_unknown_characters_can_be_added_to_a_trained_model(text_file, tmp_path):
    (tokenizer := make_tokenizer("wordpiece")).save_pretrained(tmp_path / "start")
    make_model("bart", tokenizer).save_pretrained(tmp_path / "start")
    text = write_jsonl(tmp_path / "a.jsonl", [text + "鑫" for text in documents(30)])
    assert (
        run_recipe(
            "bart",
            flags(
                text, tmp_path / "out", f"--model_name_or_path {tmp_path}/start --add_unknown_characters --max_steps 1"
            ),
        )
        == 0
    )
    extended = tf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert extended.tokenize("鑫") == ["鑫"] and len(extended) > len(tokenizer)
    assert tf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out").final_logits_bias.shape[1] == len(extended)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--train_file missing.txt", "missing.txt does not exist"),
        ("--train_file empty.txt", "no text in empty.txt"),
        ("--train_file broken.jsonl", "broken.jsonl, line 2"),
        ("--train_file short.txt", "too small"),
        ("--text_column body", "no column 'body'"),
        ("--mask_ratio 30", "mask_ratio is 30"),
        ("--tokenizer_name maskless", "no mask token"),
        ("--model_name_or_path start --tokenizer_name larger", "beyond the model's vocabulary"),
        ("--model_name_or_path start --max_length 200", "128 positions"),
        ("--output_dir start", "holds a model"),
        ("--resume_from_checkpoint nowhere", "does not exist"),
        ("--mask_ration 0.2", "Did you mean --mask_ratio"),
        ("--config typo.toml", "'learning_rat'. Did you mean learning_rate"),
        ("--learning_rate nan", "finite"),
        ("--max_steps many", "invalid int"),
    ],
)
def test_bad_input_gets_one_message_and_overwrites_nothing(more, message, text_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, content in {
        "empty.txt": "",
        "broken.jsonl": '{"text": "a"}\n{',
        "short.txt": "一。\n二。",
        "typo.toml": "learning_rat = 1",
    }.items():
        (tmp_path / name).write_text(content)
    make_tokenizer("wordpiece").save_pretrained("start")
    make_model("bart", make_tokenizer("wordpiece")).save_pretrained("start")
    make_tokenizer("bpe").save_pretrained("larger")
    tf.PreTrainedTokenizerFast(tokenizer_file="larger/tokenizer.json", eos_token="</s>").save_pretrained("maskless")
    before = final_weights("start")
    assert run_recipe("bart", flags(text_file, "out", more)) == 2
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error:")]
    assert len(errors) == 1 and message in errors[0]
    assert final_weights("start") == before and {path.name for path in tmp_path.glob("out/*")} <= {".lock", "train.log"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.toml",
            'learning_rate = 1e-4\nmax_steps = 5\ntrain_file = "a b.txt"\nwhole_word = false\nsave_strategy = "no"',
        ),
        ("a.yaml", "learning_rate: 1e-4\nmax-steps: 5\ntrain_file: [a b.txt]\nwhole_word: no\nsave_strategy: no"),
        (
            "a.JSON",
            '\ufeff{"learning_rate": 1e-4, "max_steps": 5.0,'
            '"train_file": ["a b.txt"], "whole_word": false, "save_strategy": "no"}',
        ),
    ],
)
def test_config_files_and_flags_that_win(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    args, _ = parse_settings(BartArguments, ["--config", str(tmp_path / name), "--max_steps", "9"])
    assert (args.learning_rate, args.max_steps, args.train_file, args.whole_word, args.save_strategy) == (
        1e-4,
        9,
        ["a b.txt"],
        False,
        "no",
    )


@pytest.mark.parametrize(
    ("exported", "given", "bf16"),
    [("no", {}, True), ("fp16", {}, False), ("no", {"bf16": False}, False), ("no", {"fp16": True}, False)],
)
def test_a_recent_gpu_gets_bf16_unless_a_precision_is_named(exported, given, bf16, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", exported)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (9, 0))
    monkeypatch.setattr("hf_pretrain.runner.settings.hardware.is_torch_tf32_available", lambda: True)
    assert hardware_defaults(given).get("bf16", False) == bf16


def test_report_compares_runs_finished_or_not(text_file, tmp_path, capsys):
    run_recipe("bart", flags(text_file, tmp_path / "甲 $a$", "--max_steps 2"))
    run_recipe("bart", flags(text_file, tmp_path / "b", "--max_steps 2 --max_runtime 0.1"))
    pictures = set()
    for axis in ("step", "tokens", "time"):
        main(
            ["report", str(tmp_path / "甲 $a$"), str(tmp_path / "b"), "--by", axis, "--output", str(tmp_path / "a.png")]
        )
        pictures.add((tmp_path / "a.png").read_bytes())
    assert len(pictures) == 3 and re.search(r"^ +2 .* 甲 \$a\$\n +1 .* b$", capsys.readouterr().out, re.MULTILINE)


def test_each_real_file_trains(real_data, tmp_path):
    files = [*sorted(real_data.glob("zh/*.jsonl")), real_data / "en/books.jsonl", real_data / "pinyin/dev.sent"]
    more = f"--max_documents 3 --max_steps 2 --train_weights {' '.join('1' * len(files))}"
    assert run_recipe("causal_lm", [*flags(None, tmp_path, more), "--train_file", *files]) == 0
    assert (tmp_path / "train.log").read_text().count("passes over it") == 8


def test_a_real_megatron_file_trains(real_data, tmp_path):
    counting_tokenizer(250_680).save_pretrained(tmp_path / "tokenizer")  # As many ids as the one that wrote it.
    more = f"--tokenizer_name {tmp_path}/tokenizer --max_steps 1 --save_strategy no --max_eval_samples 2"
    assert run_recipe("bart", flags(real_data / "megatron", tmp_path / "out", more)) == 0


@pytest.mark.parametrize("name", ["bart", "accelerate_loop"])
def test_skipping_from_a_named_checkpoint_with_another_batch_and_restarts(name, tmp_path):
    text, out = write_jsonl(tmp_path / "a.jsonl", CHINESE[:1] * 24), tmp_path / "out"
    more = "--num_train_epochs 1 --max_runtime 0.1 --validation_share 0"
    more += f" --validation_file {write_jsonl(tmp_path / 'other.jsonl', CHINESE[1:])}"
    assert run_recipe(name, flags(text, out, more)) == 75
    more += " --gradient_accumulation_steps 2"
    more += f" --skip_samples 5 --resume_from_checkpoint {out}/checkpoint-1"
    assert [run_recipe(name, flags(text, out, more)) for _ in range(3)] == [75, 75, 0]  # 4 + 8 + 8 + 8 of 24 rows.
    assert '"samples": 33' in (out / "checkpoint-4/trainer_state.json").read_text()


def test_a_trained_causal_tokenizer_adds_nothing_to_a_prompt(text_file, tmp_path):
    run_recipe("causal_lm", flags(text_file, tmp_path, "--max_steps 1"))
    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path)
    assert dict(tokenizer("a")) == {"input_ids": tokenizer.convert_tokens_to_ids(["a"]), "attention_mask": [1]}
