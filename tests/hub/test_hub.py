import os
import re
import subprocess
import sys
import threading
import time

import huggingface_hub.constants
import pytest

from hf_pretrain import InputError, latest_checkpoint
from hf_pretrain.cli import main
from hf_pretrain.hub.repo import download_backup

from ..launching import command, final_weights, flags, launch, run_recipe, started, wait_until
from ..parts import distinct_documents, write_jsonl
from .stand_in import BACKUPS, Hub

TOKEN = "hf_made_up_for_this_test"
PUSH = f"--push_to_hub --hub_model_id owner/model --hub_token {TOKEN}"


@pytest.fixture
def hub(monkeypatch):
    server = Hub()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", "hf_also_made_up")
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        huggingface_hub.constants,
        "HUGGINGFACE_CO_URL_TEMPLATE",
        server.url + "/{repo_id}/resolve/{revision}/{filename}",
    )
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def test_a_pinyin_model_is_pushed_with_its_words(hub, text_file, tmp_path):
    assert run_recipe("pinyin", flags(text_file, tmp_path / "out", f"--max_steps 1 --eval_runs 2 {PUSH}")) == 0
    assert "clause_p_at_1" in hub.files["README.md"].decode().replace("\\", "")
    script = "import hf_pretrain as hp; assert hp.InputMethod.from_pretrained('owner/model').decoder.ngrams.has_corpus"
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"HF_HOME": str(tmp_path / "home")})


def test_push_then_pull_and_resume_on_an_empty_disk(hub, tmp_path):
    odd = write_jsonl(tmp_path / "<b>a|b_ [x](y).jsonl", distinct_documents(100))
    settings = "--max_steps 4 --dropout 0.1"
    assert run_recipe("bart", flags(odd, tmp_path / "whole", settings)) == 0
    assert run_recipe("bart", flags(odd, tmp_path / "first", f"{settings} {PUSH} --max_runtime 0.1")) == 75
    assert hub.commits == ["Back up checkpoint-1"] and hub.blobs

    words = flags(odd, tmp_path / "second", f"{settings} {PUSH} --resume_from_checkpoint hf://owner/model")
    assert run_recipe("bart", [*words, "--dry_run"]) == 0 and not (tmp_path / "second").exists()
    output = launch(
        "recipes/bart.py", words, env={"HF_HOME": str(tmp_path / "home"), "HF_PRETRAIN_CACHE": str(tmp_path / "cache")}
    )
    assert "Training steps 2 to 4" in output
    assert hub.files["model.safetensors"] == final_weights(tmp_path / "second") == final_weights(tmp_path / "whole")

    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    uploaded = hub.files | hub.files_on(BACKUPS)
    assert not any(TOKEN.encode() in content for content in [*written, *uploaded.values()])
    assert not [name for name, content in uploaded.items() if str(tmp_path.parent).encode() in content]
    card = hub.files["README.md"].decode()
    assert r"&lt;b&gt;a\|b\_ \[x\](y).jsonl" in card and 'model_id = "owner/model"' in card and "loss.png" in hub.files
    assert re.search(r"Tokens seen \| \d", card) and "mask_ratio | 0.3" in card and "loss_wrong_source" in card

    backups = hub.files_on(BACKUPS)
    backups["last-checkpoint/optimizer.pt"] = backups["last-checkpoint/optimizer.pt"][::-1]
    assert (
        run_recipe("bart", flags(odd, tmp_path / "third", f"{settings} --resume_from_checkpoint hf://owner/model")) == 2
    )
    assert latest_checkpoint(tmp_path / "third") is None
    with pytest.raises(InputError, match="no checkpoint-9/ folder"):
        download_backup("hf://owner/model/checkpoint-9", tmp_path / "fourth", None)

    hub.files.clear()
    main(["push", str(tmp_path / "first/checkpoint-1"), "owner/model"])
    assert {"README.md", "model.safetensors", "tokenizer.json"} <= hub.files.keys() and "optimizer.pt" not in hub.files
    assert latest_checkpoint(tmp_path / "first")

    (tmp_path / "whole/README.md").unlink()
    (tmp_path / "whole/eval_results.json").write_text('{"eval_loss": 1.25}')
    main(["push", str(tmp_path / "whole"), "owner/model"])
    assert b"1.25" in hub.files["eval_results.json"] and b"1.25" in hub.files["README.md"]


@pytest.mark.parametrize(("name", "status"), [("owner/model", 401), ("not/a/name", None)])
def test_a_bad_token_or_name_fails_before_the_first_step(name, status, hub, text_file, tmp_path, capsys):
    hub.fault = lambda kind: status
    assert run_recipe("bart", flags(text_file, tmp_path, f"--push_to_hub --hub_model_id {name}")) == 2
    assert "--hub_model_id" in capsys.readouterr().err and not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.slow
def test_two_processes_survive_a_failing_hub(hub, text_file, tmp_path):
    """The first backup stalls while training saves on. Later commits meet 429, 500 and then 401."""
    out, statuses, kept = tmp_path / "out", [429, 500], []

    def fault(kind):
        if kind == "upload" and "no answer" not in log():
            while not (out / "checkpoint-6").exists():
                time.sleep(0.05)
            kept.append((out / "checkpoint-1").exists())
            hub.closing.wait()
        return (statuses.pop(0) if statuses else 401 if hub.commits else None) if kind == "commit" else None

    def log():
        return (out / "train.log").read_text() if (out / "train.log").exists() else ""

    hub.fault = fault
    words = flags(
        text_file,
        out,
        f"--max_steps 6 --save_steps 1 --save_total_limit 1 --save_plateau_end false {PUSH} --hub_timeout 15",
    )
    with started(command("recipes/bart.py", words, 2)) as process:
        wait_until(lambda: "Finished" in log(), process)
        output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    assert kept and all(kept) and not statuses and hub.commits == ["Back up checkpoint-6"]
    assert "Uploading checkpoint-1 to owner/model failed: no answer" in output and "HTTP 401" in output
    assert (
        [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-6"]
        and latest_checkpoint(out)
        and final_weights(out)
    )


def test_a_run_creates_its_repo_once(hub, text_file, tmp_path):
    kinds = []
    hub.fault = kinds.append
    assert run_recipe("bart", flags(text_file, tmp_path, f"--max_steps 2 --save_steps 1 {PUSH}")) == 0
    assert kinds.count("create") == 1 and kinds.count("commit") >= 2
