import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_pretrain.training import loss as loss_module
from hf_pretrain.training.scorer import KNOWN_MODELS, Scorer

from ..parts import counting_tokenizer, make_model

TOKENIZER = counting_tokenizer(300)
MODELS = {
    **{kind: {} for kind in ["bart", "mbart", "t5", "mt5", "bert", "roberta", "xlm-roberta", "modernbert"]},
    **{kind: {} for kind in ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma", "gpt_neox", "olmo2"]},
    "gemma2": {"final_logit_softcapping": 0.5},
}


def batch_for(model):
    ids = torch.randint(105, 300, (30, 12), generator=torch.Generator().manual_seed(0))
    labels = ids.roll(1, 0).masked_fill(ids % 4 == 0, -100)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: part.grad.clone() for name, part in model.named_parameters() if part.grad is not None}


def test_every_known_model_is_tested_here():
    assert {type(make_model(kind, TOKENIZER)).__name__ for kind in MODELS} == KNOWN_MODELS


@pytest.mark.parametrize("kind", [*MODELS, "bloom"])
def test_loss_gradients_and_accuracy_equal_the_stock_models(kind, monkeypatch):
    monkeypatch.setitem(loss_module._CHUNK_ELEMENTS, "cpu", 1)  # Three chunks.
    model = make_model(kind, TOKENIZER, **MODELS.get(kind, {}))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    batch, scorer = batch_for(model), Scorer(model)
    stock = model(**batch)
    labels, logits = batch["labels"], stock.logits
    if type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        labels, logits = labels[:, 1:], logits[:, :-1]

    sizes = []
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, output: sizes.append(output.numel()))
    score = scorer(model, batch)
    assert sizes == [0 if kind in MODELS else stock.logits.numel()]
    torch.testing.assert_close(score.loss / len(score.labels), stock.loss, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        gradients(model, score.loss / len(score.labels)), gradients(model, stock.loss), atol=1e-5, rtol=0
    )
    assert torch.equal(score.predictions, logits.argmax(-1)[labels != -100])
    assert torch.equal(model(**batch).logits, stock.logits)  # The model is left as it was.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_stays_close_to_fp32(dtype):
    model = make_model("bart", TOKENIZER)
    batch = batch_for(model)
    expected = gradients(model, model(**batch).loss)
    with torch.autocast("cpu", dtype):
        score = Scorer(model)(model, batch)
    found = gradients(model, score.loss / len(score.labels) * 1024)
    assert score.loss.dtype == torch.float32
    torch.testing.assert_close({name: grad / 1024 for name, grad in found.items()}, expected, atol=2e-3, rtol=0)


def test_a_batch_with_no_label_gives_every_weight_a_zero_gradient():
    model = make_model("llama", TOKENIZER)
    batch = batch_for(model) | {"labels": torch.full((30, 12), -100)}
    found = gradients(model, Scorer(model)(model, batch).loss)
    assert len(found) == len(list(model.parameters())) and not any(grad.any() for grad in found.values())
