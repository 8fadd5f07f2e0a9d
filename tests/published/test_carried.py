"""The tensors and files of a starting model that a run does not train."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from hf_pretrain.checkpointing.carried import add_tensors
from hf_pretrain.cli import main

from ..cluster.runs import read
from ..hub.test_hub import hub  # noqa: F401
from ..launching import flags, launch
from .contract import publish, train
from .tiny import SIZE, byte_tokenizer, logits, tiny_model

FILES = {"preprocessor_config.json": "{}", "LICENSE": "Terms.", "1_Pooling/config.json": "{}", "tokenizer.model": "x"}
FILES["speech/voices.txt"] = "No pattern of ours knows it."
CARD = "---\nlicense: other\nlicense_name: own-terms\nlicense_link: LICENSE\nbase_model: someone/else\n---\nTheir card."


def add_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


@pytest.mark.parametrize("more", ["", "--use_peft", "--extend_vocab 5"])
def test_each_file_is_kept_or_the_log_says_why_not(more, text, tmp_path):
    start, out = publish(tmp_path / "start", "multimodal", "gemma3"), tmp_path / "out"
    add_files(start, FILES | {"README.md": CARD, "onnx/model.onnx": "old", "optimizer.pt": "old", ".env": "key"})
    add_files(start, {"special_tokens_map.json": "{}"})
    (start / "link").symlink_to(start / "speech")
    assert train("multimodal", start, text, out, more)[0] == 0
    main(["export", str(out / "checkpoint-2"), "--output", str(tmp_path / "exported")])
    main(["export", str(out), "--output", str(tmp_path / "copy")])
    reasons = "".join(line for line in (out / "train.log").read_text().splitlines() if "Not kept, since" in line)
    lost = ["onnx", "optimizer.pt", ".env", "link", "special_tokens_map.json", *["tokenizer.model"] * ("vocab" in more)]
    for folder in (out, tmp_path / "exported", tmp_path / "copy"):
        assert all(name in reasons and not (folder / name).exists() for name in lost)
        assert all((folder / name).read_text() == FILES[name] for name in FILES.keys() - lost)
        card = (folder / "README.md").read_text()
        assert "base_model: start\n" in card and "license: other\nlicense_name: own-terms\n" in card
        assert ("| Added tokens | 5, from id" in card) == ("vocab" in more) and str(tmp_path) not in card


def test_a_users_own_file_of_the_same_name_stays(llama, text, tmp_path, capsys):
    add_files(llama, {"LICENSE": "Theirs."})
    add_files(out := tmp_path / "out", {"LICENSE": "Mine."})
    assert train("causal", llama, text, out)[0] == 0
    assert (out / "LICENSE").read_text() == "Mine." and f"Keeping {out}/LICENSE" in capsys.readouterr().out


@pytest.mark.parametrize("more", ["", "--use_peft", "--use_peft --bf16"])
@pytest.mark.parametrize("kind", [tf.BertForPreTraining, tf.BertModel])
def test_a_berts_pooler_and_other_heads_are_kept(kind, more, text, tmp_path):
    (model := kind(tiny_model("encoder", "bert").config)).save_pretrained(start := tmp_path / "start")
    byte_tokenizer("<s> $A </s>").save_pretrained(start)
    assert train("encoder", start, text, out := tmp_path / "out", more)[0] == 0
    main(["export", str(out / "checkpoint-2"), "--output", str(tmp_path / "exported")])
    for folder in (out, tmp_path / "exported"):
        final, report = kind.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"]
        assert torch.equal(final.base_model.pooler.dense.weight, model.base_model.pooler.dense.weight)


def test_an_unused_table_grows_with_the_vocabulary_and_a_tied_copy_does_not_come_back(text, tmp_path):
    start, out = publish(tmp_path / "start", "causal", "llama", tie_word_embeddings=True), tmp_path / "out"
    stored = load_file(start / "model.safetensors")
    table = stored["model.embed_tokens.weight"]
    others = {"mtp.head.weight": table.clone(), "lm_head.weight": table.clone(), "mtp.norm.weight": torch.rand(32)}
    save_file(
        stored | others | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(8)}, start / "model.safetensors"
    )
    assert train("causal", start, text, out, "--extend_vocab 5 --use_peft --learning_rate 0")[0] == 0
    final = load_file(out / "model.safetensors")
    assert (
        final.keys() - stored.keys() == {"mtp.head.weight", "mtp.norm.weight"}
        and len(final["mtp.head.weight"]) == SIZE + 5
    )
    assert torch.equal(final["mtp.head.weight"], final["model.embed_tokens.weight"])
    assert "the model computes them: model.layers.*.self_attn.rotary_emb.inv_freq" in (out / "train.log").read_text()


def test_unused_tensors_that_share_their_memory_in_a_bin_file_are_both_kept(llama, text, tmp_path):
    stored, shared = load_file(llama / "model.safetensors"), torch.rand(3)
    torch.save(stored | {"mtp.a": shared, "mtp.b": shared}, llama / "pytorch_model.bin")
    (llama / "model.safetensors").unlink()
    assert train("causal", llama, text, out := tmp_path / "out")[0] == 0
    main(["export", str(out / "checkpoint-2"), "--output", str(tmp_path / "exported")])
    for folder in (out, tmp_path / "exported"):
        assert load_file(folder / "model.safetensors").keys() - stored.keys() == {"mtp.a", "mtp.b"}


@pytest.mark.parametrize(("more", "status"), [("", 0), ("--use_peft --bf16", 2)])
def test_a_start_that_changes_during_the_run_is_noticed(more, status, llama, text, tmp_path, monkeypatch, capsys):
    def replace_start(run):
        (llama / "LICENSE").unlink()
        tiny_model("causal", "llama", initializer_range=0.1).save_pretrained(llama)

    add_files(llama, {"LICENSE": "Terms."})
    monkeypatch.setattr("hf_pretrain.runner.recipe.leave_if_stopped", replace_start)
    assert train("causal", llama, text, out := tmp_path / "out", more)[0] == status
    assert ("trained on other weights" if status else "LICENSE is gone") in "".join(capsys.readouterr())
    assert (out / "model.safetensors").exists() != (out / "adapter/adapter_model.safetensors").exists()


def test_layers_that_an_override_removes_are_named(llama, text, tmp_path, capsys):
    assert train("causal", llama, text, tmp_path / "out", "--config_overrides num_hidden_layers=1")[0] == 0
    assert not any(".layers.1." in name for name in load_file(tmp_path / "out/model.safetensors"))
    assert "the changed config has no place for them: model.layers.*." in capsys.readouterr().out


def test_tensors_join_a_model_of_several_files(tmp_path):
    tiny_model("causal", "llama").save_pretrained(tmp_path, max_shard_size="40KB")
    add_tensors(tmp_path, {"extra": torch.ones(3)})
    assert torch.equal(
        load_file(tmp_path / read(tmp_path / "model.safetensors.index.json")["weight_map"]["extra"])["extra"],
        torch.ones(3),
    )
    assert tf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)[1]["unexpected_keys"] == {
        "extra"
    }


def test_an_export_on_another_machine_fetches_what_it_carries(hub, llama, text, tmp_path):  # noqa: F811
    save_file(load_file(llama / "model.safetensors") | {"mtp.weight": torch.ones(2)}, llama / "model.safetensors")
    hub.add_commit("main", "Theirs", {path.name: path.read_bytes() for path in llama.iterdir()} | {"NOTICE": b"x"})
    more = "--model_name_or_path them/model --max_steps 1"
    launch("recipes/causal_lm.py", flags(text, tmp_path / "out", more), env={"HF_HOME": str(tmp_path / "one")})
    words = [Path(sys.executable).with_name("hf-pretrain"), "export", "out/checkpoint-1", "--output", "model"]
    subprocess.run(words, check=True, cwd=tmp_path, env=os.environ | {"HF_HOME": str(tmp_path / "other")})
    assert "mtp.weight" in load_file(tmp_path / "model/model.safetensors") and (tmp_path / "model/NOTICE").exists()


def test_a_model_with_its_own_code_goes_from_the_hub_to_the_hub(hub, llama, text, tmp_path):  # noqa: F811
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    code = {
        "own.py": "import transformers as tf\nfrom .names import NAME\nclass OwnConfig(tf.LlamaConfig):\n"
        "    model_type = NAME\nclass OwnForCausalLM(tf.LlamaForCausalLM):\n    config_class = OwnConfig\n",
        "names.py": "NAME = 'own'\n",
        "config.json": json.dumps(read(llama / "config.json") | {"model_type": "own", "auto_map": classes}),
    }
    add_files(llama, code | {"README.md": CARD, "LICENSE": "Terms.", "model.gguf": "old"})
    hub.add_commit("main", "Theirs", {path.name: path.read_bytes() for path in llama.iterdir()})
    add_files(out := tmp_path / "out", {"my_script.py": "Private."})
    more = "--model_name_or_path them/model --trust_remote_code --use_peft --bf16 --max_steps 1 --extend_vocab 3"
    log = launch("recipes/causal_lm.py", flags(text, out, more), env={"HF_HOME": str(tmp_path / "home")})
    assert "starting weights: model.gguf" in log and not any((tmp_path / "home").rglob("model.gguf"))

    def run(*words, home):
        environment = os.environ | {"HF_HOME": str(tmp_path / home)}
        subprocess.run([sys.executable, "-c", *map(str, words)], check=True, env=environment)

    command = "from hf_pretrain.cli import main; main()"
    run(command, "export", out / "checkpoint-1", "--output", tmp_path / "exported", "--trust_remote_code", home="home")
    assert load_file(tmp_path / "exported/model.safetensors").keys() == load_file(out / "model.safetensors").keys()
    del hub.branches["main"][1:]
    main(["push", str(out), "owner/model"])
    assert {"own.py", "names.py", "LICENSE"} <= hub.files.keys() and "my_script.py" not in hub.files
    card = hub.files["README.md"].decode()
    assert "base_model: them/model\n" in card
    run(card.partition("```python")[2].partition("```")[0], home="other")


@pytest.mark.parametrize("more", ["", "--use_peft --extend_vocab 7"])
def test_the_head_that_deberta_v3_stores_is_loaded(more, text, tmp_path):
    start, out = publish(tmp_path / "start", "encoder", "deberta-v2", legacy=False), tmp_path / "out"
    published = logits(tf.AutoModelForMaskedLM.from_pretrained(start), SIZE - 1)
    config = json.loads((start / "config.json").read_text())
    del config["legacy"]
    (start / "config.json").write_text(json.dumps(config))
    for _ in range(2):  # The second start resumes.
        assert train("encoder", start, text, out, f"{more} --learning_rate 0")[0] == 0
        torch.testing.assert_close(
            logits(tf.AutoModelForMaskedLM.from_pretrained(out), SIZE - 1)[..., :SIZE], published
        )


def test_files_that_hold_another_model_are_refused(text, tmp_path, capsys):
    start = publish(tmp_path / "start", "causal", "gpt2")
    tiny_model("causal", "llama").config.save_pretrained(start)
    assert train("causal", start, text, tmp_path / "out")[0] == 2 and "--config_name" in capsys.readouterr().err
