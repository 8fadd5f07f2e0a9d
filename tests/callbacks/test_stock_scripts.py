"""Scripts in the shape of transformers' examples, in which only the collator and the callbacks are ours."""

import itertools
import math

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers as tf

import hf_pretrain as hp

from ..parts import CHINESE, Gradients, arguments, distinct_documents, logged, make_model, make_tokenizer

TOKENIZER = make_tokenizer("wordpiece")
BLOCK, EPOCHS = 32, 3


class Passes(tf.TrainerCallback):
    """Records what the model is given: the micro-batches of each step, and the batches of each evaluation."""

    def __init__(self, model):
        self.steps, self.evaluations, self._batches = [], [], []
        self._hook = model.register_forward_pre_hook(self._record, with_kwargs=True)

    def _record(self, model, _, inputs):
        if "labels" in inputs:
            self._batches.append({name: value for name, value in inputs.items() if name != "num_items_in_batch"})

    def _take(self):
        batches, self._batches = self._batches, []
        return batches

    def on_step_end(self, *_, **__):
        self.steps.append(self._take())

    def on_evaluate(self, *_, **__):
        self.evaluations.append(self._take())


def true_loss(model, batches, causal=False, smoothing=0.0):
    """The mean over all their labels, from the logits."""
    logits, labels = [], []
    for batch in batches:
        own = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
        logits.append((own[:, :-1] if causal else own).flatten(0, 1))
        labels.append((batch["labels"][:, 1:] if causal else batch["labels"]).flatten())
    return F.cross_entropy(torch.cat(logits), torch.cat(labels), label_smoothing=smoothing)


def gradients(model):
    return torch.cat([part.grad.flatten() for part in model.parameters() if part.grad is not None])


def rows_of(batches, name="input_ids"):
    return [tuple(row) for batch in batches for row in batch[name].tolist()]


def blocks_of(texts, causal):
    def tokenize(examples):
        return TOKENIZER(examples["text"], return_special_tokens_mask=not causal, return_token_type_ids=not causal)

    def group(examples):
        joined = {name: list(itertools.chain(*rows)) for name, rows in examples.items()}
        starts = range(0, len(joined["input_ids"]) - BLOCK + 1, BLOCK)
        blocks = {name: [values[at : at + BLOCK] for at in starts] for name, values in joined.items()}
        return blocks | ({"labels": blocks["input_ids"]} if causal else {})

    dataset = datasets.Dataset.from_dict({"text": texts})
    return dataset.map(tokenize, batched=True, remove_columns=["text"]).map(group, batched=True)


def early_stopping_arguments(folder, kind=tf.TrainingArguments, **changes):
    """The weights never move, so every loss can be computed afterwards, and the third evaluation ends the run."""
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True, "max_grad_norm": 0}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 3}
    return arguments(folder, kind, learning_rate=0.0, num_train_epochs=9, **settings | sizes | changes)


def check_run(trainer, passes, last_gradients, causal=False):
    """The losses are true, the evaluations are alike, and each epoch has its own noise."""
    model = trainer.model.eval()
    assert len(passes.evaluations) == EPOCHS and len({tuple(rows_of(one)) for one in passes.evaluations}) == 1
    evaluation = true_loss(model, passes.evaluations[0], causal).item()
    assert logged(trainer, "eval_loss") == pytest.approx([evaluation] * EPOCHS, rel=1e-5)
    losses = [true_loss(model, step, causal) for step in passes.steps]
    assert logged(trainer) == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    losses[-1].backward()
    torch.testing.assert_close(last_gradients.values, gradients(model), atol=1e-5, rtol=0)
    rows = rows_of(itertools.chain(*passes.steps))
    assert len(set(rows)) == len(rows) // (EPOCHS if causal else 1)


@pytest.mark.parametrize(
    ("kind", "callback"),
    [
        ("bert", hp.SmoothedMetricsCallback),
        ("bert", hp.CheckpointOffsetCallback),
        ("gpt2", hp.SmoothedMetricsCallback),
        ("llama", hp.CheckpointOffsetCallback),
    ],
)
def test_run_mlm_and_run_clm(kind, callback, tmp_path):
    causal, model = kind != "bert", make_model(kind, TOKENIZER)
    blocks = blocks_of(distinct_documents(16, sentences=2), causal)
    train, held_out = blocks.select(range(12)), blocks.select(range(12, 16))
    collator = (hp.DataCollatorForCausalLM if causal else hp.DataCollatorForWholeWordMLM)(TOKENIZER, BLOCK)
    callbacks = [tf.EarlyStoppingCallback(EPOCHS - 1), callback(), passes := Passes(model), last := Gradients()]
    trainer = tf.Trainer(model, early_stopping_arguments(tmp_path), collator, train, held_out, callbacks=callbacks)
    trainer.train()

    check_run(trainer, passes, last, causal)
    batches = list(itertools.chain(*passes.steps))
    texts = [{"ids": torch.where(one["labels"] == -100, one["input_ids"], one["labels"])} for one in batches]
    assert sorted(rows_of(texts, "ids")) == sorted(map(tuple, list(train["input_ids"]) * EPOCHS))
    assert all(batch["attention_mask"].all() for batch in batches)


def test_a_seq2seq_trainer_that_predicts_with_generate(tmp_path):
    wrong_ids = {"bos_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1, "forced_eos_token_id": 1}
    model, generated = make_model("bart", TOKENIZER, **wrong_ids), []
    texts = [text[: 20 + 2 * at] for at, text in enumerate(distinct_documents(12, sentences=4))]
    rows = datasets.Dataset.from_dict({"text": texts}).map(lambda batch: TOKENIZER(batch["text"]), batched=True)
    args = early_stopping_arguments(
        tmp_path, tf.Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=6
    )
    trainer = tf.Seq2SeqTrainer(
        model,
        args,
        hp.DataCollatorForBartDenoising(TOKENIZER, 64),
        rows.select(range(8)),
        rows.select(range(8, 12)),
        compute_metrics=lambda output: generated.append(output.predictions.tolist()) or {},
        callbacks=[
            tf.EarlyStoppingCallback(EPOCHS - 1),
            hp.SmoothedMetricsCallback(),
            passes := Passes(model),
            last := Gradients(),
        ],
    )
    trainer.train()

    check_run(trainer, passes, last)
    targets = rows_of(itertools.chain(*passes.steps), "labels")
    unpadded = [[token for token in row if token != -100] for row in targets]
    assert sorted(unpadded) == sorted(rows[:8]["input_ids"] * EPOCHS)
    assert trainer.predict(rows.select(range(8, 12))).predictions.tolist() == generated[0] == generated[-1]
    assert all(row[0] == TOKENIZER.sep_token_id and TOKENIZER.sep_token_id in row[1:] for row in generated[0])
    assert model.generation_config.eos_token_id == TOKENIZER.sep_token_id


@pytest.mark.parametrize(
    ("function", "callbacks"),
    [(None, [hp.PreviewCallback]), (hp.token_mean_loss, []), (hp.token_mean_loss, [hp.SmoothedMetricsCallback])],
)
def test_label_smoothing_is_applied(function, callbacks, tmp_path):
    model, collator = make_model("bart", TOKENIZER), hp.DataCollatorForBartDenoising(TOKENIZER, 64)
    stream = hp.SampleStream(CHINESE)
    args = arguments(tmp_path, tf.TrainingArguments, gradient_accumulation_steps=2, label_smoothing_factor=0.3)
    args.max_steps, expected = 1, true_loss(model, [collator(list(stream))], smoothing=0.3).item()
    trainer = tf.Trainer(model, args, collator, stream, compute_loss_func=function, callbacks=callbacks)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-6)


def test_a_micro_batch_with_no_label_adds_nothing(tmp_path):
    rows = [{"input_ids": [200, 201], "labels": [-100, -100]}, {"input_ids": [200, 201, 202]}]
    model, collator = make_model("llama", TOKENIZER), hp.DataCollatorForCausalLM(TOKENIZER)
    expected = true_loss(model, [collator(rows)], causal=True).item()
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    args = arguments(tmp_path, tf.TrainingArguments, max_steps=1, **sizes)
    (trainer := tf.Trainer(model, args, collator, rows, callbacks=[hp.SmoothedMetricsCallback()])).train()
    assert logged(trainer) == pytest.approx([expected]) and math.isfinite(*logged(trainer, "grad_norm"))


def test_a_subclass_keeps_its_own_loss(tmp_path):
    class Own(tf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return 0 * model(**inputs).loss + 7 * (inputs["labels"] != -100).sum() / num_items_in_batch

    args = arguments(tmp_path, tf.TrainingArguments, max_steps=1, gradient_accumulation_steps=2)
    parts = make_model("bart", TOKENIZER), args, hp.DataCollatorForBartDenoising(TOKENIZER, 64), CHINESE
    assert Own(*parts, callbacks=[hp.SmoothedMetricsCallback()]).train().training_loss == pytest.approx(7)


@pytest.mark.parametrize("workers", [{}, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}])
def test_a_stream_with_no_callback_of_ours_goes_on_in_each_epoch(workers, tmp_path):
    stream, collator = hp.SampleStream(distinct_documents(8, sentences=2)), hp.DataCollatorForWholeWordMLM(TOKENIZER)

    def train(resume=None):
        passes = Passes(model := make_model("bert", TOKENIZER))
        args = arguments(tmp_path, tf.TrainingArguments, eval_strategy="epoch", save_steps=3, **workers)
        tf.Trainer(model, args, collator, stream, stream, callbacks=[passes]).train(resume)
        assert len({tuple(rows_of(one)) for one in passes.evaluations}) == 1
        return [tuple(token for token in row if token) for row in rows_of(itertools.chain(*passes.steps))]

    samples = [tuple(collator([row])["input_ids"][0].tolist()) for row in stream.__getitems__(range(8 * EPOCHS))]
    assert sorted(seen := train()) == sorted(samples) and len(set(seen)) == 8 * EPOCHS
    assert train(str(tmp_path / "checkpoint-3")) == seen[12:]
