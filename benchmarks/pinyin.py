"""Readings, and samples of typing, against pypinyin and the tokenizer."""

import random
import re
from typing import Any

from pypinyin import lazy_pinyin
from torch.utils.data import DataLoader
from transformers import DataCollatorWithPadding

import hf_pretrain as hp

from .bench import Bench, median_seconds, table
from .collators import drain

ROWS = 512


class PlainSamples:
    """For each sample, `lazy_pinyin` on its clause and the tokenizer on its context."""

    def __init__(self, bench: Bench) -> None:
        self.tokenizer = bench.tokenizer
        self.clauses = [(text, found) for text in bench.texts[:500] for found in re.finditer("[一-鿿]{3,}", text)]

    def __len__(self) -> int:
        return 2 * ROWS

    def __getitem__(self, index: int) -> Any:
        text, clause = random.choice(self.clauses)
        offset = random.randrange(len(clause.group()) - 2)
        keys, start = lazy_pinyin(clause.group())[offset : offset + 3], clause.start() + offset
        suffix = text[start + 3 : start + 35] if index % 2 else ""
        row = self.tokenizer(text[max(start - 32, 0) : start], suffix)
        return {
            **row,
            "pinyin_ids": [hash(key) % 400 for key in keys],
            "label": self.tokenizer.convert_tokens_to_ids(text[start]),
        }


def run(bench: Bench) -> None:
    documents = bench.texts[:100]
    sentences = [sentence for text in documents for sentence in re.findall("[^。]+。?", text)]
    stream: Any = hp.SampleStream(
        hp.PinyinInputDataset(bench.text, bench.tokenizer), num_samples=len(plain := PlainSamples(bench))
    )
    pairs = {
        "Readings, by sentence": [
            lambda read=read: drain(map(read, sentences)) for read in (hp.pinyin_readings, lazy_pinyin)
        ],
        "Readings, by document": [
            lambda read=read: drain(map(read, documents)) for read in (hp.pinyin_readings, lazy_pinyin)
        ],
        "Dataset and collator, batch 512": [
            lambda: drain(DataLoader(stream, ROWS, collate_fn=hp.DataCollatorForPinyin(bench.tokenizer))),
            lambda: drain(DataLoader(plain, ROWS, collate_fn=DataCollatorWithPadding(bench.tokenizer))),
        ],
    }
    results = {name: median_seconds(dict(zip(("ours", "plain"), pair, strict=True))) for name, pair in pairs.items()}
    rows = (
        [name, f"{1e3 * one['ours']:.1f}", f"{1e3 * one['plain']:.0f}", f"{one['plain'] / one['ours']:.0f}"]
        for name, one in results.items()
    )
    table("Pinyin", ["", "Ours, ms", "With lazy_pinyin, ms", "Times as fast"], rows)
