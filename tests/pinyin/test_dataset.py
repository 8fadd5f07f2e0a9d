import collections
import copy
import pickle

import datasets
import pytest

from hf_pretrain import DataCollatorForPinyin, InputError, PinyinInputDataset, SampleStream, pinyin_readings
from hf_pretrain.pinyin.dataset import LENGTH_WEIGHTS

from ..parts import CHINESE, documents, make_tokenizer, same_batches

TOKENIZER = make_tokenizer("wordpiece")


def draw(texts, count, **settings):
    return SampleStream(PinyinInputDataset([texts], TOKENIZER, **settings)).__getitems__(range(count))


def test_a_sample_is_a_faithful_cut_of_its_text():
    text = "你在银行工作吗？GPT4😀⼀𠀀\u200d长江是一条很鑫的河"
    readings, labels = pinyin_readings(text), set()
    for row in draw([text], 500, py_style_weight=(1, 0, 0)):
        start = text.index(row["prefix"] + row.run + row["suffix"]) + len(row["prefix"])
        assert row["pinyin"] == readings[start : start + len(row.run)]
        chosen = [token for token in row["history_slot_ids"] if token != TOKENIZER.pad_token_id]
        assert row.run.startswith("".join(TOKENIZER.convert_ids_to_tokens([*chosen, row["label"]])))
        assert not set(row["input_ids"]) & set(TOKENIZER.convert_tokens_to_ids(list(row.run)))  # No character repeats.
        labels.add(TOKENIZER.convert_ids_to_tokens(row["label"]))
    assert labels == set("你在银行工作吗长江是一条很的河")
    assert PinyinInputDataset([[text]], TOKENIZER).unknown_characters == 2


def test_lengths_styles_and_contexts_follow_their_weights():
    rows = draw(CHINESE, 20_000, abbreviated_share=0)
    lengths = collections.Counter(len(row.run) for row in rows)
    assert {n: count / 20_000 for n, count in lengths.items()} == pytest.approx(
        {n: w / 182 for n, w in LENGTH_WEIGHTS.items()}, abs=0.01
    )
    assert {(bool(row["prefix"]), bool(row["suffix"])) for row in rows} == {
        (a, b) for a in (False, True) for b in (False, True)
    }
    rows = draw(["中" * 8], 8000, py_style_weight=(90, 2, 1))
    typed = collections.Counter(key for row in rows for key in row["pinyin"])
    assert {key: 93 * count / typed.total() for key, count in typed.items()} == pytest.approx(
        {"zhong": 90, "zh": 2, "z": 1}, abs=0.3
    )
    for settings in ({}, {"py_style_weight": (90, 2, 1), "abbreviated_share": 0.1}):
        runs = draw(["中" * 8], 2000, length_weights={8: 1}, **settings)
        assert sum("zhong" not in row["pinyin"] for row in runs) == pytest.approx(200, abs=40)


def test_every_kind_of_source_gives_the_same_rows(text_file, corpus):
    sources = text_file, datasets.Dataset.from_dict({"text": documents(240)}), corpus, corpus.path
    first, *others = (PinyinInputDataset(source, TOKENIZER) for source in sources)
    collate = DataCollatorForPinyin(TOKENIZER)
    for other in [*others, pickle.loads(pickle.dumps(first))]:
        assert same_batches(collate(other.__getitems__(range(12))), collate(first.__getitems__(range(12))))
    parts = [len(PinyinInputDataset(text_file, TOKENIZER, part=part)) for part in ("train", "held_out")]
    assert sum(parts) == len(first) and parts[1] < len(first) / 10


def test_the_collator_pads_with_the_tokenizers_own_id_and_takes_plain_dicts():
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.pad_token = "<extra_id_0>"
    rows = PinyinInputDataset([CHINESE], tokenizer).__getitems__(range(20))
    collator = DataCollatorForPinyin(tokenizer, keep_text=True, pad_to_multiple_of=8)
    fast, plain = collator(rows).to("cpu"), collator([dict(row) for row in rows], return_tensors="pt")
    assert [fast.pop(name) for name in ("prefix", "suffix", "pinyin")] == [
        plain.pop(name) for name in ("prefix", "suffix", "pinyin")
    ]
    assert (
        same_batches(fast, plain) and fast["history_slot_ids"].shape == (20, 8) and fast["input_ids"].shape[1] % 8 == 0
    )
    assert ((fast["input_ids"] == tokenizer.pad_token_id) == (fast["attention_mask"] == 0)).all()
    for row in rows:
        expected = tokenizer([(row["prefix"], row["suffix"])], return_token_type_ids=True)
        assert (
            row["input_ids"].tolist() == expected.input_ids[0]
            and row["token_type_ids"].tolist() == expected.token_type_ids[0]
        )


def test_bad_input():
    with pytest.raises(InputError, match="no Chinese"):
        PinyinInputDataset([["Only Latin text."]], TOKENIZER)
    with pytest.raises(InputError, match="BERT tokenizer"):
        PinyinInputDataset([CHINESE], make_tokenizer("bpe"))
    with pytest.raises(InputError, match="from 1 to 8"):
        PinyinInputDataset([CHINESE], TOKENIZER, length_weights={9: 1})
    with pytest.raises(InputError, match="remove_unused_columns"):
        DataCollatorForPinyin(TOKENIZER)([{}])
