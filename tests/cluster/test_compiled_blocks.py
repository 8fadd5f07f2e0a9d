"""Compiled blocks with their real values, which Inductor gives on a CPU."""

import functools
import logging
import os
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from hf_pretrain import DataCollatorForCausalLM, PretrainTrainer
from hf_pretrain.training import compilation

from ..parts import arguments, documents, logged, make_model, make_tokenizer, weights
from ..recipes.test_continued import publish
from .runs import assert_identical, copy_halfway, series, tensors, train

TOKENIZER = make_tokenizer("wordpiece")


def trained(folder, kind, model_changes, **changes):
    model, collator = make_model(kind, TOKENIZER, **model_changes), DataCollatorForCausalLM(TOKENIZER, 128)
    args = arguments(folder, max_steps=8, eval_strategy="steps", eval_steps=4, per_device_eval_batch_size=3, **changes)
    trainer = PretrainTrainer(model, args, collator, documents(64), documents(7))
    trainer.train()
    return trainer


def test_all_layers_and_lengths_share_one_graph_and_train_as_eager_ones(tmp_path, monkeypatch):
    stance = torch.compiler.set_stance
    monkeypatch.setattr(torch.compiler, "set_stance", lambda name: stance(name.replace("eager_on", "fail_on")))
    counters.clear()
    eager, compiled = (trained(tmp_path, "qwen3", {"num_hidden_layers": 3}, torch_compile=on) for on in (False, True))
    assert counters["stats"]["unique_graphs"] == 1
    assert logged(compiled) == pytest.approx(logged(eager), abs=1e-4)
    torch.testing.assert_close(weights(compiled.model), weights(eager.model), atol=1e-3, rtol=0)
    assert not any("forward" in vars(block) for block in compiled.model.model.layers)


def test_a_model_that_does_not_compile_trains_eagerly_after_one_line(tmp_path, caplog):
    """Its routers' logits leave the blocks through hooks. They must not be lost in silence."""
    experts = {"num_local_experts": 4, "router_aux_loss_coef": 0.1}
    with caplog.at_level(logging.WARNING, "hf_pretrain"):
        eager, compiled = (trained(tmp_path, "mixtral", experts, torch_compile=on) for on in (False, True))
    (line,) = [record.getMessage() for record in caplog.records if "compile" in record.getMessage()]
    assert "trains eagerly" in line and "\n" not in line
    assert logged(compiled) == logged(eager) and logged(compiled, "router_loss") == logged(eager, "router_loss") != []


@pytest.mark.parametrize(
    ("recipe", "backend", "more"),
    [
        ("causal_lm", "ddp", "--gradient_checkpointing"),
        ("causal_lm", "fsdp2", "--use_peft --lora_dropout 0 --learning_rate 0.01 --isolate_documents false"),
        pytest.param("causal_lm", "context_parallel dp_shard=1", "", marks=pytest.mark.all_pairs),
        pytest.param("accelerate_loop", "ddp", "", marks=pytest.mark.all_pairs),
    ],
)
def test_back_ends_train_as_they_do_eagerly_and_resume(recipe, backend, more, text, tmp_path):
    if "peft" in more:
        more += f" --model_name_or_path {publish(tmp_path / 'start')}"
    run = functools.partial(train, text, recipe=recipe, backend=backend, precision="no")
    run(eager := tmp_path / "eager", more=more).check()
    assert "Compiled in" in run(compiled := tmp_path / "compiled", more=f"{more} --torch_compile").check()
    for key in ("loss", "grad_norm", "eval_loss"):
        assert series(compiled, key) == pytest.approx(series(eager, key), rel=1e-3)
    assert tensors(compiled).keys() == tensors(eager).keys()
    assert "Compiled in" in run(copy_halfway(compiled, tmp_path / "resumed"), more=more).check()
    assert_identical(tmp_path / "resumed", compiled)


def no_compiler_on_rank_1():
    if os.environ["RANK"] == "1":
        from torch._inductor import config

        config.cpp.cxx, config.force_disable_caches = ("no-such-compiler",), True


def test_if_one_rank_cannot_compile_all_train_eagerly(finished, text, tmp_path):
    more = "--torch_compile --pad_to_multiple_of 1"
    output = train(text, tmp_path, "mlm", "fsdp2", more=more, before=no_compiler_on_rank_1).check()
    assert output.count("trains eagerly") == 1
    assert_identical(tmp_path, finished("mlm", "fsdp2"))


def test_a_model_that_the_script_has_compiled_is_left_alone(tmp_path, caplog):
    model = make_model("llama", TOKENIZER)
    model.model.layers[0].compile(backend="eager")
    args, collator = arguments(tmp_path, max_steps=2), DataCollatorForCausalLM(TOKENIZER, 128)
    with caplog.at_level(logging.INFO, "hf_pretrain"), mock.patch.object(compilation, "wants_blocks", lambda *_: True):
        assert PretrainTrainer(model, args, collator, documents(8)).train().global_step == 2
    assert "Compiling" not in caplog.text
