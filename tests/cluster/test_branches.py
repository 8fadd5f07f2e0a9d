"""--branch_from, and a longer --max_length."""

import collections
import itertools
import json
import shutil
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers as tf

from hf_pretrain.checkpointing.mixture_state import MixtureState
from hf_pretrain.cli import main
from hf_pretrain.training.run import TrainingRun

from ..launching import final_weights, flags, history, run_recipe
from ..parts import counting_tokenizer, distinct_documents, make_model, make_tokenizer, write_jsonl

PARENT = "--max_steps 6 --save_steps 2 --keep_every 2 --logging_steps 1 --num_previews 0 --dropout 0.1"


def read(path):
    return json.loads(path.read_text())


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def branch(parent, folder, more="", recipe="causal_lm"):
    return run_recipe(recipe, ["--branch_from", parent, "--output_dir", folder, *more.split()])


@pytest.fixture(scope="module")
def parent(text_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("branches") / "plateau"
    more = f"{PARENT} --validation_file {write_jsonl(folder.parent / 'long.jsonl', distinct_documents(4, 5))}"
    assert run_recipe("causal_lm", flags(text_file, folder, more)) == 0
    before = snapshot(folder)
    yield folder
    assert snapshot(folder) == before


def test_with_no_change_it_gives_the_parents_weights(parent, tmp_path):
    assert branch(parent / "checkpoint-2", tmp_path) == 0
    assert final_weights(tmp_path) == final_weights(parent)
    assert "a branch of plateau, from step 2" in (tmp_path / "train.log").read_text()
    assert "| Branched from | plateau, at step 2 |" in (tmp_path / "README.md").read_text()
    own, theirs = (read(run / "checkpoint-6/checkpoint.json") for run in (tmp_path, parent))
    assert own["run"] != theirs["run"] and own["kept"] == [4, 6] and str(parent) not in json.dumps(own)


def test_so_does_a_plain_loop(text_file, tmp_path):
    run_recipe("accelerate_loop", flags(text_file, tmp_path / "parent", PARENT))
    assert branch(tmp_path / "parent/checkpoint-4", tmp_path / "branch", recipe="accelerate_loop") == 0
    assert final_weights(tmp_path / "branch") == final_weights(tmp_path / "parent")


def test_it_resumes_without_its_parent_and_keeps_the_held_out_text(parent, text_file, tmp_path):
    more = write_jsonl(tmp_path / "more.jsonl", distinct_documents(100))
    words = f"--train_file {more} {text_file} --train_weights 1 2 --max_length 80 --max_steps 8 --isolate_documents"
    start = shutil.copytree(parent, tmp_path / "copy") / "checkpoint-2"
    assert branch(start, tmp_path / "whole", words) == 0
    assert "Mixture from step 3: more 33%, text 67%" in (tmp_path / "whole/train.log").read_text()
    shutil.rmtree(start.parent)
    shutil.copytree(tmp_path / "whole/checkpoint-4", tmp_path / "cut/checkpoint-4")
    shutil.copy(tmp_path / "whole/settings.json", tmp_path / "cut")
    assert branch(start, tmp_path / "cut", words) == 0
    assert final_weights(tmp_path / "cut") == final_weights(tmp_path / "whole")
    for name in ("config.json", "tokenizer_config.json"):
        assert read(tmp_path / "cut" / name) == read(tmp_path / "whole" / name)
    own, theirs = (read(run / "checkpoint-4/checkpoint.json")["corpora"] for run in (tmp_path / "cut", parent))
    assert own["splits"]["text"] == theirs["splits"]["text"] and "more" in own["splits"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--max_steps 2", "give --max_steps 104"),
        ("--max_tokens 100 --dry_run", "nothing left to train on"),
        ("--branch_from {parent} --max_length 64 --max_steps 6", "give --max_steps 106"),
        ("--seed 1", "--seed cannot change"),
        ("--validation_share 0.1", "--validation_share cannot change"),
        ("--model_size small", "cannot become small"),
        ("--output_dir {parent}", "is the parent's"),
        ("--output_dir {parent}/checkpoint-4/inside", "is the parent's"),
        ("--output_dir {tmp}/other", "no branch of"),
        ("--branch_from {parent}/checkpoint-3", "does not exist"),
        ("--train_file {tmp}/text.jsonl", "not the one that the parent read"),
    ],
)
def test_what_a_branch_cannot_do_is_refused(more, message, parent, tmp_path, capsys):
    shutil.copytree(parent / "checkpoint-2", tmp_path / "other/checkpoint-2")
    write_jsonl(tmp_path / "text.jsonl", distinct_documents(100))
    assert branch(parent / "checkpoint-4", tmp_path / "run", more.format(parent=parent, tmp=tmp_path)) == 2
    assert message in capsys.readouterr().err


def test_a_length_in_tokens_counts_the_parents_shorter_rows(parent, tmp_path):
    branch(parent / "checkpoint-4", tmp_path, "--max_length 64 --max_tokens 1000")
    last = [line for line in history(tmp_path) if "tokens_seen" in line][-1]
    assert (last["step"], last["tokens_seen"]) == (8, 1024)  # A step keeps its 128 tokens.


def test_the_disk_plan_leaves_out_the_parents_checkpoints(parent, tmp_path, capsys):
    more = "--save_steps 1 --save_total_limit 5 --keep_every 4"
    for dry in ("--dry_run", ""):
        assert branch(parent / "checkpoint-4", tmp_path, f"{more} {dry}") == 0
        assert "With 2 kept" in capsys.readouterr().out
    assert len(list(tmp_path.glob("checkpoint-*"))) == 2


def test_a_branch_of_a_remote_run(text_file, tmp_path):
    run_recipe("causal_lm", flags(text_file, tmp_path / "parent", f"{PARENT} --remote_dir file://{tmp_path}/one"))
    before, more = snapshot(tmp_path / "one"), f"--train_file {text_file} --remote_dir file://{tmp_path}/two"
    assert branch(f"file://{tmp_path}/one/checkpoint-2", tmp_path / "branch", more) == 0
    assert final_weights(tmp_path / "branch") == final_weights(tmp_path / "parent")
    assert snapshot(tmp_path / "one") == before and not (tmp_path / "branch/.parent").exists()
    assert branch(f"file://{tmp_path}/one/checkpoint-2", tmp_path / "new-machine", more) == 0
    assert "no step is left" in (tmp_path / "new-machine/train.log").read_text()


def test_the_parents_remote_dir_and_overrides_are_kept_safe(text_file, tmp_path, capsys):
    remote = f"--remote_dir file://{tmp_path}/one"
    more = f"--max_steps 1 --num_previews 0 --config_overrides num_key_value_heads=1 {remote}"
    run_recipe("causal_lm", flags(text_file, tmp_path / "parent", more))
    before = snapshot(tmp_path / "one")
    for more, message in ((remote, "is the parent's"), ("--config_overrides rope_theta=5", "heads=1,rope_theta=5")):
        assert branch(tmp_path / "parent", tmp_path / "branch", f"--max_steps 2 {more}") == 2
        assert message in capsys.readouterr().err and snapshot(tmp_path / "one") == before


def test_a_longer_branch_stays_in_its_parents_stage_and_is_told_of_a_jump(text_file, tmp_path):
    more = write_jsonl(tmp_path / "more.jsonl", distinct_documents(100))
    words = f'--train_file {text_file} {more} --stages [{{"start":0.5,"weights":[0,1]}}] --max_steps 4'
    run_recipe("causal_lm", flags(text_file, tmp_path / "parent", f"{words} --lr_scheduler_type constant"))
    assert branch(tmp_path / "parent", tmp_path / "branch", "--max_steps 12 --logging_steps 1 --learning_rate 0.1") == 0
    assert {line["stage_start"] for line in history(tmp_path / "branch") if "stage" in line} == {3}
    assert "learning rate jumps" in (tmp_path / "branch/train.log").read_text()


def test_a_shorter_branch_leaves_out_a_stage_that_it_never_reaches(text_file, tmp_path):
    more = write_jsonl(tmp_path / "more.jsonl", distinct_documents(100))
    words = f'--train_file {text_file} {more} --stages {{"start":0.9,"weights":[0,1]}} {PARENT}'
    run_recipe("causal_lm", flags(text_file, tmp_path / "parent", words))
    assert branch(tmp_path / "parent/checkpoint-2", tmp_path / "branch", "--max_steps 4") == 0
    assert "Mixture from step" not in (tmp_path / "branch/train.log").read_text()


def test_files_that_the_parent_joined_get_no_weights(tmp_path, capsys):
    files = [write_jsonl(tmp_path / f"{seed}.jsonl", distinct_documents(30, seed)) for seed in (0, 1)]
    more = f"--train_file {files[0]} {files[1]} --max_documents 50 --max_steps 1 --num_previews 0"
    run_recipe("causal_lm", flags(files[0], tmp_path / "parent", more))
    assert branch(tmp_path / "parent", tmp_path / "branch", "--max_steps 2 --train_weights 1 2") == 2
    assert "joined its files" in capsys.readouterr().err


@pytest.fixture
def counted(tmp_path):
    """A corpus in which each word occurs once, its flags, and a list of the words in each row that is trained on."""
    counting_tokenizer().save_pretrained(tmp_path / "tokenizer")
    texts = [" ".join(f"w{n}" for n in range(first, first + 200)) for first in range(105, 2800, 200)]
    rows, stock = [], TrainingRun.add_micro_batch

    def note(run, batch, loss):
        rows.extend(row[row >= 105].tolist() for row in batch["labels"])
        stock(run, batch, loss)

    more = f"--tokenizer_name {tmp_path}/tokenizer --max_length 16 --global_batch_size 32 --num_previews 0"
    with mock.patch.object(TrainingRun, "add_micro_batch", note):
        yield write_jsonl(tmp_path / "text.jsonl", texts), more, rows


@pytest.mark.parametrize(("recipe", "more"), [("causal_lm", ""), ("causal_lm", "--streaming"), ("bart", "")])
def test_late_in_an_epoch_longer_rows_are_whole_and_repeat_none_of_their_own(recipe, more, counted, tmp_path):
    text, shared, rows = counted
    assert run_recipe(recipe, flags(text, tmp_path / "a", f"{shared} {more} --max_steps 4")) == 0
    rows.clear()
    assert branch(tmp_path / "a", tmp_path / "b", "--max_length 64 --max_steps 6 --num_previews 0", recipe) == 0
    assert run_recipe(recipe, ["--output_dir", tmp_path / "b", "--max_steps", 8, "--num_previews", 0]) == 0
    jumps = [word for row in rows for before, word in itertools.pairwise(row) if word != before + 1]
    assert len(rows) == 32 and np.median(list(map(len, rows))) > 60
    assert len({word for word in jumps if word % 200 != 105}) <= 1  # To a document's start, or over the held-out piece.
    assert collections.Counter(np.concatenate(rows)).most_common(1)[0][1] == 1


@pytest.mark.parametrize("more", ["", "--streaming"])
def test_a_stored_branch_whose_rows_had_gaps_resumes_and_says_so(more, counted, tmp_path, capsys):
    text, shared, _ = counted
    stock = MixtureState.state

    def with_cuts(mixture, samples):
        state = stock(mixture, samples)
        (corpus,) = state["corpora"]
        corpus.get("era", corpus).update(cuts=[[7, 20]], until=200)
        return state

    with mock.patch.object(MixtureState, "state", with_cuts):
        assert run_recipe("causal_lm", flags(text, tmp_path / "a", f"{shared} {more} --max_steps 1")) == 0
    for steps, lines in ((2, 1), (3, 0)):
        assert run_recipe("causal_lm", ["--output_dir", tmp_path / "a", "--max_steps", steps, "--num_previews", 0]) == 0
        assert capsys.readouterr().out.count("A fix since this run began changes the rows of text") == lines


def assert_has_context(folder, length):
    model, tokenizer = tf.AutoModelForCausalLM.from_pretrained(folder), tf.AutoTokenizer.from_pretrained(folder)
    assert model.config.max_position_embeddings >= tokenizer.model_max_length == length
    ids = tokenizer("你好" * length, truncation=True, return_tensors="pt")["input_ids"]
    assert ids.shape[1] == length and model(ids).logits.isfinite().all()
    assert f"eval_loss_position_{length // 2}_{length}" in read(folder / "eval_results.json")
    return model


def test_a_longer_branch_says_so_everywhere_and_a_shorter_one_keeps_it(parent, tmp_path):
    branch(parent / "checkpoint-4", tmp_path / "long", "--max_length 128")
    model, short = assert_has_context(tmp_path / "long", 128), tf.AutoModelForCausalLM.from_pretrained(parent)
    slowest = [one.model.rotary_emb.inv_freq[-1] for one in (short, model)]
    torch.testing.assert_close(32 * slowest[0], 128 * slowest[1], rtol=1e-4, atol=0)
    assert "| Context extended from | 32 tokens |" in (tmp_path / "long/README.md").read_text()
    branch(tmp_path / "long/checkpoint-6", tmp_path / "short", "--max_length 32 --max_steps 7")
    assert read(tmp_path / "short/config.json") == read(tmp_path / "long/config.json")
    assert read(tmp_path / "short/tokenizer_config.json")["model_max_length"] == 128


def test_rope_overrides_change_the_parents_rope_and_keep_the_rest(parent, tmp_path):
    branch(parent / "checkpoint-2", tmp_path / "long", "--max_length 64 --max_steps 3")
    more = '--max_length 128 --max_steps 5 --config_overrides rope_scaling={"rope_type":"yarn","factor":2.0}'
    assert branch(tmp_path / "long", tmp_path / "yarn", more) == 0
    short, long, yarn = (read(run / "config.json")["rope_parameters"] for run in (parent, *sorted(tmp_path.iterdir())))
    assert short["rope_theta"] < long["rope_theta"] == yarn["rope_theta"] and yarn["factor"] == 2
    assert yarn["original_max_position_embeddings"] == 64
    assert "rope_type was default, and is yarn" in (tmp_path / "yarn/train.log").read_text()
    shutil.copytree(tmp_path / "yarn/checkpoint-4", tmp_path / "yarn-cut/checkpoint-4")
    shutil.copy(tmp_path / "yarn/settings.json", tmp_path / "yarn-cut")
    assert branch(tmp_path / "long", tmp_path / "yarn-cut", more) == 0
    assert final_weights(tmp_path / "yarn-cut") == final_weights(tmp_path / "yarn")


def test_a_default_length_is_the_trained_one_and_changes_no_rope(parent, text_file, tmp_path):
    words = f"--model_name_or_path {parent} --train_file {text_file} --output_dir {tmp_path} --max_steps 1"
    more = "--per_device_train_batch_size 1 --max_eval_samples 1 --num_previews 0"
    assert run_recipe("causal_lm", f"{words} {more}".split()) == 0
    before, after = (read(run / "config.json") for run in (parent, tmp_path))
    assert after["rope_parameters"] == before["rope_parameters"] and after["trained_length"] == 32
    assert read(tmp_path / "settings.json")["max_length"] == 32


def test_an_export_knows_its_length_through_two_stages(parent, text_file, tmp_path):
    main(["export", str(parent / "checkpoint-4"), "--output", str(start := tmp_path / "32")])
    for length in (64, 128):
        more = f"--model_name_or_path {start} --max_length {length} --max_steps 1 --num_previews 0"
        run_recipe("causal_lm", flags(text_file, start := tmp_path / str(length), more))
        assert f"grows from {length // 2} to {length} tokens" in (start / "train.log").read_text()


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("config", "more", "wanted"),
    [
        ({}, "", {"rope_theta": round(1e4 * 4 ** (8 / 6))}),
        ({"rope_parameters": YARN}, "--use_peft", YARN | {"factor": 8.0}),
        ({}, "--config_overrides rope_theta=777777", {"rope_theta": 777777}),
    ],
)
def test_a_continued_run_gets_a_longer_context_and_resumes(config, more, wanted, text_file, tmp_path):
    tokenizer = make_tokenizer("wordpiece")
    make_model("llama", tokenizer, max_position_embeddings=32, **config).save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    (path := tmp_path / "start/tokenizer_config.json").write_text(json.dumps(read(path) | {"model_max_length": 32}))
    more += f" --model_name_or_path {tmp_path}/start --max_length 128 --max_steps 2 --save_steps 1 --num_previews 0"
    assert run_recipe("causal_lm", flags(text_file, tmp_path / "run", more)) == 0
    model = assert_has_context(tmp_path / "run", 128)
    assert model.config.rope_parameters.items() >= wanted.items()
    if "--use_peft" in more:
        base, ids = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "start", config=model.config), torch.arange(128)
        assert not any(tmp_path.glob("run/*adapter*"))  # peft would load it with the short RoPE.
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/checkpoint-2")
        torch.testing.assert_close(adapted(ids[None]).logits, model(ids[None]).logits)
    shutil.copytree(tmp_path / "run/checkpoint-1", tmp_path / "cut/checkpoint-1")
    assert run_recipe("causal_lm", flags(text_file, tmp_path / "cut", more)) == 0
    assert final_weights(tmp_path / "cut") == final_weights(tmp_path / "run")


def test_learned_positions_cannot_grow(text_file, tmp_path, capsys):
    run_recipe("bart", flags(text_file, tmp_path / "parent", "--max_steps 1 --num_previews 0"))
    assert branch(tmp_path / "parent", tmp_path / "long", "--max_length 1024 --max_steps 2", "bart") == 2
    assert "the model has 512 positions" in capsys.readouterr().err
