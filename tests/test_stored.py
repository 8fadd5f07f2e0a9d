"""What a release stored must open, and go on with the same data, in every later one.

`fixtures/version-1` was written by the first release, from sentences in `parts.py`. Never regenerate it, and never
change a number here: a failure means that users' runs would change. A new format gets a folder of its own.
"""

import hashlib
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

import hf_pretrain as hp

from .parts import CHINESE, ENGLISH, arguments, logged

STORED = Path(__file__).parent / "fixtures/version-1"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(STORED / "corpus/tokenizer")


def stream(tokenizer, split, length=24):
    return hp.SampleStream(hp.MemmapDataset(STORED / "corpus", length, split=split, tokenizer=tokenizer), seed=42)


def test_the_corpus_opens_whole(tokenizer):
    texts = [tokenizer.decode(document[:-1]).replace(" ", "") for document in hp.TokenCorpus(STORED / "corpus")]
    assert "".join(texts) == "".join(CHINESE + ENGLISH).replace(" ", "") and len(texts) == 7


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_checkpoint_goes_on_as_its_run_did(is_remote, tokenizer, tmp_path, tmp_path_factory):
    checkpoint = shutil.copytree(STORED / "checkpoint-2", tmp_path / "checkpoint-2")
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(checkpoint))
    remote = tmp_path_factory.mktemp("remote")
    args = arguments(tmp_path, max_steps=5, optimizer="muon", remote_dir=str(remote) if is_remote else None)
    trainer = hp.PretrainTrainer(
        model, args, hp.DataCollatorForBartDenoising(tokenizer, 24), stream(tokenizer, "sentences")
    )
    trainer.train(True)
    assert logged(trainer, "tokens_seen") == [80, 146, 215, 288, 349]
    assert logged(trainer) == pytest.approx([5.56715, 5.56507, 5.50929, 5.43802, 5.39943], abs=1e-4)
    assert (remote / "checkpoint-2/checkpoint.json").exists() == is_remote


def test_the_order_of_a_stream():
    assert list(hp.SampleStream(range(10), num_samples=14)) == [8, 7, 5, 6, 2, 4, 9, 1, 3, 0, 4, 9, 7, 5]
    mixed = hp.SampleStream([range(5), range(10, 13), range(20, 10**9)], [0.5, 0.3, 0.2], seed=7, num_samples=6)
    mixed.seek(10**12)
    assert list(mixed) == [1, 11, 2, 490438950, 0, 12]


def noise(name, tokenizer):
    bart, every_noise = (
        hp.DataCollatorForBartDenoising,
        {"rotate_ratio": 0.5, "token_mask_ratio": 0.1, "token_deletion_ratio": 0.1},
    )
    collator = {
        "paper": lambda: bart(tokenizer),
        "fairseq": lambda: bart.from_preset(tokenizer, "fairseq", permute_sentence_ratio=0.5, **every_noise),
        "fengshen": lambda: bart.from_preset(tokenizer, "fengshen"),
        "span": lambda: hp.DataCollatorForSpanCorruption(tokenizer, 24),
        "ul2": lambda: hp.DataCollatorForUL2(tokenizer, 26),
        "mlm": lambda: hp.DataCollatorForWholeWordMLM(tokenizer, max_ngram=2),
        "causal": lambda: hp.DataCollatorForCausalLM(tokenizer, isolate_documents=True),
        "pinyin": lambda: hp.DataCollatorForPinyin(tokenizer),
    }[name]()
    rows = stream(tokenizer, "tokens" if name in ("span", "ul2", "causal") else "sentences")
    if name == "pinyin":
        rows = hp.SampleStream(hp.PinyinInputDataset([CHINESE[:2]], tokenizer))
    batch = collator(rows.__getitems__(range(100)))
    return hashlib.sha256(repr({name: batch[name].tolist() for name in sorted(batch)}).encode()).hexdigest()[:12]


NOISE = {
    "paper": "77c56bdda4f6",
    "fairseq": "64c9e06d6b41",
    "fengshen": "27179d16ef1a",
    "span": "9c7ecaa14ff9",
    "ul2": "8cd9b4d08d07",
    "mlm": "269c2942bcbf",
    "causal": "287dcbf4a383",
    "pinyin": "5e8ad94865a9",
}


@pytest.mark.parametrize("name", NOISE)
def test_the_noise(name, tokenizer):
    assert noise(name, tokenizer) == NOISE[name]
