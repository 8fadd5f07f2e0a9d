"""Each page's Python runs, block after block, and its links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest
from datatrove.io import DataFolder
from transformers import AutoTokenizer, Trainer

from hf_pretrain import TokenCorpus, latest_checkpoint

from .launching import ROOT
from .parts import arguments, documents, from_hub, write_jsonl

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"(?<!<!-- not run -->\n)```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_examples(page):
    """In the working folder. Returns the names that they define."""
    DataFolder.clear_instance_cache()  # Or datatrove's relative paths would lead into an earlier test's folder.
    names = {}
    for block in blocks(page, "python"):
        if "bert-base-chinese" in block:
            from_hub(AutoTokenizer, "google-bert/bert-base-chinese")
        exec(compile(block, page.name, "exec"), names)
    return names


EXAMPLES = [page for page in PAGES if blocks(page, "python") and "walkthrough" not in page.name]  # It has its own test.
# For each page, a function of the names that its examples define: what it gives, and what that must be.
OUTCOMES = {
    "README": (lambda trainer, corpus, **_: (trainer.state.global_step, len(corpus)), (2, 30)),
    "corpora": (lambda corpus, stream, **_: (len(corpus), 0 < len(stream[0]["input_ids"]) <= 128), (30, True)),
    "datatrove": (lambda corpus, **_: (len(TokenCorpus("parts")), 0 < len(corpus) < 30), (30, True)),
    "metrics": (lambda meters, **_: meters.loss.median, pytest.approx(2.9)),
    "new-objective": (lambda **_: Path(latest_checkpoint("gaps")).name, "checkpoint-2"),
    "objectives": (lambda batch, **_: batch["labels"][2, :4].tolist(), [101, 872, 1962, 102]),
    "pinyin": (lambda batch, **_: (len(batch["pinyin"]), len(batch["input_ids"])), (2, 2)),
    "resume": (lambda meters, **_: (Path(latest_checkpoint("out")).name, meters.tokens.count), ("checkpoint-4", 3)),
    "typing": (lambda session, **_: session.text, "我们"),
}


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "corpus.jsonl", documents(30))
    (tmp_path / "my_corpus.txt").write_text("\n".join(documents(30)), encoding="utf-8")
    outcome, wanted = OUTCOMES[page.name.partition(".")[0]]
    assert outcome(**run_examples(page)) == wanted


def test_the_first_example_trains_a_model_that_generates_and_stops(tmp_path, monkeypatch):
    english, chinese = (blocks(ROOT / name, "python")[0] for name in ("README.md", "README.zh.md"))
    assert ast.dump(ast.parse(english)) == ast.dump(ast.parse(chinese))
    from_hub(AutoTokenizer, "google-bert/bert-base-chinese")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_corpus.txt").write_text("今天很好。\n", encoding="utf-8")
    exec(english, names := {})
    model, tokenizer = names["model"], names["tokenizer"]
    # Two steps teach it nothing. These have no callback of ours, which would correct its ids.
    args = arguments(tmp_path / "more", max_steps=60, learning_rate=2e-2, logging_steps=60)
    Trainer(model, args, names["collator"], list(names["texts"]["text"])).train()
    output = model.eval().generate(tokenizer("今天[MASK]。", return_tensors="pt").input_ids, max_new_tokens=30)
    assert tokenizer.decode(output[0]).replace(" ", "") == "[SEP][CLS]今天很好。[SEP]"


@every_page
def test_the_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()


def test_a_clone_is_installed_editable():
    """In a clone, `python -m` imports the local `hf_pretrain/`. Only an editable install adds `recipes/` to it."""
    pages = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert set(re.findall(r'pip install (-e )?"?\.', pages)) == {"-e "}
