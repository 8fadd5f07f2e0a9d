"""Continued pre-training of a model that someone else has saved."""

import copy
import json
import re
import shutil

import pytest
import torch
import transformers as tf
from hf_pretrain.recipes.causal_lm import CausalArguments
from tokenizers import processors

import hf_pretrain as hp
from hf_pretrain.cli import main
from hf_pretrain.metrics.curves import changes

from ..launching import final_weights, flags, history, run_recipe
from ..loss.test_families import small_t5gemma
from ..parts import CHINESE, ENGLISH, documents, make_model, make_tokenizer, write_jsonl
from .test_recipes import read

RECIPE_OF = {"bart": "bart", "t5": "t5", "bert": "mlm", "llama": "causal_lm", "gpt2": "causal_lm"}


def tokenizer_named(name):
    """Beside the three families: byte BPE with only a start token, as Llama has, and with none, as GPT-2 has."""
    if name not in ("llama", "gpt2"):
        return make_tokenizer(name)
    backend = copy.deepcopy(make_tokenizer("bpe").backend_tokenizer)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A" if name == "llama" else "$A", special_tokens=[("<s>", 0)]
    )
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def publish(folder, kind="llama", tokenizer="llama", **changes):
    (tokenizer := tokenizer_named(tokenizer)).save_pretrained(folder)
    make_model(kind, tokenizer, **changes).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("start"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("corpora"), documents(150)
    chinese, english = ([text for text in texts if text.isascii() == side] for side in (False, True))
    return write_jsonl(folder / "zh.v2.jsonl", chinese), write_jsonl(folder / "en.jsonl", english)


def train(start, files, out, more="", recipe="causal_lm"):
    return run_recipe(recipe, [*flags(None, out, f"--model_name_or_path {start} {more}"), "--train_file", *files])


@pytest.fixture
def batches():
    seen = []

    def note(module, inputs, named, outputs):
        if module.training and hasattr(module, "generation_config"):
            seen.append(named)

    with torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True):
        yield seen


@pytest.mark.parametrize(
    ("kind", "tokenizer", "wrong", "start", "end", "decoder_start"),
    [
        ("bart", "wordpiece", {"decoder_start_token_id": 2, "eos_token_id": 0, "forced_eos_token_id": 0}, 2, 3, 2),
        ("bart", "wordpiece", {}, 2, 3, 3),
        ("bart", "bpe", {}, 0, 2, 2),
        ("t5", "wordpiece", {"decoder_start_token_id": 2, "eos_token_id": 1}, 2, 3, 2),
        ("t5", "unigram", {}, None, 1, 0),
        ("gpt2", "wordpiece", {"bos_token_id": 399, "eos_token_id": 398}, 2, 3, None),
        ("llama", "llama", {}, 0, 2, None),
        ("gpt2", "gpt2", {}, None, 2, None),
    ],
)
def test_the_batches_and_all_that_is_saved_have_one_set_of_ids(
    kind, tokenizer, wrong, start, end, decoder_start, files, batches, tmp_path
):
    folder = publish(tmp_path / "start", kind, tokenizer, **wrong)
    assert (
        train(
            folder,
            files[1:],
            out := tmp_path / "out",
            "--max_steps 2 --max_length 100 --num_previews 0",
            RECIPE_OF[kind],
        )
        == 0
    )
    rows = [row.tolist() for batch in batches for row in batch["input_ids"]]
    assert any(end in row for row in rows) and (start is None or all(row[0] == start for row in rows))
    if decoder_start is None:
        after_ends = {row[at + 1] for row in rows for at in range(len(row) - 2) if row[at] == end != row[at + 1]}
        assert (after_ends == {start}) if start is not None else (0 not in after_ends)
    else:
        assert {int(first) for batch in batches for first in batch["decoder_input_ids"][:, 0]} == {decoder_start}
    for saved in (tf.AutoConfig, tf.GenerationConfig, tf.AutoTokenizer):
        found = saved.from_pretrained(out)
        assert end in torch.tensor(found.eos_token_id) and (start is None or found.bos_token_id == start)
        assert getattr(found, "forced_eos_token_id", None) in (None, end)
        assert saved is tf.AutoTokenizer or getattr(found, "decoder_start_token_id", None) == decoder_start


def test_sampling_settings_that_cannot_be_saved_do_not_cost_the_run(start, files, tmp_path, capsys):
    folder = shutil.copytree(start, tmp_path / "start")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "temperature": 0.8, "top_p": 0.5}))
    assert train(folder, files[:1], tmp_path / "out", "--max_steps 1") == 0
    assert "Dropping temperature=0.8, top_p=0.5" in capsys.readouterr().out and final_weights(tmp_path / "out")


def test_what_cannot_be_saved_fails_before_step_1(files, tmp_path, batches):
    model, collator = (
        make_model("llama", tokenizer_named("llama")),
        hp.DataCollatorForCausalLM(tokenizer_named("llama"), 64),
    )
    model.config.note = object()
    trainer = hp.PretrainTrainer(model, hp.PretrainArguments(str(tmp_path), max_steps=1), collator, documents(9))
    batches.clear()
    with pytest.raises(hp.InputError, match="config cannot be saved"):
        trainer.train()
    assert not batches


def test_attention_and_config_flags(start, files, tmp_path, monkeypatch):
    models = []
    monkeypatch.setattr(hp.Recipe, "train", lambda self, model, *_: models.append(model))
    more = "--attn_implementation eager --config_overrides rms_norm_eps=1e-3,rope_parameters.rope_theta=500"
    assert train(start, files, tmp_path, more) == 0
    assert run_recipe("causal_lm", flags(files[0], tmp_path, "--config_overrides hidden_size=32,head_dim=8")) == 0
    config = models[0].config
    assert (config._attn_implementation, config.rms_norm_eps, config.rope_parameters["rope_theta"]) == (
        "eager",
        1e-3,
        500,
    )
    assert (models[1].config.hidden_size, models[1].config.initializer_range) == (32, pytest.approx(0.112, abs=1e-3))


def test_remote_code_runs_only_with_the_flag(start, files, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    folder, ran = shutil.copytree(start, tmp_path / "start"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers as tf\nopen({str(ran)!r}, 'w').close()\n"
        "class OwnConfig(tf.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(tf.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    (folder / "config.json").write_text(
        json.dumps(read(folder / "config.json") | {"model_type": "own", "auto_map": classes})
    )
    assert train(folder, files[:1], tmp_path / "out", "--max_steps 1") == 2
    assert "add --trust_remote_code" in capsys.readouterr().err and not ran.exists()
    assert train(folder, files[:1], tmp_path / "out", "--max_steps 1 --trust_remote_code") == 0
    assert ran.exists() and (tmp_path / "out/own.py").exists()
    assert train(folder, files[:1], tmp_path / "out", "--max_steps 2") == 2  # A checkpoint does not grant it.


def test_t5gemma_trains_from_its_config(files, tmp_path, batches):
    small_t5gemma(10).save_pretrained(tmp_path / "start")
    assert run_recipe("t5", flags(files[1], tmp_path / "out", f"--config_name {tmp_path}/start --max_steps 1")) == 0
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    first = batches[-1]["decoder_input_ids"][0, 0]
    assert model.generate(torch.tensor([[200]]), max_new_tokens=1)[0, 0] == first == model.config.decoder.bos_token_id


def test_each_corpus_has_its_results_before_and_after_and_keeps_them(start, files, tmp_path, capsys):
    assert train(start, files[:1], tmp_path / "one", "--max_steps 1") == 0
    validation = write_jsonl(tmp_path / "en.jsonl", ENGLISH)
    assert (
        train(
            start,
            files[::-1],
            out := tmp_path / "two",
            f"--max_steps 3 --learning_rate 1e-2 --validation_file {validation}",
        )
        == 0
    )
    alone, before, after = history(tmp_path / "one")[0], history(out)[0], read(out / "eval_results.json")
    assert before["step"] == 0 and before["eval_zh_loss"] == alone["eval_zh_loss"] == alone["eval_loss"]
    assert before["eval_loss"] == before["eval_en_2_loss"] != before["eval_en_loss"]
    output, card = capsys.readouterr().out, (out / "README.md").read_text()
    for name in ("zh", "en", "en_2"):
        assert after[f"eval_{name}_bits_per_byte"] < before[f"eval_{name}_bits_per_byte"]
        values = f"{before[f'eval_{name}_loss']:.4f}", f"{after[f'eval_{name}_loss']:.4f}"
        assert f"| {name} | {values[0]} | {values[1]} |" in card and re.search(
            rf"{values[0]} +{values[1]} .* {name}\n", output
        )
        assert re.search(rf"corpus: +{name}\n", output)


def test_the_pooled_loss_weighs_each_token_once(start, files, tmp_path):
    assert (
        run_recipe(
            "causal_lm",
            [*flags(None, tmp_path, f"--model_name_or_path {start} --max_steps 0"), "--validation_file", *files],
        )
        == 0
    )
    results = read(tmp_path / "eval_results.json")
    assert results["eval_loss"] == pytest.approx((results["eval_zh_loss"] + results["eval_en_loss"]) / 2, abs=2e-3)
    assert {path.name for path in tmp_path.iterdir()} == {".lock", ".evaluated.json", "train.log", "eval_results.json"}


@pytest.mark.parametrize("recipe", ["bart", "accelerate_loop"])
def test_a_run_is_evaluated_without_being_touched(recipe, files, tmp_path):
    assert run_recipe(recipe, flags(files[0], tmp_path, "--max_steps 2")) == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.name != "train.log"}
    assert run_recipe(recipe, ["--output_dir", tmp_path, "--do_train", "false"]) == 0
    assert read(tmp_path / "evaluation.json")["eval_loss"] == read(tmp_path / "eval_results.json")["eval_loss"]
    assert all(path.read_bytes() == content for path, content in before.items())


def test_the_first_releases_settings_file_still_trains(tmp_path):
    from ..launching import parse_settings

    (tmp_path / "settings.json").write_text(json.dumps({"do_train": False, "do_predict": False, "hub_timeout": 600}))
    assert parse_settings(CausalArguments, ["--config", str(tmp_path / "settings.json")])[0].trains


def test_stages_are_followed_printed_drawn_and_listed(start, files, tmp_path, batches, capsys):
    (tmp_path / "run.yaml").write_text("train_weights: [1, 0]\nstages:\n  - {start: 0.6, weights: [0, 1]}")
    more = f"--config {tmp_path}/run.yaml --max_steps 5"
    assert train(start, files, tmp_path / "whole", f"{more} --save_strategy no") == 0
    decode = tokenizer_named("llama").decode
    assert [decode(batch["input_ids"].flatten()).isascii() for batch in batches] == [False] * 3 + [True] * 2
    rows, passes = re.search(
        r"en.jsonl: .* in (\d+) rows. The run makes (\S+) passes", capsys.readouterr().out
    ).groups()
    assert float(passes) == pytest.approx(8 / int(rows), rel=0.01) and changes(history(tmp_path / "whole")) == {
        3: "stage 2"
    }
    assert (
        "en | zh |\n|---|---|---|\n| 1 | 0% | 100% |\n| 4 | 100% | 0% |" in (tmp_path / "whole/README.md").read_text()
    )
    assert [train(start, files, tmp_path / "cut", f"{more} --max_runtime 0.01") for _ in range(5)] == [75] * 4 + [0]
    assert final_weights(tmp_path / "cut") == final_weights(tmp_path / "whole")


def test_a_corpus_can_join_on_resume(start, files, tmp_path, batches):
    assert train(start, files[:1], tmp_path / "alone", "--max_steps 4") == 0
    alone = [row.tolist() for batch in batches for row in batch["input_ids"]]
    batches.clear()
    assert train(start, files[:1], tmp_path, "--max_steps 2") == 0
    assert train(start, files[::-1], tmp_path, "--max_steps 4 --train_weights 1 1 --accept_data_change") == 0
    rows = [row.tolist() for batch in batches for row in batch["input_ids"]]
    assert [row for row in rows if row in alone] == alone[:12]
    assert sum("eval_zh_loss" in line for line in history(tmp_path)) == 3
    assert changes(history(tmp_path)) == {2: "stage 2, other corpora"}


@pytest.mark.parametrize(
    ("kind", "tokenizer", "recipe"),
    [
        ("bart", "wordpiece", "bart"),
        ("t5", "unigram", "t5"),
        ("bert", "wordpiece", "mlm"),
        ("llama", "llama", "causal_lm"),
        ("bart", "bpe", "accelerate_loop"),
    ],
)
def test_lora_keeps_only_adapters_resumes_exactly_and_ends_as_a_stock_model(kind, tokenizer, recipe, files, tmp_path):
    from peft import PeftModel

    start, whole, cut = publish(tmp_path / "start", kind, tokenizer), tmp_path / "whole", tmp_path / "cut"
    more = "--use_peft --lora_r 2 --max_steps 3 --learning_rate 1e-2 --num_previews 1"
    assert train(start, files[:1], whole, more, recipe) == 0
    assert [train(start, files[:1], cut, more + extra, recipe) for extra in (" --max_runtime 0.01", "")] == [75, 0]
    assert final_weights(cut) == final_weights(whole) != final_weights(start)
    assert [path.name for path in whole.glob("checkpoint-3/*.safetensors")] == ["adapter_model.safetensors"]
    assert not [path for path in whole.glob("[ac]*/*") if str(tmp_path).encode() in path.read_bytes()]

    kind = type(make_model(kind, tokenizer_named(tokenizer)))
    inputs = {"input_ids": torch.tensor([[150, 151]]), "labels": torch.tensor([[150, 151]])}
    merged, apart = (
        kind.from_pretrained(whole),
        PeftModel.from_pretrained(kind.from_pretrained(start), whole / "adapter"),
    )
    torch.testing.assert_close(merged(**inputs).logits, apart(**inputs).logits, atol=1e-5, rtol=0)

    words = flags(files[0], tmp_path / "again", f"--model_name_or_path {whole}/checkpoint-3 --max_steps 0")
    assert run_recipe(recipe, words) == 0
    assert read(tmp_path / "again/eval_results.json")["eval_loss"] == pytest.approx(
        read(whole / "eval_results.json")["eval_loss"], abs=1e-5
    )


def test_a_script_can_add_adapters_itself(start, files, tmp_path):
    from peft import LoraConfig, get_peft_model

    with hp.Recipe(CausalArguments, flags(files[0], tmp_path, f"--model_name_or_path {start} --max_steps 2")) as recipe:
        collator = hp.DataCollatorForCausalLM(recipe.load_tokenizer(), **recipe.collator_options)
        model = get_peft_model(recipe.load_model(tf.AutoModelForCausalLM, collator, None), LoraConfig(r=2))
        recipe.train(model, collator, *recipe.load_windows(collator, "tokens"))
    assert type(tf.AutoModelForCausalLM.from_pretrained(tmp_path)) is tf.LlamaForCausalLM
    assert final_weights(tmp_path) != final_weights(start) and (tmp_path / "adapter/adapter_config.json").exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--use_peft --lora_target_modules q_proj v_prj", "names 'v_prj'.* It has: embed_tokens, q_proj"),
        ("--lora_r 4", "no effect without --use_peft"),
        ("--dtype bfloat16", "--bf16"),
        ("--config_overrides hiden_size=8", "no such field"),
        ("--config_overrides hidden_size=32", "Check --config_overrides"),
        ('--config_overrides rope_scaling={"type":"yarn"}', "not valid.*factor"),
        ('--config_overrides rope_scaling={"type":"su"}', "rope type 'su'. Choose from"),
        ("--config_overrides rope_scaling=4", "Write it like"),
        ("--tokenizer_kind bpe", "for a tokenizer that the run trains"),
        ("--attn_implementation fastest", "Check --attn_implementation"),
        ('--stages [{"start":0.5,"weights":[1]}]', "one for each of the 2 corpora"),
        ('--stages [{"start":0.9,"weights":[1,1]},{"start":5,"weights":[1,2]}]', "overlap"),
        ('--stages [{"start":50,"weights":[1,1]}]', "when the run is over"),
    ],
)
def test_bad_input_gets_one_message_and_overwrites_nothing(more, message, start, files, tmp_path, capsys):
    assert train(start, files, tmp_path, f"--max_steps 10 {more}") == 2
    (error,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("error:"))
    assert re.search(message, error) and {path.name for path in tmp_path.iterdir()} <= {".lock", "train.log"}


@pytest.mark.parametrize(
    ("kind", "tokenizer"),
    [("llama", "llama"), ("gpt2", "wordpiece"), ("bart", "wordpiece"), ("t5", "wordpiece"), ("bert", "wordpiece")],
)
def test_generate_shows_what_a_model_has_learnt(kind, tokenizer, tmp_path, capsys):
    start, text = publish(tmp_path / "start", kind, tokenizer), write_jsonl(tmp_path / "a.jsonl", CHINESE[:1] * 60)
    more = f"--max_steps {120 if kind == 't5' else 40} --learning_rate 2e-2 --num_previews 0"
    more += " --mlm_probability 0.3" * (kind == "bert")
    more += f" --validation_share 0 --validation_file {write_jsonl(tmp_path / 'other.jsonl', CHINESE[1:])}"
    assert train(start, [text], tmp_path / "out", more, RECIPE_OF[kind]) == 0
    capsys.readouterr()
    main(["generate", str(tmp_path / "out"), "今天天" if kind in ("llama", "gpt2") else "今天天气很<mask>。"])
    assert ("好" if kind == "t5" else "今天天气很好") in capsys.readouterr().out


def test_corpora_keep_their_names_and_held_out_rows_whatever_joins_them(start, files, tmp_path):
    chinese = write_jsonl(tmp_path / "train.jsonl", ["".join(CHINESE) + "。" * number for number in range(12)])
    (tmp_path / "en").mkdir()
    tiny = write_jsonl(tmp_path / "en/train.jsonl", ENGLISH)
    assert train(start, [chinese], out := tmp_path / "out", "--max_steps 1 --learning_rate 0") == 0
    assert train(start, [tiny, chinese], out, f"--max_steps 2 --accept_data_change --validation_file {files[1]}") == 0
    first, last = history(out)[0], history(out)[-1]
    assert last["eval_train_loss"] == first["eval_train_loss"] and "eval_en_loss" in last


def test_lora_on_a_tied_head_is_refused(files, tmp_path, capsys):
    start = publish(tmp_path / "start", tie_word_embeddings=True)
    assert train(start, files, tmp_path / "out", "--use_peft --lora_target_modules q_proj lm_head") == 2
    assert "'lm_head', whose weight is tied" in capsys.readouterr().err


YARN = {"factor": 3.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("kind", "override", "expected"),
    [
        ("llama", f"rope_scaling={json.dumps({'rope_type': 'yarn'} | YARN)}", {"rope_type": "yarn"} | YARN),
        ("llama", 'rope_scaling={"type": "linear", "factor": 2.0}', {"rope_type": "linear", "factor": 2}),
        ("llama", 'rope_scaling={"type": "linear", "factor": 2.0},rope_scaling=null', {"rope_type": "default"}),
        ("llama", "rope_theta=5e5", {"rope_type": "default", "rope_theta": 5e5}),
        ("gemma3_text", 'rope_scaling={"rope_type": "linear", "factor": 8.0}', {"rope_type": "linear", "factor": 8}),
    ],
)
def test_rope_as_model_cards_spell_it_is_merged_into_the_config(kind, override, expected, files, tmp_path):
    own = {"rope_type": "default", "rope_theta": 3e5}
    rope = {"full_attention": dict(own), "sliding_attention": dict(own)} if "gemma" in kind else dict(own)
    start = publish(tmp_path / "start", kind, rope_parameters=rope, head_dim=8)
    words = flags(files[0], tmp_path / "out", f"--model_name_or_path {start} --max_steps 1 --num_previews 0")
    assert run_recipe("causal_lm", [*words, "--config_overrides", override]) == 0
    saved = read(tmp_path / "out/config.json")["rope_parameters"]
    assert saved.get("full_attention", saved) == own | expected and saved.get("sliding_attention", own) == own


@pytest.mark.parametrize("kind", ["gpt2", None])
def test_with_a_bert_tokenizer_a_prompt_is_encoded_as_in_training(kind, files, batches, tmp_path):
    start = publish(tmp_path / "start", "gpt2", "wordpiece")
    more = f"--{'model_name_or_path' if kind else 'tokenizer_name'} {start} --max_steps 1 --num_previews 0"
    assert run_recipe("causal_lm", flags(files[0], out := tmp_path / "out", more)) == 0
    tokenizer, own = tf.AutoTokenizer.from_pretrained(out), make_tokenizer("wordpiece")
    assert dict(tokenizer("今天")) == {"input_ids": own("今天").input_ids[:-1], "attention_mask": [1] * 3}
    assert batches[0]["input_ids"][0, 0] == own.cls_token_id
    assert tf.GenerationConfig.from_pretrained(out).eos_token_id == own.sep_token_id


@pytest.mark.parametrize("special", [True, False])
def test_added_tokens_in_the_text_train_or_are_named(special, start, batches, tmp_path_factory, tmp_path, capsys):
    text = tmp_path_factory.getbasetemp() / "gaps.jsonl"  # Both cases share it, and so could share a cached corpus.
    text.exists() or write_jsonl(text, [f"Ferry {number} left <|gap|> at dawn." for number in range(200)])
    (grown := tokenizer_named("llama")).add_tokens(["<|gap|>"], special_tokens=special)
    grown.save_pretrained(tmp_path / "grown")
    assert train(start, [text], tmp_path / "out", f"--tokenizer_name {tmp_path}/grown --max_steps 1") == 0
    assert bool(re.search(r"warning: .*<\|gap\|> 200 times.*special_tokens=False", capsys.readouterr().out)) == special
    assert (len(grown) - 1 in batches[0]["input_ids"]) != special
