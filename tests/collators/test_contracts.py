"""What holds for every collator of text."""

import functools
import pickle

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import hf_pretrain as hp
from hf_pretrain import InputError, MemmapDataset, SampleStream

from ..parts import (
    CHINESE,
    ENGLISH,
    At,
    Gradients,
    arguments,
    documents,
    logged,
    make_model,
    make_tokenizer,
    real,
    same_batches,
    weights,
)

OBJECTIVES = {
    "bart": (hp.DataCollatorForBartDenoising, "bart"),
    "fengshen": (functools.partial(hp.DataCollatorForBartDenoising.from_preset, preset="fengshen"), "bart"),
    "span": (hp.DataCollatorForSpanCorruption, "t5"),
    "ul2": (hp.DataCollatorForUL2, "t5"),
    "mlm": (hp.DataCollatorForWholeWordMLM, "bert"),
    "causal": (hp.DataCollatorForCausalLM, "gpt2"),
}
NOISY = [name for name in OBJECTIVES if name != "causal"]
WORDPIECE = make_tokenizer("wordpiece")
LONG = "".join(CHINESE)
every_objective = pytest.mark.parametrize("name", OBJECTIVES)


def make(name, tokenizer=WORDPIECE, max_length=128, **settings):
    return OBJECTIVES[name][0](tokenizer, max_length=max_length, **settings)


@every_objective
def test_every_kind_of_row_gives_the_same_batch(name, tokenizer):
    texts = [CHINESE[0] + CHINESE[1], ENGLISH[0]]
    encoded, padded = tokenizer(texts), tokenizer(texts, padding="max_length", max_length=90)
    kinds = [
        [{"text": text} for text in texts],
        [{"input_ids": ids} for ids in encoded.input_ids],
        [{"input_ids": np.array(ids, np.int32)} for ids in padded.input_ids],
        [
            {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}
            for ids, mask in zip(padded.input_ids, padded.attention_mask, strict=True)
        ],
        [texts[0], {"input_ids": encoded.input_ids[1]}],
    ]
    if name != "causal":
        kinds.append([{"input_ids": ids} for ids in tokenizer(texts, add_special_tokens=False).input_ids])
    expected = make(name, tokenizer)(texts)
    assert all(values.dtype == torch.int64 for values in expected.values())
    for rows in kinds:
        assert same_batches(make(name, tokenizer)(rows), expected)
    assert same_batches(make(name, tokenizer, text_column="body")([{"body": text} for text in texts]), expected)


@every_objective
def test_a_samples_noise_does_not_depend_on_its_batch(name, corpus):
    samples = SampleStream(MemmapDataset(corpus, 40, split="sentences")).__getitems__(range(5))
    collator = make(name)
    together, backwards = collator(samples), collator(samples[::-1])
    for row, sample in enumerate(samples):
        for field in ("input_ids", "labels"):
            assert real(collator([sample]), field, 0) == real(together, field, row) == real(backwards, field, 4 - row)


@every_objective
def test_lengths_and_padding(name, tokenizer, caplog):
    collator = make(name, tokenizer, 40, pad_to_multiple_of=8)
    batch = collator([LONG * 3, "今天", " ".join(ENGLISH)])
    assert all(values.shape[1] <= 40 and values.shape[1] % 8 == 0 for values in batch.values())
    mask = batch["attention_mask"]
    assert (mask.diff() <= 0).all() and torch.equal(mask == 0, batch["input_ids"] == tokenizer.pad_token_id)
    assert tokenizer.pad_token_id not in batch["labels"]
    assert caplog.text.count("Truncated") == 1


@every_objective
def test_odd_rows_give_a_finite_loss(name, tokenizer):
    collator, model = make(name, tokenizer), make_model(OBJECTIVES[name][1], tokenizer)
    for row in ("", " ", "天", "no end", "\ud800", {"text": None}, {"input_ids": []}, {"input_ids": [200]}):
        assert model(**collator([row])).loss.isfinite()


@every_objective
def test_special_tokens_do_not_come_from_text(name, tokenizer):
    text = f"a {tokenizer.pad_token} b {tokenizer.mask_token} c <extra_id_99> d </s>"
    batch = make(name, tokenizer)([text] * 8)
    assert not {
        tokenizer.pad_token_id,
        tokenizer.mask_token_id,
        tokenizer.convert_tokens_to_ids("<extra_id_99>"),
    } & set(batch["labels"].flatten().tolist())


@functools.cache
def cached(name, max_length):
    return make(name, max_length=max_length)


@given(
    st.sampled_from(NOISY), st.sampled_from([8, 24]), st.lists(st.sampled_from([3, 1, 120, 121, 150, 200]), max_size=20)
)
def test_special_tokens_inside_a_row_are_never_noised(name, length, ids):
    ids = [120, *ids[: length - 5], 120]
    batch = cached(name, length)([{"input_ids": ids}])
    assert real(batch, "input_ids", 0).count(3) == ids.count(3) + 1
    assert all(values.shape[1] <= length for values in batch.values())


@every_objective
def test_mistakes_are_named(name, corpus):
    collator = make(name, max_length=16)
    mistakes = {
        "remove_unused_columns": {},
        "text_column": {"body": "a"},
        "beyond": {"input_ids": [10**6]},
        "does not fit": MemmapDataset(corpus, 64)[0],
        "where a text": 5,
    }
    for message, row in mistakes.items():
        with pytest.raises(InputError, match=message):
            collator([row])


@pytest.mark.parametrize("name", NOISY)
def test_rows_with_no_key_get_fresh_noise_that_a_seed_repeats(name):
    def epochs(workers, seed=0):
        loader = DataLoader([LONG] * 8, 2, collate_fn=make(name, seed=seed), num_workers=workers)
        return [tuple(real(batch, "input_ids", row)) for _ in range(2) for batch in loader for row in (0, 1)]

    for workers in (0, 2):
        first = epochs(workers)
        assert len(set(first)) >= (16 if name != "ul2" else 9) and first == epochs(workers)
    assert epochs(0, seed=1) != epochs(0)


@pytest.mark.parametrize("name", ["bart", "span", "mlm"])
def test_on_a_stream_noise_differs_by_position_and_not_by_workers(name):
    stream = SampleStream([LONG] * 64, num_samples=128)
    loaders = (DataLoader(stream, 16, collate_fn=make(name), num_workers=workers) for workers in (0, 1, 2))
    runs = [[tuple(real(batch, "input_ids", row)) for batch in loader for row in range(16)] for loader in loaders]
    assert runs[0] == runs[1] == runs[2] and len(set(runs[0])) == 128


@every_objective
def test_it_pickles(name, tokenizer):
    collator = make(name, tokenizer)
    collator([LONG])
    assert same_batches(pickle.loads(pickle.dumps(collator))([LONG]), collator([LONG]))


@every_objective
def test_the_stock_trainer_with_default_arguments(name, corpus, tmp_path):
    ids = datasets.Dataset.from_dict({"input_ids": WORDPIECE(CHINESE).input_ids})
    args = TrainingArguments(tmp_path, max_steps=1, disable_tqdm=True, use_cpu=True, save_strategy="no")
    model = make_model(OBJECTIVES[name][1], WORDPIECE)
    for data in (ids, MemmapDataset(corpus, 32, split="sentences")):
        assert 0 < Trainer(model, args, make(name), data).train().training_loss < 10
    with pytest.raises(InputError, match="remove_unused_columns=False"):
        Trainer(model, args, make(name), [{"text": LONG}] * 8).train()


@every_objective
@pytest.mark.parametrize("stock", [False, True])
def test_the_loss_is_the_token_mean_for_any_accumulation(name, stock, tmp_path):
    stream = SampleStream(["天", LONG, "今天", LONG[:30], "很好", ENGLISH[0], LONG, "你"], shuffle=False)
    model = make_model(OBJECTIVES[name][1], WORDPIECE)
    loss = model(**make(name)(list(stream))).loss
    loss.backward()
    expected = torch.cat([part.grad.flatten() for part in model.parameters() if part.grad is not None])
    for rows in (8, 2):
        settings = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 8 // rows, "max_grad_norm": 0}
        kind, more = (Trainer, {"compute_loss_func": hp.token_mean_loss}) if stock else (hp.PretrainTrainer, {})
        args = arguments(tmp_path, max_steps=1, **settings)
        trainer = kind(
            make_model(OBJECTIVES[name][1], WORDPIECE),
            args,
            make(name),
            stream,
            callbacks=[seen := Gradients()],
            **more,
        )
        trainer.train()
        assert logged(trainer) == pytest.approx([loss.item()], abs=1e-5)
        torch.testing.assert_close(seen.values, expected, atol=1e-5, rtol=0)


@every_objective
def test_exact_resume(name, tmp_path):
    def train(folder, *callbacks):
        model = make_model(OBJECTIVES[name][1], WORDPIECE, dropout=0.1)
        trainer = hp.PretrainTrainer(
            model, arguments(folder, max_steps=5), make(name), documents(10), callbacks=list(callbacks)
        )
        trainer.train(resume_from_checkpoint=True)
        return weights(model)

    stopped = train(tmp_path / "cut", At(2))
    assert torch.equal(resumed := train(tmp_path / "cut"), train(tmp_path / "whole")) and not torch.equal(
        stopped, resumed
    )
