import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_pretrain.device_batch import DeviceBatch
from hf_pretrain.errors import InputError
from hf_pretrain.loss import cross_entropy as loss_module
from hf_pretrain.loss.computer import KNOWN_MODELS, LossComputer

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


def padded(batch, side="right"):
    real = torch.arange(12) < torch.arange(30)[:, None] % 9 + 4
    real = real if side == "right" else real.flip(1)
    return batch | {"attention_mask": real.long(), "labels": batch["labels"].masked_fill(~real, -100)}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: part.grad.clone() for name, part in model.named_parameters() if part.grad is not None}


def test_every_known_model_is_tested_here():
    assert {type(make_model(kind, TOKENIZER)).__name__ for kind in MODELS} == KNOWN_MODELS


@pytest.mark.parametrize("kind", [*MODELS, "bloom"])
def test_loss_gradients_and_accuracy_equal_the_stock_models(kind, monkeypatch):
    monkeypatch.setitem(loss_module.CHUNK_ELEMENTS, "cpu", 1)  # Three chunks.
    model = make_model(kind, TOKENIZER, **MODELS.get(kind, {}))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    batch, loss_computer = batch_for(model), LossComputer(model)
    stock = model(**batch)
    labels, logits = batch["labels"], stock.logits
    if type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        labels, logits = labels[:, 1:], logits[:, :-1]

    sizes = []
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, output: sizes.append(output.numel()))
    score = loss_computer(model, batch)
    assert sizes == [0 if kind in MODELS else stock.logits.numel()]
    torch.testing.assert_close(score.loss / len(score.labels), stock.loss, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        gradients(model, score.loss / len(score.labels)), gradients(model, stock.loss), atol=1e-5, rtol=0
    )
    assert torch.equal(score.predictions, logits.argmax(-1)[labels != -100])
    assert torch.equal(model(**batch).logits, stock.logits)  # The model is left as it was.


@pytest.mark.parametrize("kind", MODELS)
def test_padding_is_masked_as_the_stock_model_masks_it(kind):
    windows = {"modernbert": {"local_attention": 4, "num_hidden_layers": 2}, "mistral": {"sliding_window": 3}}
    model = make_model(kind, TOKENIZER, **MODELS[kind] | windows.get(kind, {}))
    full = batch_for(model)
    for batch in padded(full), padded(full, "left"), padded(full) | {"labels": full["labels"]}:
        score = LossComputer(model)(model, batch)
        torch.testing.assert_close(score.loss / len(score.labels), model(**batch).loss, atol=1e-5, rtol=0)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["labels", "attention_mask"])
def test_a_tensor_that_the_user_changes_on_the_device_is_read_from_there(name, in_place):
    model = make_model("bert", TOKENIZER)
    batch = DeviceBatch({key: value.clone() for key, value in batch_for(model).items()})
    batch.host = batch_for(model)
    if in_place:
        batch[name].copy_(padded(batch)[name])
    else:
        batch[name] = padded(batch)[name]
    score = LossComputer(model)(model, batch)
    torch.testing.assert_close(score.loss / len(score.labels), model(**batch).loss, atol=1e-5, rtol=0)


def test_labels_of_another_shape_are_refused():
    model = make_model("bert", TOKENIZER)
    batch = batch_for(model)
    with pytest.raises(InputError, match=r"shape \(30, 11\)"):
        LossComputer(model)(model, batch | {"labels": batch["labels"][:, 1:]})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_stays_close_to_fp32(dtype):
    model = make_model("bart", TOKENIZER)
    batch = batch_for(model)
    expected = gradients(model, model(**batch).loss)
    with torch.autocast("cpu", dtype):
        score = LossComputer(model)(model, batch)
    found = gradients(model, score.loss / len(score.labels) * 1024)
    assert score.loss.dtype == torch.float32
    torch.testing.assert_close({name: grad / 1024 for name, grad in found.items()}, expected, atol=2e-3, rtol=0)


def test_a_batch_with_no_label_gives_every_weight_a_zero_gradient():
    model = make_model("llama", TOKENIZER)
    batch = batch_for(model) | {"labels": torch.full((30, 12), -100)}
    found = gradients(model, LossComputer(model)(model, batch).loss)
    assert len(found) == len(list(model.parameters())) and not any(grad.any() for grad in found.values())
