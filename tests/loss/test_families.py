"""Models that are not on the list of known ones: their heads are measured at the start."""

import pytest
import torch
import transformers as tf

import hf_pretrain as hp
from hf_pretrain.loss.computer import LossComputer

from ..parts import arguments, counting_tokenizer, documents, logged, make_model, make_tokenizer
from .test_computer import batch_for, gradients

TOKENIZER = counting_tokenizer(300)
FAMILIES = {
    "gemma3_text": {"final_logit_softcapping": 0.5, "head_dim": 8},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.5},
    "mixtral": {"num_local_experts": 3, "router_aux_loss_coef": 0.5},
    "granite": {"logits_scaling": 6.0},
    "cohere": {"logit_scale": 0.3},
    "phi3": {},
    "olmo3": {},
    "smollm3": {},
    "nanochat": {"final_logit_softcapping": 0.7},
    "t5gemma": {},
}


def small_t5gemma(vocab_size):
    half = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    half |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": vocab_size,
        "final_logit_softcapping": 0.5,
    }
    return tf.T5GemmaConfig(encoder=half, decoder=dict(half), vocab_size=vocab_size)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_chunked_loss_and_its_gradients_are_the_models_own(kind):
    model = (
        tf.AutoModelForSeq2SeqLM.from_config(small_t5gemma(300))
        if kind == "t5gemma"
        else make_model(kind, TOKENIZER, **FAMILIES[kind])
    )
    batch, computer = batch_for(model), LossComputer(model)
    computer.check_head(torch.device("cpu"))
    own = model(**batch, **{"output_router_logits": True} if "router_aux_loss_coef" in FAMILIES[kind] else {}).loss
    sizes = []
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, output: sizes.append(output.numel()))
    score = computer(model, batch)
    assert sizes == [0]
    torch.testing.assert_close(score.loss / len(score.labels), own, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        gradients(model, score.loss / len(score.labels)), gradients(model, own), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("change", ["logits", "loss"])
def test_a_model_that_does_something_else_keeps_its_own_head(change):
    model = make_model("phi3", TOKENIZER)
    model.register_forward_hook(lambda _, __, outputs: _bend(outputs, change))
    (computer := LossComputer(model)).check_head(torch.device("cpu"))
    sizes = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: sizes.append(output.numel()))
    computer(model, batch_for(model))
    assert sizes == [30 * 12 * 300]


def _bend(outputs, name):
    if name in outputs:
        outputs[name] = outputs[name].abs() + 1


@pytest.mark.parametrize(
    "changes",
    [{}, {"chunked_loss": False}, {"label_smoothing_factor": 1e-9}, {"compute_loss_func": hp.token_mean_loss}],
    ids=" ".join,
)
def test_the_balance_loss_is_applied_and_logged_on_every_path(changes, tmp_path):
    tokenizer, function = make_tokenizer("wordpiece"), changes.get("compute_loss_func")
    args = arguments(tmp_path, max_steps=1, **{} if function else changes)

    def train(coefficient):
        model = make_model("mixtral", tokenizer, num_local_experts=4, router_aux_loss_coef=coefficient)
        collator = hp.DataCollatorForCausalLM(tokenizer, 128)
        (trainer := hp.PretrainTrainer(model, args, collator, documents(4), compute_loss_func=function)).train()
        assert not model.config.output_router_logits
        return trainer

    plain, balanced = train(0.0), train(0.5)
    (router_loss,) = logged(balanced, "router_loss")
    assert logged(balanced)[0] == pytest.approx(logged(plain)[0] + 0.5 * router_loss, abs=1e-4) and router_loss > 1
    assert not logged(plain, "router_loss")


def test_the_stock_trainer_is_refused_experts_with_no_balance_loss(tmp_path):
    tokenizer = make_tokenizer("wordpiece")
    model, args = make_model("mixtral", tokenizer, num_local_experts=2), arguments(tmp_path, max_steps=1)
    collator, stream = hp.DataCollatorForCausalLM(tokenizer, 128), hp.SampleStream(documents(4))
    with pytest.raises(hp.InputError, match="output_router_logits = True"):
        tf.Trainer(model, args, collator, stream, compute_loss_func=hp.token_mean_loss).train()


def test_a_checkpoint_of_the_stock_trainer_gets_the_balance_loss(tmp_path):
    tokenizer = make_tokenizer("wordpiece")
    collator = hp.DataCollatorForCausalLM(tokenizer, 128)
    model = make_model("mixtral", tokenizer, num_local_experts=2, router_aux_loss_coef=0.5)
    stream = hp.SampleStream(documents(8))
    tf.Trainer(model, arguments(tmp_path, max_steps=1, save_steps=1), collator, stream).train()
    trainer = hp.PretrainTrainer(model, arguments(tmp_path, max_steps=2), collator, stream)
    trainer.train(resume_from_checkpoint=True)
    assert len(logged(trainer)) == 2 and len(logged(trainer, "router_loss")) == 1
