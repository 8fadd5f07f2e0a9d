"""The pipeline of docs/datatrove.md, on a dirty crawl."""

from transformers import AutoTokenizer

from ...crawl import make_crawl
from ...launching import ROOT, flags, history, run_recipe
from ...parts import ENGLISH, distinct_documents, from_hub, write_jsonl
from ...test_docs import run_examples

NAME = "google-bert/bert-base-chinese"


def test_it_filters_deduplicates_and_tokenizes_and_we_train_on_it(tmp_path, monkeypatch):
    tokenizer = from_hub(AutoTokenizer, NAME)
    monkeypatch.chdir(tmp_path)
    pages, planted = make_crawl(distinct_documents(90, sentences=20))
    write_jsonl(tmp_path / "corpus.jsonl", [*pages, *ENGLISH, "点击这里。" * 50])
    names = run_examples(ROOT / "docs/datatrove.md")

    texts = [tokenizer.decode(ids).replace(" ", "") for ids in names["corpus"]]
    assert len(set(texts)) == len(texts) and 88 <= len(texts) < 88 + planted["near_duplicates"] / 3
    assert all(text.endswith("。[SEP]") and "[CLS]" not in text and "点击" not in text for text in texts)
    assert run_recipe("bart", flags("tokens", "run", f"--tokenizer_name {NAME} --max_steps 2")) == 0
    assert history("run")[-1]["eval_loss"] > 0
