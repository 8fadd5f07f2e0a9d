"""Runs that the released code began, and programs that were written against it."""

import re
import runpy
import shutil
import sys

import pytest
import torch
import transformers as tf
from transformers import AutoTokenizer

from hf_pretrain import InputMethod
from hf_pretrain.cli import main

from ..launching import flags
from ..parts import distinct_documents, documents, from_hub, write_jsonl
from ..published.contract import RECIPES, publish
from ..text.tokenization.test_tokenizers import publish_digit_tokenizer
from .ranks import run
from .runs import copy_halfway, read, series, tensors, train, words


@pytest.mark.parametrize("recipe", ["bart", "causal_lm", "t5", "mlm", "pinyin", "accelerate_loop"])
def test_its_runs_resume_with_the_same_samples_and_losses(recipe, released, text, tmp_path):
    more = "--dropout 0.1" + " --optim adafactor" * (recipe == "accelerate_loop")  # The first one ignored --optim.
    train(text, old := tmp_path / "old", recipe, more=more, before=released).check()
    train(text, new := copy_halfway(old, tmp_path / "new"), recipe, more=more).check()
    assert series(new, "tokens_seen") == series(old, "tokens_seen")
    assert series(new, "eval_loss") == pytest.approx(series(old, "eval_loss"), abs=1e-4)
    if recipe != "accelerate_loop":  # It logged the mean of a window, where the Trainer logs the steps since a line.
        assert series(new) == pytest.approx(series(old), abs=1e-4)


@pytest.mark.parametrize("release", ["1a417a8"], indirect=True)
def test_its_mixtures_keep_their_length_and_stages(released, tmp_path):
    """It counted a corpus of weight 0 in an epoch."""
    files = [write_jsonl(tmp_path / f"{seed}.jsonl", distinct_documents(12, seed, 2)) for seed in range(3)]
    settings = "--num_train_epochs 1 --save_steps 2 --logging_steps 1 --save_total_limit 99 --train_weights 1 0 0"
    more = ["--train_file", *files, "--stages", '{"start": 0.5, "weights": [1, 3, 0]}']
    run("causal_lm", flags(None, old := tmp_path / "old", settings) + more, before=released).check()
    run("causal_lm", ["--output_dir", copy_halfway(old, new := tmp_path / "new"), *more[:4]]).check()
    assert series(new) == pytest.approx(series(old), abs=1e-4) and series(new, "stage") == series(old, "stage") != []


def test_its_finished_run_trains_on_and_gets_a_current_card(release, released, text, tmp_path):
    train(text, tmp_path, more="--max_steps 2", before=released).check()
    train(text, tmp_path, more="--max_steps 4").check()
    assert "| Steps | 4 |" in (tmp_path / "README.md").read_text(encoding="utf-8")
    assert [path.name for path in tmp_path.glob("*.bak*")] == ["README.md.bak"] * (release == "9e8b57f")


def test_its_pinyin_model_types(release, released, text, tmp_path):
    train(text, tmp_path, "pinyin", before=released).check()
    assert (tmp_path / "ngrams.safetensors").exists() == (release != "9e8b57f")
    assert InputMethod.from_pretrained(tmp_path).candidates("jintiantianqihenhao")[0][0] == "今天天气很好"


def test_its_restart_does_not_go_back_to_a_named_checkpoint(released, text, tmp_path):
    train(text, tmp_path, more="--max_runtime 0.1", before=released).check(75)
    more = f"--max_runtime 0.1 --skip_samples 5 --resume_from_checkpoint {tmp_path}/checkpoint-1"
    train(text, tmp_path, more=more, before=released).check(75)
    assert "checkpoint-2." in re.search("Resuming from.*", train(text, tmp_path, more=more).check(75))[0]


def run_script(path, *arguments):
    sys.argv = [str(path), *map(str, arguments)]
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("recipe", ["bart", "causal_lm", "t5", "mlm", "pinyin", "accelerate_loop"])
def test_a_copy_of_its_recipe_still_runs(recipe, released_tree, text, tmp_path):
    script = shutil.copy(released_tree / f"hf_pretrain/recipes/{recipe}.py", tmp_path / "mine.py")
    run(run_script, [script, *words(text, tmp_path / "out", recipe, 1)]).check()
    assert read(tmp_path / "out/status.json") == {"status": "finished"}


def test_its_readme_still_runs(released_tree, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_corpus.txt").write_text("\n".join(documents(30)), encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", (released_tree / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    from_hub(AutoTokenizer, "google-bert/bert-base-chinese")
    exec("\n".join(blocks), names := {})
    assert names["trainer"].state.global_step == 2


@pytest.mark.parametrize("release", ["1a417a8"], indirect=True)
@pytest.mark.parametrize(
    ("family", "kind", "more"),
    [
        ("causal", "llama", "--use_peft --bf16 --extend_vocab 9"),  # Its frozen weights were in fp32.
        ("causal", "llama", ""),  # Its tokenizer's class dropped the rule for digits.
        ("multimodal", "gemma3", "--use_peft"),  # It adapted the vision tower.
        ("multimodal", "qwen3_5", ""),  # It loaded the language model alone.
        ("encoder", "bert", "--use_peft --extend_vocab 9"),  # It did not train the output bias.
    ],
)
def test_its_continued_runs_resume_as_they_were_and_can_be_exported(family, kind, more, released, tmp_path):
    start, old, new = publish(tmp_path / "start", family, kind), tmp_path / "old", tmp_path / "new"
    if (kind, more) == ("llama", ""):
        tf.LlamaForCausalLM(tf.AutoConfig.from_pretrained(start, vocab_size=400)).save_pretrained(start)
        publish_digit_tokenizer(start)
    text = write_jsonl(tmp_path / "text.jsonl", [f"{one}  {at}" for at, one in enumerate(documents(99))])
    more += (
        f" --model_name_or_path {start} --isolate_documents false"
        if family != "encoder"
        else f" --model_name_or_path {start}"
    )
    train(text, old, RECIPES[family], more=f"{more} --learning_rate 0.01", before=released).check()
    train(text, copy_halfway(old, new), RECIPES[family], more=more).check()
    assert series(new) == pytest.approx(series(old), abs=1e-4)
    main(["export", str(old / "checkpoint-4"), "--output", str(tmp_path / "exported")])
    wanted, exported = tensors(old), tensors(tmp_path / "exported")
    torch.testing.assert_close({name: exported[name] for name in wanted}, wanted)
