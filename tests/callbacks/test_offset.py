"""The callback in the stock Trainer."""

import json

import pytest
import torch
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

from hf_pretrain import (
    CheckpointOffsetCallback,
    DataCollatorForBartDenoising,
    InputError,
    PretrainArguments,
    PretrainTrainer,
    SampleStream,
)

from ..parts import At, arguments, documents, logged, make_model, make_tokenizer, weights

TOKENIZER = make_tokenizer("wordpiece")


class Recording(DataCollatorForBartDenoising):
    def __call__(self, rows):
        return super().__call__(rows) | {"keys": torch.tensor([row.key for row in rows])}


def make(folder, *callbacks, data=None, seed=0, mask_ratio=0.3, offset=None, **changes):
    model = make_model("bart", TOKENIZER, dropout=0.1)
    stream = SampleStream(data or [{"text": text} for text in documents(10)], seed=seed)
    args = arguments(folder, TrainingArguments, **{"per_device_train_batch_size": 2} | changes)
    collator, callbacks = Recording(TOKENIZER, 128, mask_ratio), [offset or CheckpointOffsetCallback(), *callbacks]
    trainer = Trainer(model, args, collator, stream, callbacks=callbacks)
    trainer.seen = []
    model.register_forward_pre_hook(lambda _, __, named: trainer.seen.extend(named["keys"].tolist()), with_kwargs=True)
    return trainer


def train(folder, *callbacks, resume=None, **changes):
    (trainer := make(folder, *callbacks, **changes)).train(resume)
    return trainer


def keys(first, last):
    return [row.key for row in SampleStream(["a"]).__getitems__(range(first, last))]


def stored(folder, step):
    state = json.loads((folder / f"checkpoint-{step}/trainer_state.json").read_text())
    return state["stateful_callbacks"]["CheckpointOffsetCallback"]["position"]


@pytest.mark.parametrize(
    ("stop", "changes"),
    [
        (7, {"dataloader_num_workers": 2}),
        (5, {}),
        (14, {"max_steps": 20}),
        (3, {"gradient_accumulation_steps": 2, "restore_callback_states_from_checkpoint": True}),
    ],
)
def test_a_resumed_run_is_the_uninterrupted_one(stop, changes, tmp_path):
    whole = train(tmp_path / "whole", **changes)
    first, second = train(tmp_path, At(stop), **changes), train(tmp_path, resume=True, **changes)
    assert first.seen + second.seen == whole.seen == keys(0, len(whole.seen)) and len(whole.seen) >= 30
    assert torch.equal(weights(second.model), weights(whole.model))
    for key in ("step", "epoch", "learning_rate", "loss"):
        assert logged(second, key) == logged(whole, key)


def test_reads_are_bounded_by_prefetch_not_by_the_offset(tmp_path):
    class Counting:
        reads = 0

        def __len__(self):
            return 10**7

        def __getitem__(self, index):
            self.reads += 1
            return {"text": "今天"}

    train(tmp_path, At(1), data=Counting(), max_steps=2, offset=CheckpointOffsetCallback(skip_samples=999_998))
    assert stored(tmp_path, 1).items() >= {"samples": 1_000_000, "tokens": 8}.items()
    assert train(tmp_path, resume=True, data=(data := Counting()), max_steps=2).seen == keys(1_000_000, 1_000_002)
    assert data.reads < 30


def test_another_batch_goes_on_at_the_same_sample(tmp_path, caplog):
    train(tmp_path, At(2), max_steps=4, per_device_train_batch_size=8)
    assert train(
        tmp_path, resume=True, max_steps=4, per_device_train_batch_size=4, gradient_accumulation_steps=2
    ).seen == keys(16, 32)
    assert "global batch" not in caplog.text
    assert train(tmp_path, resume=True, max_steps=4, per_device_train_batch_size=4).seen == keys(16, 24)
    assert "from 8 to 4" in caplog.text and "cover 8 samples, where they would have covered 16" in caplog.text


@pytest.mark.parametrize(
    ("change", "name"),
    [({"seed": 1}, "seed"), ({"mask_ratio": 0.2}, "mask_ratio"), ({"data": documents(10, 1)}, "that of corpus_1")],
)
def test_a_change_is_refused_by_name_unless_accepted(change, name, tmp_path):
    train(tmp_path, At(1), max_steps=2)
    with pytest.raises(InputError, match=rf"{name}.*--accept_data_change"):
        train(tmp_path, resume=True, max_steps=2, **change)
    assert (
        len(
            train(
                tmp_path, resume=True, max_steps=2, offset=CheckpointOffsetCallback(accept_data_change=True), **change
            ).seen
        )
        == 2
    )


def test_the_same_command_skips_only_once(tmp_path):
    train(tmp_path, At(1), max_steps=3)
    assert train(tmp_path, At(2), resume=True, max_steps=3, offset=CheckpointOffsetCallback(10)).seen == keys(12, 14)
    assert train(tmp_path, resume=True, max_steps=3, offset=CheckpointOffsetCallback(10)).seen == keys(14, 16)


def test_saving_by_epoch_still_happens_after_each_pass(tmp_path):
    train(tmp_path, save_strategy="epoch")
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-5", "checkpoint-10", "checkpoint-15"}


def test_it_says_what_it_cannot_set(tmp_path):
    model, args = make_model("bart", TOKENIZER), arguments(tmp_path, TrainingArguments)
    with pytest.raises(InputError, match=r"SampleStream\(your_dataset\)"):
        Trainer(model, args, callbacks=[CheckpointOffsetCallback()])
    late = Trainer(model, args, train_dataset=SampleStream(["a"]))
    late.add_callback(CheckpointOffsetCallback())
    with pytest.raises(InputError, match="ignore_data_skip=True, train_sampling_strategy"):
        late.train()


def test_a_length_in_epochs_stays_the_same_data_under_another_batch(tmp_path):
    train(tmp_path, At(4), data=documents(16), num_train_epochs=1)
    assert train(
        tmp_path, resume=True, data=documents(16), num_train_epochs=1, per_device_train_batch_size=4
    ).seen == keys(8, 16)


def test_a_stock_collator_gets_only_the_models_columns(tmp_path):
    stream = SampleStream([{"text": "今天", "input_ids": [2, 150, 151, 3]}] * 4)
    args, collator = (
        arguments(tmp_path, TrainingArguments, max_steps=1),
        DataCollatorForLanguageModeling(TOKENIZER, mlm=False),
    )
    assert (
        Trainer(make_model("gpt2", TOKENIZER), args, collator, stream, callbacks=[CheckpointOffsetCallback()])
        .train()
        .training_loss
        > 0
    )


@pytest.mark.parametrize(("base", "kind"), [(Trainer, TrainingArguments), (PretrainTrainer, PretrainArguments)])
def test_a_subclass_may_wrap_the_stream_in_a_loader_of_its_own(base, kind, tmp_path):
    seen = []

    class Wrapped(torch.utils.data.Subset):
        def __getitems__(self, indices):
            seen.extend(row.key for row in super().__getitems__(indices))
            return super().__getitems__(indices)

        def __getitem__(self, index):
            return self.__getitems__([index])[0]

    class Own(base):
        def get_train_dataloader(self):
            rows = Wrapped(self.train_dataset, range(len(self.train_dataset)))
            return torch.utils.data.DataLoader(rows, batch_size=2, collate_fn=self.data_collator)

    stream, collator = SampleStream(documents(3)), DataCollatorForBartDenoising(TOKENIZER, 128)
    args = arguments(tmp_path, kind, max_steps=4, save_steps=2, per_device_train_batch_size=2)
    for resume in (None, str(tmp_path / "checkpoint-2")):
        Own(make_model("bart", TOKENIZER), args, collator, stream, callbacks=[CheckpointOffsetCallback()]).train(resume)
    assert seen == keys(0, 8) + keys(4, 8) and (len(stream), stream.offset) == (3, 0)
