"""A tensor's optimizer, weight decay and FLOPs follow its role."""

import contextlib
import copy
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers as tf
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from hf_pretrain import DataCollatorForCausalLM, PretrainTrainer, RecipeArguments
from hf_pretrain.metrics.flops import FlopCounter
from hf_pretrain.metrics.step_stats import StepTotals
from hf_pretrain.modeling.roles import weights_of
from hf_pretrain.runner.planning.step import StateBytes
from hf_pretrain.training.optim import optimizers
from hf_pretrain.training.optim.earlier_groups import groups_by_shape
from hf_pretrain.training.optim.muon import orthogonalise

from ..parts import arguments, documents
from ..published.tiny import SIZE, byte_tokenizer, tiny_model

ONE_TOKEN = StepTotals(1, 1, 0, 1, 1, 1, correct=0, loss=0)
MUON, DECAYED, PLAIN = (True, True), (False, True), (False, False)


def treatments(model, folder):
    """By name: whether Muon trains it, and whether it decays."""
    groups = optimizers.parameter_groups(model, arguments(folder, optimizer="muon"))
    found = {id(one): (group["muon"], group["weight_decay"] > 0) for group in groups for one in group["params"]}
    return {name: found[id(one)] for name, one in model.named_parameters() if one.requires_grad}


def block_flops(model):
    counter = FlopCounter(model)
    return counter(ONE_TOKEN._replace(labels=0)) - counter.attention(ONE_TOKEN)


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("qwen3_moe", {"gate_up_proj": MUON, "down_proj": MUON, "mlp.gate.weight": MUON, "lm_head.weight": DECAYED}),
        ("gpt_oss", {"gate_up_proj": MUON, "gate_up_proj_bias": PLAIN, "sinks": PLAIN}),
        ("mamba", {"A_log": PLAIN, ".D": PLAIN, "conv1d.weight": DECAYED, "x_proj.weight": MUON}),
        ("gpt2", {"c_attn.weight": MUON, "wpe.weight": DECAYED}),
        ("rwkv", {"time_mix_key": PLAIN}),
    ],
)
def test_each_tensor_gets_the_optimizer_and_the_decay_of_its_role(kind, wanted, tmp_path):
    found = treatments(tiny_model("causal", kind), tmp_path)
    assert {end: {found[name] for name in found if name.endswith(end)} for end in wanted} == {
        end: {treatment} for end, treatment in wanted.items()
    }


def test_a_norm_of_two_dimensions_and_new_rows_under_lora_get_no_muon(tmp_path):
    found = treatments(tiny_model("causal", "cohere", use_qk_norm=True), tmp_path)
    assert found["model.layers.0.self_attn.q_norm.weight"] == PLAIN
    settings = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[5, 6])
    found = treatments(peft.get_peft_model(tiny_model("causal", "llama"), settings), tmp_path)
    assert found == {name: MUON if "lora_" in name else DECAYED for name in found} and DECAYED in found.values()


class Outer(torch.nn.Module):
    """It hides the model's methods, as DDP does."""

    def __init__(self, module):
        super().__init__()
        self.module = module


def with_checkpointing(model):
    apply_activation_checkpointing(model, check_fn=lambda module: not isinstance(module, tf.PreTrainedModel))
    return model


@pytest.mark.parametrize("kind", ["mixtral", "gpt2"])
@pytest.mark.parametrize("wrap", [Outer, torch.compile, with_checkpointing])
def test_a_wrapper_changes_no_role_and_no_count(wrap, kind):
    model = tiny_model("causal", kind)
    wrapped = wrap(copy.deepcopy(model))
    assert [one[2:] for one in weights_of(wrapped)] == [one[2:] for one in weights_of(model)]
    assert FlopCounter(wrapped)(ONE_TOKEN) == FlopCounter(model)(ONE_TOKEN)


def test_mfu_and_the_plan_count_the_experts(tmp_path):
    model = tiny_model("causal", "qwen3_moe", num_experts=4)
    attention, router, expert = 4 * 32 * 32, 4 * 32, 3 * 32 * 32
    assert block_flops(model) == 2 * 6 * (attention + router + 2 * expert)
    moments = 2 * model.num_parameters() - 2 * (attention + router + 4 * expert)
    assert StateBytes.of(model, arguments(tmp_path, optimizer="muon", kind=RecipeArguments)).optimizer == 4 * moments
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"])
    assert block_flops(peft.get_peft_model(model, settings)) == 2 * (4 * (attention + router + 2 * expert) + 6 * 128)


def test_only_what_a_token_meets_counts():
    assert FlopCounter(tiny_model("causal", "mamba")).attention(ONE_TOKEN) == 0
    whole = tiny_model("multimodal", "llava")
    text = tf.AutoModelForCausalLM.from_config(whole.config.text_config)
    assert FlopCounter(whole)(ONE_TOKEN) == FlopCounter(text)(ONE_TOKEN) == block_flops(text) + 6 * (SIZE * 32 + 128)


def train(model, folder, resume=None, **changes):
    args = arguments(folder, max_steps=2, save_steps=1, lr_scheduler_type="constant_with_warmup", **changes)
    trainer = PretrainTrainer(model, args, DataCollatorForCausalLM(byte_tokenizer(), 8), documents(16))
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def test_muon_orthogonalises_each_expert_alone(tmp_path):
    model = tiny_model("causal", "qwen3_moe", num_experts=4)
    experts = model.model.layers[0].mlp.experts.gate_up_proj
    before, experts.grad = experts.detach().clone(), torch.randn_like(experts)
    optimizers.make_optimizer(model, arguments(tmp_path, optimizer="muon", weight_decay=0)).step()
    alone = torch.cat([orthogonalise(gradient[None]) for gradient in experts.grad])
    torch.testing.assert_close(before - experts, 1e-2 * 0.2 * 64**0.5 * alone)


def test_the_trainers_own_adamw_does_not_decay_time_scales(tmp_path):
    model = tiny_model("causal", "mamba")
    mixer, (decayed, _) = model.backbone.layers[0].mixer, train(model, tmp_path).optimizer.param_groups
    assert {mixer.A_log, mixer.D, mixer.in_proj.weight} & set(decayed["params"]) == {mixer.in_proj.weight}


@contextlib.contextmanager
def without_roles():
    """Group the parameters as earlier releases did."""

    def groups(model, args):
        tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        return [
            {"params": group, "weight_decay": 0.0, "muon": group[0].ndim == 2 and group[0] not in tables}
            for group in groups_by_shape(model, args)
        ]

    with (
        mock.patch.object(optimizers, "parameter_groups", groups),
        mock.patch.object(PretrainTrainer, "get_decay_parameter_names", tf.Trainer.get_decay_parameter_names),
    ):
        yield


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("mixtral", {"optimizer": "muon", "head_lr_ratio": 2}), ("mamba", {"optimizer": "muon"}), ("mamba", {})],
)
def test_a_state_in_earlier_groups_resumes_with_each_tensors_moments(kind, changes, tmp_path):
    with without_roles():
        old = train(tiny_model("causal", kind), tmp_path / "old", **changes)
    shutil.copytree(tmp_path / "old/checkpoint-1", tmp_path / "new/checkpoint-1")
    new = train(tiny_model("causal", kind), tmp_path / "new", True, **changes)
    again = train(tiny_model("causal", kind), tmp_path / "new", True, **changes)

    def moments(trainer):
        states = {name: trainer.optimizer.state[one] for name, one in trainer.model.named_parameters()}
        return {name: state.get("momentum", state.get("exp_avg")) for name, state in states.items()}

    torch.testing.assert_close(moments(again), moments(new), rtol=0, atol=0)
    for name, moment in moments(new).items():
        if changes and ("experts" in name or "A_log" in name):  # It has another optimizer now.
            assert ("momentum" in new.optimizer.state[new.model.get_parameter(name)]) == ("experts" in name)
        else:
            torch.testing.assert_close(moment, moments(old)[name], rtol=0, atol=0)
