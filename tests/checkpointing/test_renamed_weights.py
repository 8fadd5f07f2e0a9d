"""Models that `save_pretrained` stores under other names than they have in memory."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainingArguments

import hf_pretrain as hp

from ..parts import At, arguments, documents, make_model, make_tokenizer, weights

TOKENIZER = make_tokenizer("wordpiece")
TEXTS = documents(10)


def rename(folder, names):
    tensors = load_file(path := folder / "model.safetensors")
    for old, new in names.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, path, {"format": "pt"})


def old_bert(folder):
    (model := make_model("bert", TOKENIZER)).save_pretrained(folder)
    rename(folder, {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"})
    return type(model).from_pretrained(folder), hp.DataCollatorForWholeWordMLM(TOKENIZER, 32)


def mixtral(folder):
    return make_model("mixtral", TOKENIZER, num_local_experts=2), hp.DataCollatorForCausalLM(TOKENIZER, 32)


def train(parts, stock, folder, *callbacks, resume=None, **settings):
    model, collator = parts(folder.parent / "start")
    args = arguments(folder, TrainingArguments if stock else hp.PretrainArguments, max_steps=4, **settings)
    kind, callbacks = Trainer if stock else hp.PretrainTrainer, [hp.CheckpointOffsetCallback(), *callbacks]
    kind(model, args, collator, hp.SampleStream(TEXTS), TEXTS, callbacks=callbacks).train(resume)
    return model


@pytest.mark.parametrize("stock", [True, False])
@pytest.mark.parametrize("parts", [old_bert, mixtral])
def test_they_resume_exactly(parts, stock, tmp_path):
    whole, first = train(parts, stock, tmp_path / "whole"), train(parts, stock, tmp_path / "run", At(2))
    assert load_file(tmp_path / "run/checkpoint-2/model.safetensors").keys() - first.state_dict().keys()
    assert torch.equal(weights(train(parts, stock, tmp_path / "run", resume=True)), weights(whole))


def test_the_best_model_comes_back_whole(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    model = train(old_bert, False, tmp_path / "run", greater_is_better=True, **settings)
    assert torch.equal(weights(model), weights(type(model).from_pretrained(tmp_path / "run/checkpoint-1")))


def test_names_that_nothing_converts_are_refused(tmp_path):
    train(old_bert, True, tmp_path / "run", At(2))
    rename(tmp_path / "run/checkpoint-2", {"gamma": "delta"})
    with pytest.raises(hp.InputError, match="has no weights for .*LayerNorm.weight"):
        train(old_bert, True, tmp_path / "run", resume=True)
