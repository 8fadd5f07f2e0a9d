"""A run that any release has stored resumes with its own command, and today's code does the rest."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForMultimodalLM, AutoTokenizer

import hf_pretrain as hp
from hf_pretrain.checkpointing.checkpoint import Checkpoint
from hf_pretrain.checkpointing.manifest import FORMAT_VERSION
from hf_pretrain.cli import main
from hf_pretrain.runner.settings.arguments import SHAPES, Shape
from scripts.freeze_release import TINY, order_of, text_of

from .frozen import FORMATS, command, interrupt, made, noted, unpack
from .launching import history, run_recipe
from .parts import distinct_documents, write_jsonl

FIX = "A fix since this run began changes the rows"
NEW_SPLIT = "holds out new documents"


@pytest.fixture(autouse=True)
def stored(release, tmp_path, monkeypatch):
    unpack(release, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(SHAPES, "tiny", Shape(*TINY))


@pytest.fixture
def loaded():
    """Of the last start: its stream and the ordinary ids that it trains on and holds out, or the order of its eras."""
    load_windows = hp.Recipe.load_windows
    found = {}

    def noting(recipe, collator, *more):
        train, held_out = load_windows(recipe, collator, *more)
        special = set(collator.tokenizer.all_special_ids)
        if recipe.args.streaming:
            found["order"] = order_of(train)
        else:
            found.update(stream=train, trained=text_of(train.datasets, special))
            found.update(held_out=text_of(held_out.datasets, special))
        return train, held_out

    with mock.patch.object(hp.Recipe, "load_windows", noting):
        yield found


def start(name, more="", status=0):
    recipe, words = command(name)
    assert run_recipe(recipe, [*words, "--num_threads", "1", *more.split()]) == status


def series(folder, key):
    return [line[key] for line in history(folder) if key in line]


def eval_loss(folder):
    return json.loads((folder / "eval_results.json").read_text())["eval_loss"]


def passages(ids):
    return {tuple(ids[at : at + 16]) for at in range(len(ids) - 15)}


def assert_same_weights(folder, other):
    """Another CPU may round in another way. The gradient of a key's bias is nothing but such rounding.

    Releases decayed `A_log`.
    """
    ours, theirs = (load_file(one / "model.safetensors") for one in (folder, other))
    names = [name for name in theirs if not name.endswith(("k_proj.bias", "key.bias", "A_log"))]
    for name in names:
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=1e-4, msg=name)


UNTOUCHED = [
    *made("bart", "t5", "mlm", "causal", "loop", "two_files", "validated", "decoder_start", "digits", "lora"),
    *made("language_only", "vision_lora", "streamed", "streamed_tokens"),
    *[(release, name) for release, name in made("prepared", "copies", "pinyin") if FORMATS[release] > 1],
]


@pytest.mark.parametrize(("release", "name"), UNTOUCHED)
def test_a_run_that_no_fix_touches_ends_as_it_did(release, name, loaded, capsys):
    folder, finished = interrupt(name)
    assert Checkpoint.open(folder / "checkpoint-2").manifest["format_version"] == FORMATS[release]
    start(name)
    output = capsys.readouterr().out
    assert f"Resuming from {folder}/checkpoint-2" in output and FIX not in output and NEW_SPLIT not in output
    assert series(folder, "tokens_seen")[:4] == series(finished, "tokens_seen")[:4]
    assert eval_loss(folder) == pytest.approx(eval_loss(finished), abs=1e-4)
    assert_same_weights(folder, finished)
    if name != "pinyin":
        assert noted(name).items() <= loaded.items()
    manifest = Checkpoint.open(folder / "checkpoint-4").manifest
    assert manifest["format_version"] == FORMAT_VERSION and "switches" not in manifest


@pytest.mark.parametrize(
    ("release", "name", "keeps_held_out"),
    [
        ("9e8b57f", "prepared", True),  # Its rows had no start token.
        ("9e8b57f", "copies", True),  # It trained on copies of held-out documents.
        ("9e8b57f", "splits", False),  # It read the test split too.
        ("1a417a8", "wiki", False),  # It read `&amp;`.
    ],
)
def test_a_run_whose_rows_a_fix_changes_resumes_and_says_so(name, keeps_held_out, loaded, capsys):
    folder, finished = interrupt(name)
    start(name)
    output = capsys.readouterr().out
    assert output.count(FIX) == 1 and (NEW_SPLIT in output) != keeps_held_out
    assert series(folder, "loss")[:2] == series(finished, "loss")[:2] and series(folder, "step")[:4] == [1, 2, 3, 4]
    assert Checkpoint.open(folder / "checkpoint-4").position.samples == 16
    assert ("unknown" in (folder / "README.md").read_text(encoding="utf-8")) == (name != "prepared")
    if keeps_held_out:
        held_out = noted(name)["held_out"]
        assert loaded["held_out"] == held_out and passages(held_out).isdisjoint(passages(loaded["trained"]))
    start(name, "--max_steps 5")
    assert FIX not in capsys.readouterr().out


@pytest.mark.parametrize("release", ["9e8b57f"])
def test_a_pinyin_run_of_format_1_keeps_every_nth_document_held_out():
    folder, _ = interrupt("pinyin")
    texts = [json.loads(line)["text"] for line in Path("sentences.jsonl").read_text(encoding="utf-8").splitlines()]
    with mock.patch.object(hp.Recipe, "streams", autospec=True, side_effect=hp.Recipe.streams) as streams:
        start("pinyin")
    (recipe, *_), _ = streams.call_args
    _, (held_out,) = recipe.load_texts(recipe.load_tokenizer())
    assert list(held_out) == texts[1::10] and series(folder, "step")[:4] == [1, 2, 3, 4]


@pytest.mark.parametrize("release", ["1a417a8"])
def test_a_run_whose_epoch_counted_an_unused_corpus_keeps_its_length():
    folder, finished = interrupt("unused")
    start("unused", "--max_runtime 0.01", status=75)
    start("unused")
    assert_same_weights(folder, finished)


@pytest.mark.parametrize(
    ("release", "name", "more"),
    [
        *[(release, name, "") for release, name in made("bart")],
        ("9e8b57f", "prepared", "--max_length 20"),
        ("9e8b57f", "copies", "--validation_share 0.2"),
        ("9e8b57f", "splits", "--train_file splits/test.jsonl"),
        ("1a417a8", "wiki", "--max_documents 30"),
    ],
)
def test_a_users_change_of_the_data_is_still_refused(name, more, capsys):
    interrupt(name)
    write_jsonl(Path("text.jsonl"), distinct_documents(41, sentences=3))
    start(name, more, status=2)
    assert "--accept_data_change" in capsys.readouterr().err


@pytest.mark.parametrize("release", FORMATS)
def test_a_branch_has_todays_behaviour(loaded):
    """It gets start tokens, is free to compile, and keeps its parent's held-out text."""
    start("prepared", "--branch_from runs/prepared/checkpoint-2 --output_dir branch --max_steps 5")
    settings = json.loads(Path("branch/settings.json").read_text())
    assert settings["torch_compile"] is None and settings["background_save"] is None
    start_token = json.loads(Path("branch/config.json").read_text())["bos_token_id"]
    assert {loaded["stream"][number]["input_ids"][0] for number in range(20)} == {start_token}
    assert loaded["held_out"] == noted("prepared")["held_out"]
    assert Checkpoint.open(Path("branch/checkpoint-5")).position.samples == 20


@pytest.mark.parametrize("release", ["9e8b57f"])
def test_a_branch_of_a_loop_of_format_1_keeps_adamw_without_its_settings_file(capsys):
    Path("runs/loop/settings.json").unlink()
    recipe, words = command("loop")
    at = words.index("--validation_share")  # A branch may not give one that it cannot compare.
    branch = "--branch_from runs/loop/checkpoint-2 --output_dir branch --accept_data_change --num_threads 1"
    assert run_recipe(recipe, [*words[:at], *words[at + 2 :], *branch.split()]) == 0
    assert "began with AdamW" in capsys.readouterr().out
    assert Checkpoint.open(Path("branch/checkpoint-4")).identity["optim"] == "adamw"


@pytest.mark.parametrize("release", ["b269c9e"])
def test_a_remote_run_resumes_on_a_new_disk():
    finished = Path("runs/remote").rename("finished")
    start("remote", "--max_steps 6")
    assert series(Path("runs/remote"), "loss")[:4] == series(finished, "loss")
    assert Checkpoint.open(Path("bucket/checkpoint-6")).position.samples == 24


@pytest.mark.parametrize("release", FORMATS)
def test_a_finished_run_trains_on(release):
    """The first release did not sign its card, so that may be the user's work."""
    start("bart", "--max_steps 5")
    assert series(Path("runs/bart"), "step")[-1] == 5
    steps = 4 if FORMATS[release] == 1 else 5
    assert f"| Steps | {steps} |" in Path("runs/bart/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("release", FORMATS)
def test_a_finished_run_takes_no_other_rate_and_no_other_runs_checkpoint(capsys):
    start("bart")
    start("bart", "--learning_rate 0.5", status=2)
    assert "cannot take --learning_rate 0.5" in capsys.readouterr().err
    start("two_files", "--resume_from_checkpoint runs/copies/checkpoint-2", status=2)
    assert "holds another run" in capsys.readouterr().err and not any(Path("runs").glob("*/set-aside"))


@pytest.mark.parametrize("release", ["9e8b57f"])
def test_the_file_that_identifies_its_command_outlives_a_start_that_saves_nothing():
    folder, finished = interrupt("bart")
    with mock.patch.object(hp.PretrainTrainer, "training_step", side_effect=KeyboardInterrupt):
        assert run_recipe(*command("bart")) == 130
    assert (folder / "settings.json").read_bytes() == (finished / "settings.json").read_bytes()


@pytest.mark.parametrize("release", ["9e8b57f"])
def test_a_validation_file_that_it_has_read_as_training_text_has_no_known_overlap():
    folder, _ = interrupt("splits")
    start("splits", "--validation_file splits/test.jsonl --accept_data_change")
    assert "| test | unknown |" in (folder / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("release", FORMATS)
def test_a_restart_does_not_go_back_to_a_named_checkpoint(capsys):
    folder, finished = interrupt("bart")
    more = f"--max_runtime 0.01 --resume_from_checkpoint {folder}/checkpoint-2"
    start("bart", more, status=75)
    capsys.readouterr()
    start("bart", more)
    assert f"Resuming from {folder}/checkpoint-3" in capsys.readouterr().out
    assert_same_weights(folder, finished)


@pytest.mark.parametrize("release", ["9e8b57f"])
def test_the_command_of_format_1_is_known_by_its_settings_file():
    checkpoint = Checkpoint.open(Path("runs/bart/checkpoint-2"))
    assert checkpoint.was_saved_by({"max_steps": 4, "train_file": ["text.jsonl"]})
    assert not checkpoint.was_saved_by({"max_steps": 5, "train_file": ["text.jsonl"]})


def exported(name):
    main(["export", f"runs/{name}/checkpoint-2", "--output", "exported"])
    return load_file("exported/model.safetensors")


@pytest.mark.parametrize(("release", "name"), made("sharded"))
def test_shards_are_exported_whole(name):
    """The run `fsdp` is the same one, with whole tensors."""
    torch.testing.assert_close(exported(name), load_file("runs/fsdp/checkpoint-2/model.safetensors"))


@pytest.mark.parametrize("release", ["9e8b57f"])
def test_accelerates_own_files_are_exported():
    stored = torch.load("runs/fsdp/checkpoint-2/pytorch_model_fsdp.bin")
    torch.testing.assert_close(exported("fsdp"), stored, rtol=0, atol=0)


@pytest.mark.parametrize("release", ["1a417a8"])
def test_an_adapter_is_exported_as_peft_merges_it():
    base = AutoModelForMultimodalLM.from_pretrained("gemma3")
    PeftModel.from_pretrained(base, "runs/vision_lora/checkpoint-2").merge_and_unload().save_pretrained("merged")
    torch.testing.assert_close(exported("vision_lora"), load_file("merged/model.safetensors"))


@pytest.mark.parametrize("release", FORMATS)
def test_a_corpus_opens_whole():
    tokenizer = AutoTokenizer.from_pretrained("corpus/tokenizer")
    texts = [tokenizer.decode(document[:-1]).replace(" ", "") for document in hp.TokenCorpus("corpus")]
    assert texts == [json.loads(line)["text"] for line in Path("text.jsonl").read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("release", FORMATS)
def test_a_pinyin_model_types(release):
    """The first release had no n-grams, and no user dictionary."""
    assert Path("runs/pinyin/ngrams.safetensors").exists() == (FORMATS[release] > 1)
    ime = hp.InputMethod.from_pretrained("runs/pinyin")
    assert ime.candidates("jintiantianqihenhao")[0][0] == "今天天气很好"
    if FORMATS[release] > 1:
        taught = hp.InputMethod.from_pretrained("runs/pinyin", user_dictionary="phrases.txt")
        before, after = (dict(one.candidates("jiangheyuan"))["江河园"] for one in (ime, taught))
        assert after > before
