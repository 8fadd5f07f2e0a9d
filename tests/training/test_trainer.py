import gc
import math
import tracemalloc

import pytest
import torch
import transformers as tf
from torch.nn.functional import cross_entropy

from hf_pretrain import (
    DataCollatorForBartDenoising,
    DataCollatorForCausalLM,
    DataCollatorForSpanCorruption,
    DataCollatorForUL2,
    DataCollatorForWholeWordMLM,
    InputError,
    MemmapDataset,
    PretrainTrainer,
    SampleStream,
    prepare,
)
from hf_pretrain.training.optim.muon import orthogonalise
from hf_pretrain.training.optim.optimizers import parameter_groups
from hf_pretrain.training.optim.schedule import Schedule

from ..parts import arguments, documents, from_hub, logged, make_model, make_tokenizer, weights

TOKENIZER = make_tokenizer("wordpiece")
BART = DataCollatorForBartDenoising(TOKENIZER, 128)


def trainer_for(folder, data=None, held_out=None, kind="bart", collator=BART, **changes):
    return PretrainTrainer(make_model(kind, TOKENIZER), arguments(folder, **changes), collator, data, held_out)


def test_evaluation_is_token_weighted_and_fixed(tmp_path):
    rows = documents(7)
    results = [trainer_for(tmp_path, per_device_eval_batch_size=size).evaluate(rows) for size in (1, 3, 3, 7)]
    model, batch = make_model("bart", TOKENIZER), BART(list(SampleStream(rows, shuffle=False)))
    outputs, wanted = model(**batch), batch["labels"] != -100
    others = {name: batch[name].roll(-3, 0) for name in ("input_ids", "attention_mask")}
    for result in results:
        assert result["eval_loss"] == pytest.approx(outputs.loss.item(), abs=1e-5)
        assert result["eval_perplexity"] == pytest.approx(math.exp(result["eval_loss"]))
        assert result["eval_accuracy"] == pytest.approx(
            (outputs.logits.argmax(-1) == batch["labels"])[wanted].float().mean().item()
        )
        assert result["eval_loss_wrong_source"] == pytest.approx(model(**batch | others).loss.item(), abs=1e-5)


def test_evaluation_memory_is_flat(tmp_path, corpus, request):
    trainer = trainer_for(
        tmp_path, kind="gpt2", collator=DataCollatorForCausalLM(TOKENIZER), per_device_eval_batch_size=25
    )
    gc.disable()  # A collection would empty Python's free lists, which the first round is there to fill.
    request.addfinalizer(gc.enable)
    peaks = []
    for rows in (10_000, 100, 10_000):
        tracemalloc.start()
        trainer.evaluate(SampleStream(MemmapDataset(corpus, 8), num_samples=rows))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 500_000


def test_ul2_reports_each_denoiser_and_metrics_can_be_added(tmp_path):
    (tmp_path / "matches.py").write_text(
        "import datasets\nimport evaluate\n"
        "class Matches(evaluate.Metric):\n"
        "    def _info(self):\n"
        "        ids = datasets.Features(predictions=datasets.Value('int64'), references=datasets.Value('int64'))\n"
        "        return evaluate.MetricInfo(description='', citation='', features=ids)\n"
        "    def _compute(self, predictions, references):\n"
        "        return {'share': sum(a == b for a, b in zip(predictions, references)) / len(references)}\n"
    )
    changes = {"kind": "t5", "collator": DataCollatorForUL2(TOKENIZER), "metrics": [str(tmp_path / "matches.py")]}
    trainer = trainer_for(tmp_path, documents(9), max_steps=8, **changes)
    trainer.train()
    results = trainer.evaluate(documents(9))
    assert len({results[f"eval_loss{name}"] for name in ("", "_R", "_S", "_X")}) == 4
    assert results["eval_matches_share"] == pytest.approx(results["eval_accuracy"]) and results["eval_accuracy"] > 0


def test_what_needs_logits_still_gets_them(tmp_path):
    args, collator = arguments(tmp_path), DataCollatorForWholeWordMLM(TOKENIZER, 128)
    trainer = PretrainTrainer(
        make_model("bert", TOKENIZER), args, collator, compute_metrics=lambda found: {"rows": len(found.predictions)}
    )
    assert trainer.evaluate(documents(5)).items() >= {"eval_rows": 5}.items()
    assert trainer.predict(documents(5)).predictions.shape[::2] == (5, len(TOKENIZER))


def test_plain_arguments_and_another_collator_work(tmp_path):
    rows = [
        {"input_ids": ids, "note": "not for the model"}
        for ids in TOKENIZER(documents(8), max_length=64, truncation=True).input_ids
    ]
    args = arguments(tmp_path, tf.TrainingArguments, max_steps=2)
    trainer = PretrainTrainer(make_model("bert", TOKENIZER), args, tf.DataCollatorForLanguageModeling(TOKENIZER), rows)
    assert trainer.train().global_step == 2 and len(logged(trainer, "accuracy")) == 2


def test_regrouping_cuts_padding_and_changes_nothing_else(tmp_path):
    runs = [
        trainer_for(tmp_path, documents(64), max_steps=3, gradient_accumulation_steps=4, regroup_by_length=flag)
        for flag in (True, False)
    ]
    for trainer in runs:
        trainer.train()
    assert logged(runs[0]) == pytest.approx(logged(runs[1]), abs=1e-5)
    assert logged(runs[0], "padding_share")[-1] < 0.7 * logged(runs[1], "padding_share")[-1]


def test_the_length_of_a_run(tmp_path, corpus):
    def steps(**length):
        data = MemmapDataset(corpus, 16, spans=[(0, 1600)])
        return trainer_for(
            tmp_path, data, kind="gpt2", collator=DataCollatorForCausalLM(TOKENIZER), **length
        ).args.max_steps

    assert (steps(max_steps=7), steps(max_tokens=640), steps(num_train_epochs=2)) == (7, 10, 50)


def test_the_schedules(tmp_path):
    settings = {"warmup_steps": 2, "warmup_start_factor": 0.2, "min_lr_ratio": 0.1, "decay_end_step": 6}
    trainer = trainer_for(tmp_path, documents(8), max_steps=8, learning_rate=1e-3, **settings)
    trainer.train()
    assert logged(trainer, "learning_rate") == pytest.approx(
        [1e-3 * x for x in (0.2, 0.6, 1, 0.8682, 0.55, 0.2318, 0.1, 0.1)], rel=1e-3
    )
    stable = Schedule.of(
        arguments(tmp_path, lr_scheduler_type="warmup_stable_decay", warmup_steps=1, min_lr_ratio=0), 10
    )
    assert [stable(step) for step in (1, 8, 9, 10)] == [1, 1, 0.5, 0]


def test_which_weights_decay_and_which_get_muon(tmp_path):
    model = make_model("bart", TOKENIZER)
    names = {id(part): name for name, part in model.named_parameters()}
    for group in parameter_groups(model, arguments(tmp_path, optimizer="muon")):
        for name in (names.pop(id(part)) for part in group["params"]):
            assert (group["weight_decay"] == 0) == ("bias" in name or "norm" in name)
            assert group["muon"] == (name.endswith(("proj.weight", "fc1.weight", "fc2.weight")))
    assert not names


def test_muon_orthogonalises_and_leaves_the_rest_to_adamw(tmp_path):
    torch.manual_seed(0)
    for shape in ((2, 8, 24), (2, 24, 8)):
        assert torch.linalg.svdvals(orthogonalise(torch.randn(shape))).sub(1).abs().max() < 0.35
    models = []
    for optimizer in ("muon", "adamw"):
        (trainer := trainer_for(tmp_path, documents(8), max_steps=1, warmup_steps=0, optimizer=optimizer)).train()
        models.append(trainer.model.model)
    torch.testing.assert_close(models[0].shared.weight, models[1].shared.weight)
    assert not torch.allclose(models[0].encoder.layers[0].fc1.weight, models[1].encoder.layers[0].fc1.weight, atol=1e-3)


def test_activation_checkpointing_and_compilation_keep_the_mathematics(tmp_path):
    from torch._dynamo.utils import counters

    runs = []
    for changes in ({}, {"gradient_checkpointing": True}, {"torch_compile_backend": "eager"}):
        (
            trainer := trainer_for(
                tmp_path,
                documents(64),
                kind="gpt2",
                collator=DataCollatorForCausalLM(TOKENIZER, 128),
                max_steps=10,
                **changes,
            )
        ).train()
        runs.append(logged(trainer))
    assert runs[1] == pytest.approx(runs[0], abs=1e-4) and runs[2] == pytest.approx(runs[0], abs=1e-4)
    assert 0 < counters["stats"]["unique_graphs"] <= 8


def test_what_would_go_wrong_is_named_before_training(tmp_path, caplog, monkeypatch):
    with pytest.raises(InputError, match="beyond the model's vocabulary"):
        PretrainTrainer(make_model("bart", TOKENIZER, vocab_size=4), arguments(tmp_path), BART)
    trainer_for(tmp_path, collator=DataCollatorForBartDenoising(TOKENIZER, 129))
    assert "has 128 positions" in caplog.text
    args = arguments(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="each would train alone"):
        PretrainTrainer(make_model("bart", TOKENIZER), args, BART)
    monkeypatch.delenv("WORLD_SIZE")
    trainer_for(tmp_path, kind="t5", fp16=True)
    assert "runs in fp32" in caplog.text and "T5 models overflow" in caplog.text


def test_gpt2s_evaluation_loss_equals_a_direct_computation(real_data, tmp_path):
    tokenizer, model = (from_hub(auto, "openai-community/gpt2") for auto in (tf.AutoTokenizer, tf.AutoModelForCausalLM))
    corpus = prepare(real_data / "en/books.jsonl", tmp_path / "corpus", tokenizer, max_documents=1)
    windows = MemmapDataset(corpus, 64, spans=[(0, 150)])
    results = PretrainTrainer(model, arguments(tmp_path), DataCollatorForCausalLM(tokenizer)).evaluate(windows)
    rows = [torch.tensor(sample["input_ids"])[None] for sample in windows]
    with torch.no_grad():
        total = sum(
            cross_entropy(model(row).logits[0, :-1].double(), row[0, 1:], reduction="sum").item() for row in rows
        )
    size = sum(len(tokenizer.decode(row[0, 1:]).encode()) for row in rows)
    print(results["eval_loss"], total / 147)
    assert results["eval_loss"] == pytest.approx(total / 147, abs=1e-5)
    assert results["eval_bits_per_byte"] == pytest.approx(total / math.log(2) / size, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "auto", "kind", "file", "ceiling"),
    [
        ("facebook/bart-base", tf.AutoModelForSeq2SeqLM, DataCollatorForBartDenoising, "en/books.jsonl", 3.0),
        ("google-t5/t5-small", tf.AutoModelForSeq2SeqLM, DataCollatorForSpanCorruption, "en/books.jsonl", 4.0),
        (
            "google-bert/bert-base-chinese",
            tf.AutoModelForMaskedLM,
            DataCollatorForWholeWordMLM,
            "zh/wiki_drcd_converted.jsonl",
            4.0,
        ),
    ],
)
def test_published_weights_know_our_layout(name, auto, kind, file, ceiling, real_data, tmp_path):
    tokenizer = from_hub(tf.AutoTokenizer, name)
    collator = kind(tokenizer, 96)
    corpus = prepare(real_data / file, tmp_path, tokenizer, max_documents=5)
    batch = collator(SampleStream(MemmapDataset(corpus, 96, split="sentences")).__getitems__(range(6)))
    with torch.no_grad():
        loss = from_hub(auto, name)(**batch).loss.item()
    assert loss < ceiling < math.log(len(tokenizer)) / 2  # Fresh weights score about the logarithm.


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_gpu_trains_in_mixed_precision(precision, tmp_path):
    trainer = trainer_for(tmp_path, documents(64), max_steps=30, use_cpu=False, **{precision: True})
    trainer.train()
    assert logged(trainer)[-1] < logged(trainer)[0] - 1 and weights(trainer.model).isfinite().all()
