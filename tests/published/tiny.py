"""A tiny random model of any architecture, made by shrinking its default config."""

import contextlib
import inspect
import re

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from hf_pretrain.text.tokenization.tokenizers import T5_TOKENS

LOADERS = {
    "causal": tf.AutoModelForCausalLM,
    "multimodal": tf.AutoModelForMultimodalLM,
    "encoder": tf.AutoModelForMaskedLM,
    "seq2seq": tf.AutoModelForSeq2SeqLM,
}
SPECIAL = [
    "<pad>",
    "<s>",
    "</s>",
    "<mask>",
    "<|endoftext|>",
    *T5_TOKENS[:20],
    *(f"<medium_{number}>" for number in range(8)),
]
SIZE = len(SPECIAL) + 256
SIZES = {
    "(.*_)?hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|lru_width|d_embed": 32,
    ".*intermediate_size.*|.*ffn_dim|d_ff|dff|d_inner|hidden_dim|ffn_hidden_size|.*projection_dim": 32,
    "num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|depth|num_blocks": 2,
    "(num|encoder|decoder)_attention_heads|n_heads?|num_heads|attention_heads|.*key_value_heads|num_kv_heads": 2,
    "(global_|v_)?head_dim|d_kv|d_head|.*_lora_rank|linear_.*_head_dim|mamba_d_head|mamba_head_dim|dim_head": 16,
    "qk_.*_head_dim|rotary_dim|.*state_size|mamba_d_state|.*chunk_size|hidden_size_per_layer_input": 8,
    "(moe_)?num_(local_)?experts|n_routed_experts|mamba_n(um)?_heads": 4,
    "num_experts_per_tok|moe_topk|moe_k|linear_num_.*_heads|mm_tokens_per_image": 2,
    "n_groups?|topk_group|mamba_n_groups|first_k_dense_replace": 1,
    "vocab_size(_per_layer_input)?|(decoder|src|tgt)_vocab_size": SIZE,
    "mamba_d_ssm|max_position_embeddings|n_positions": 64,
    "num_kv_shared_layers": 0,
}
NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")  # Some defaults lack them.
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
CHANGES = {
    "mamba2": {"num_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "qwen2_vl_text": {"rope_parameters": MROPE},
    "qwen2_5_vl_text": {"rope_parameters": MROPE},
    "qwen3_vl_text": {"rope_parameters": MROPE},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_moe_text": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}


def byte_tokenizer(template="<s> $A"):
    names = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    roles = dict(zip(["pad_token", "bos_token", "eos_token", "mask_token"], SPECIAL, strict=False))
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=SPECIAL[4:], **roles)


def small_settings(config):
    settings, media = {}, iter(range(len(SPECIAL) - 8, len(SPECIAL)))
    for name in inspect.signature(type(config)).parameters:
        value = vars(config).get(name)
        size = next((size for names, size in SIZES.items() if re.fullmatch(names, name)), None)
        if isinstance(value, tf.PreTrainedConfig):
            settings[name] = small_settings(value) | {"model_type": value.model_type}
        elif size is not None and (type(value) is int or (value is None and name in NEEDED)):
            settings[name] = size
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"):
            settings[name] = {"p": 0, "b": 1}.get(name[0], 2)
        elif re.search("token_(id|index)$", name) and type(value) is int:
            settings[name] = next(media, len(SPECIAL) - 1)
    if config.model_type.endswith(("t5", "switch_transformers")):
        settings["decoder_start_token_id"] = 0
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    return settings | CHANGES.get(config.model_type, {})


def tiny_model(family, kind, **changes):
    config_class = tf.CONFIG_MAPPING[kind]
    settings = small_settings(config_class()) | changes
    if family == "causal" and "is_decoder" in inspect.signature(config_class).parameters:
        settings["is_decoder"] = True
    config = config_class(**settings)
    with torch.device("meta"):
        assert LOADERS[family].from_config(config).num_parameters() < 2e7, "It did not shrink."
    torch.manual_seed(0)
    model = LOADERS[family].from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():  # Gates and biases that start at zero would hide a tensor that is lost.
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model


def logits(model, last):
    """On a row that holds the id `last`."""
    ids = torch.tensor([[1, 40, last, 99, 120, 64, 150, 2]], device=model.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {"use_cache": False}
    with torch.no_grad(), contextlib.ExitStack() as stack:
        stack.callback(model.train, model.training)
        return model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), **decoder).logits.float()
