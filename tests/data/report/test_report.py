import json
import logging

import numpy as np
import pytest
from transformers import AutoTokenizer

from hf_pretrain import prepare
from hf_pretrain.cli import main
from hf_pretrain.data.report.sketches import sketch

from ...crawl import FOOTER, HEADER, make_crawl
from ...parts import CHINESE, ENGLISH, distinct_documents, from_hub, make_tokenizer, write_jsonl

BPE, WORDPIECE = make_tokenizer("bpe"), make_tokenizer("wordpiece")


def report_of(corpus):
    return corpus.manifests[corpus.path]["report"]


def check(report, planted):
    assert (report["duplicates"], report["garbled"]) == (planted["duplicates"], planted["garbled"])
    assert report["near_duplicates"] == pytest.approx(planted["near_duplicates"], rel=0.1)
    assert sorted(report["repeated_lines"][:2]) == [[planted["boilerplate"], line] for line in sorted([HEADER, FOOTER])]
    assert [times for times, _ in report["duplicate_examples"]] == [4, 4, 4]


def test_the_counts_are_what_was_planted(tmp_path, caplog):
    pages, planted = make_crawl(distinct_documents(600, sentences=12))
    check(report_of(prepare(write_jsonl(tmp_path / "a.jsonl", pages), tmp_path / "out", WORDPIECE)), planted)
    (warning,) = (record.getMessage() for record in caplog.records if "duplicates" in record.getMessage())
    assert all(word in warning for word in ("--deduplicate", "near duplicates", "repeated lines", "garbled"))


def test_the_counts_on_real_text(real_data, tmp_path):
    lines = (real_data / "zh/wiki_drcd_converted.jsonl").read_text().splitlines()
    pages, planted = make_crawl([json.loads(line)["text"] for line in lines])
    tokenizer = from_hub(AutoTokenizer, "google-bert/bert-base-chinese")
    check(report_of(prepare(write_jsonl(tmp_path / "a.jsonl", pages), tmp_path / "out", tokenizer)), planted)


def test_a_sample_and_several_buckets_give_the_same_counts(tmp_path, monkeypatch):
    for name, value in {"_BLOCK": 500, "_BUCKET": 700, "_SAMPLE": 2000}.items():
        monkeypatch.setattr(f"hf_pretrain.data.report.copies.{name}", value)
    pages, planted = make_crawl(distinct_documents(3000, sentences=12))
    check(report_of(prepare(write_jsonl(tmp_path / "a.jsonl", pages), tmp_path / "out", WORDPIECE)), planted)


def test_clean_text_gets_no_warning(tmp_path, caplog):
    report = report_of(prepare(write_jsonl(tmp_path / "a.jsonl", distinct_documents(500)), tmp_path / "o", WORDPIECE))
    assert not (report["duplicates"] or report["near_duplicates"] or report["garbled"] or report["repeated_lines"])
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("written", "read"), [("utf-8", "cp1252"), ("utf-8", "gbk"), ("gbk", "latin-1"), ("gbk", "utf-8")]
)
def test_text_in_the_wrong_encoding_is_garbled(written, read):
    text = "".join(CHINESE).encode(written).decode(read, "replace" if read == "utf-8" else "ignore")
    clean = [*CHINESE, *ENGLISH, "À la fête, l'été « était » déjà là… São João, IRMÃ, 20°C ± 2°, Größe"]
    assert sketch([text, *clean]).counts["garbled"] == 1


def test_inspect_reports_on_another_tools_tokens(tmp_path, capsys):
    pages, planted = make_crawl(distinct_documents(120, sentences=12))
    corpus = prepare(write_jsonl(tmp_path / "a.jsonl", pages), tmp_path / "out", BPE)
    np.save(tmp_path / "a.npy", np.concatenate(list(corpus)))
    for words in ([tmp_path / "out"], [tmp_path / "a.npy", "--tokenizer", tmp_path / "out/tokenizer"]):
        main(["inspect", *map(str, words)])
        output = capsys.readouterr().out
        assert f"Exact duplicates: {planted['duplicates']} of {len(pages)}" in output
        assert f"{planted['boilerplate']}x  {HEADER}" in output and f"Garbled text: {planted['garbled']} " in output


def test_end_tokens_in_the_text_are_named_and_can_part_documents(tmp_path, caplog):
    stories = [f"Ferry {n} left.\nIt came back." for n in range(20)]
    (tmp_path / "a.txt").write_text("".join(f"{story}</s>\n" for story in stories))
    write_jsonl(tmp_path / "b.jsonl", [f"<s>{stories[n]}</s> <s>{stories[n + 1]}</s>" for n in range(0, 20, 2)])
    for name in ("a.txt", "b.jsonl"):
        caplog.clear()
        prepare(tmp_path / name, tmp_path / f"{name}-plain", BPE)
        assert "</s> 20 times" in caplog.text and "--document_separator '</s>'" in caplog.text
        corpus = prepare(tmp_path / name, tmp_path / f"{name}-split", BPE, document_separator=["</s>", "<s>"])
        assert [BPE.decode(ids[:-1]) for ids in corpus] == stories
