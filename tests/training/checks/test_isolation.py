import itertools

import pytest
import torch
import torch.nn.functional as F
from transformers import modeling_flash_attention_utils as flash

from hf_pretrain import DataCollatorForCausalLM
from hf_pretrain.errors import InputError
from hf_pretrain.loss.computer import LossComputer
from hf_pretrain.modeling import inputs as model_inputs
from hf_pretrain.training.checks.isolation import check_isolation

from ...parts import counting_tokenizer, make_model

TOKENIZER, CPU = counting_tokenizer(300), torch.device("cpu")
COLLATOR = DataCollatorForCausalLM(TOKENIZER, 32, isolate_documents=True)
END = TOKENIZER.sep_token_id
ROWS = [[[110, 111, 112, END], [120, 121, END], [130, 131, 132, 133, END]], [[140, END], [150, 151, 152, 153, END]]]


def attention(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    """`flash_attn_func` in plain PyTorch."""
    q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=softmax_scale).transpose(-3, -2)


def varlen_attention(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
):
    """`flash_attn_varlen_func` in plain PyTorch, with its demands on the arguments."""
    assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert cu_seqlens_q.diff().max() <= min(max_seqlen_q, max_seqlen_k) and cu_seqlens_q[-1] == len(q)
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    return torch.cat([attention(q[a:b], k[a:b], v[a:b], dropout_p, softmax_scale, causal) for a, b in spans])


@pytest.fixture
def build(monkeypatch):
    """Makes a model. With FlashAttention, all but the kernel is transformers' own code."""
    kernels = attention, varlen_attention, None, flash._pad_input, flash._unpad_input
    options = flash._lazy_define_process_function(varlen_attention)
    if hasattr(flash, "_process_with_kvcache_kwargs_fn"):  # Not in transformers 5.18.
        options = options, dict
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *given, **named: (kernels, options))

    def make(kind, implementation, **changes):
        model = make_model(kind, TOKENIZER, **changes)
        model.config._attn_implementation = implementation
        return model

    return make


@pytest.mark.parametrize("implementation", ["sdpa", "eager", "flash_attention_2"])
@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "qwen3"])
@pytest.mark.parametrize("rows", [ROWS, [row[:1] for row in ROWS]], ids=["several", "one"])
def test_two_rows_score_as_their_documents_do_alone(kind, implementation, rows, build):
    alone, documents = build(kind, "eager"), [torch.tensor([one]) for row in rows for one in row]
    expected = sum(alone(ids, labels=ids).loss * (ids.numel() - 1) for ids in documents)
    model = build(kind, implementation)
    found = LossComputer(model)(model, COLLATOR([{"input_ids": list(itertools.chain(*row))} for row in rows])).loss
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, list(one.parameters())) for loss, one in [(found, model), (expected, alone)]),
        atol=1e-4,
        rtol=0,
    )
    check_isolation(model, COLLATOR, CPU)


def test_flash_attention_is_refused_where_one_process_splits_the_rows(build):
    model = build("llama", "flash_attention_2")
    with pytest.raises(InputError, match="one process a GPU"):
        LossComputer(model)(torch.nn.DataParallel(model), COLLATOR([{"input_ids": row[0]} for row in ROWS]))


def test_a_sliding_window_still_applies(build):
    model = build("mistral", "sdpa", sliding_window=2)
    batch = COLLATOR([{"input_ids": list(itertools.chain(*row))} for row in ROWS])
    score = LossComputer(model)(model, batch)
    torch.testing.assert_close(score.loss / len(score.labels), model(**batch, use_cache=False).loss)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_check_refuses_flash_attention_that_gets_no_offsets(bf16, build, monkeypatch):
    model = build("llama", "flash_attention_2")
    with torch.autocast("cpu", enabled=bf16):
        check_isolation(model, COLLATOR, CPU)
        monkeypatch.setattr(model_inputs, "_packed_arguments", lambda *given: {})
        with pytest.raises(InputError, match="LlamaForCausalLM lets attention cross"):
            check_isolation(model, COLLATOR, CPU)


def test_the_check_refuses_a_model_that_ignores_positions_only_if_isolation_is_asked_for():
    model = make_model("bloom", TOKENIZER)
    check_isolation(model, DataCollatorForCausalLM(TOKENIZER), CPU)
    with pytest.raises(InputError, match="BloomForCausalLM lets attention cross"):
        check_isolation(model, COLLATOR, CPU)


def test_the_check_leaves_the_modes_and_the_random_state():
    model = make_model("gpt2", TOKENIZER, dropout=0.5)
    model.lm_head.eval().register_forward_hook(lambda module, inputs, output: output + 0 * torch.rand(()))
    state = torch.get_rng_state()
    check_isolation(model, COLLATOR, CPU)
    assert torch.equal(torch.get_rng_state(), state) and model.training and not model.lm_head.training
