"""The results on BART's masked tokens, and a causal model's by position."""

import numpy as np
import pytest
import torch
from transformers import DataCollatorForSeq2Seq

import hf_pretrain as hp
from hf_pretrain.metrics.curves import by_position, corpus_names

from ..parts import arguments, counting_tokenizer, documents, make_model, make_tokenizer


@pytest.mark.parametrize(
    "noise", [{}, {"max_ngram": 3, "keep_ratio": 0.3}, {"token_deletion_ratio": 0.2, "rotate_ratio": 1}]
)
def test_the_masked_tokens_are_those_that_the_source_lacks(noise, tmp_path):
    tokenizer = counting_tokenizer()
    rows = hp.SampleStream([{"input_ids": np.arange(200 + 50 * n, 220 + 53 * n)} for n in range(8)], shuffle=False)
    collator, model = hp.DataCollatorForBartDenoising(tokenizer, 64, **noise), make_model("bart", tokenizer).eval()
    results = hp.PretrainTrainer(model, arguments(tmp_path, per_device_eval_batch_size=3), collator).evaluate(rows)

    batch = collator(list(rows))
    labels = batch.pop("labels")
    is_hidden = ~torch.isin(labels, batch["input_ids"]) & (labels != -100)  # No two tokens are the same.
    logits, wanted = model(**batch).logits[is_hidden], labels[is_hidden]
    assert results["eval_masked_loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, wanted).item())
    assert results["eval_masked_accuracy"] == (logits.argmax(1) == wanted).double().mean()
    assert results["eval_masked_share"] == pytest.approx(len(wanted) / int((labels != -100).sum()))
    assert corpus_names(results) == []


@pytest.mark.parametrize("isolates", [False, True])
def test_the_loss_by_position_counts_what_a_token_can_see(isolates, corpus, tmp_path):
    tokenizer = make_tokenizer("wordpiece")
    collator, model = hp.DataCollatorForCausalLM(tokenizer, 64, isolates), make_model("llama", tokenizer).eval()
    rows = hp.SampleStream(hp.MemmapDataset(corpus, 64), num_samples=7)
    results = hp.PretrainTrainer(model, arguments(tmp_path, per_device_eval_batch_size=3), collator).evaluate(rows)

    batch = collator(list(rows))
    labels, places = batch.pop("labels")[:, 1:], batch.get("position_ids", torch.arange(64).expand(7, 64))[:, :-1]
    logits = model(**batch, use_cache=False).logits[:, :-1]
    losses = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
    ranges = [(0, 8), (8, 16), (16, 32), (32, 64)]
    wanted = {(a, b): losses[(a <= places) & (places < b) & (labels != -100)].mean().item() for a, b in ranges}
    assert by_position(results) == pytest.approx(wanted)


def test_a_subclass_with_its_own_noise_has_no_masked_results(tmp_path):
    class Copying(hp.DataCollatorForBartDenoising):
        def corrupt(self, rows):
            return (rows.tokens, rows.offsets), (rows.tokens, rows.offsets)

    tokenizer = make_tokenizer("wordpiece")
    trainer = hp.PretrainTrainer(make_model("bart", tokenizer), arguments(tmp_path), Copying(tokenizer, 32))
    assert "eval_masked_loss" not in trainer.evaluate(documents(3))


def test_a_stock_collator_with_no_length_is_evaluated(tmp_path):
    tokenizer, rows = make_tokenizer("wordpiece"), [{"input_ids": [200, 201, 202], "labels": [200, 201, 202]}] * 2
    args, collator = arguments(tmp_path, remove_unused_columns=False), DataCollatorForSeq2Seq(tokenizer)
    results = hp.PretrainTrainer(make_model("llama", tokenizer), args, collator).evaluate(rows)
    assert results["eval_loss"] > 0 and not by_position(results)
