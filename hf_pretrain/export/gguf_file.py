"""Write a stock model as a GGUF file, for llama.cpp."""

from pathlib import Path

import gguf
import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import InputError
from .gguf_vocabulary import add_vocabulary
from .stock_model import NamedTensors, StockModel

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_FILE_TYPES = {
    torch.float32: gguf.LlamaFileType.ALL_F32,
    torch.float16: gguf.LlamaFileType.MOSTLY_F16,
    torch.bfloat16: gguf.LlamaFileType.MOSTLY_BF16,
}
_YARN_DEFAULTS = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def check_architecture(config: PreTrainedConfig) -> None:
    """Refuse what the file could not describe, since llama.cpp would run it as another model."""
    rope, kind = getattr(config, "rope_parameters", None) or {}, config.model_type
    scaling = rope.get("rope_type", "default")
    obstacles = {
        f"is of type {kind}": kind not in _ARCHITECTURES or "auto_map" in vars(config),
        "has a sliding window": getattr(config, "sliding_window", None),
        f"uses {getattr(config, 'hidden_act', None)}": getattr(config, "hidden_act", None) != "silu",
        "has biases in its attention": kind == "qwen3" and config.attention_bias,
        f"has its own settings for {scaling} rope": (
            scaling not in ("default", "linear", "yarn", *["llama3"] * (kind == "llama"))
            or any(rope.get(name) not in (None, usual) for name, usual in _YARN_DEFAULTS.items())
            or rope.get("partial_rotary_factor", 1) != 1
        ),
    }
    if obstacle := next((reason for reason, applies in obstacles.items() if applies), None):
        raise InputError(
            f"--format gguf covers plain {', '.join(_ARCHITECTURES)} models, and this one {obstacle}. Export it as a "
            "folder, and give that to llama.cpp's own converter, convert_hf_to_gguf.py."
        )


def write_gguf(model: StockModel, path: Path, name: str) -> None:
    config, architecture = model.empty.config, _ARCHITECTURES[model.empty.config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(name)
    add_vocabulary(writer, model.tokenizer, config.vocab_size)
    _add_shape(writer, config)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for own, tensor in _llama_cpp_tensors(model, pairs_rotate=architecture == gguf.MODEL_ARCH.LLAMA):
        if own.endswith("embed_tokens.weight"):
            writer.add_file_type(_FILE_TYPES[tensor.dtype])
        tensor = tensor.float() if tensor.ndim == 1 else tensor  # llama.cpp wants norms and biases in fp32.
        is_bf16 = tensor.dtype == torch.bfloat16  # numpy has no such type.
        values, kind = (tensor.view(torch.uint8), gguf.GGMLQuantizationType.BF16) if is_bf16 else (tensor, None)
        writer.add_tensor(names.get_name(own, (".weight", ".bias")) or own, values.numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    rope = config.rope_parameters
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _llama_cpp_tensors(model: StockModel, pairs_rotate: bool) -> NamedTensors:
    """transformers rotates the two halves of a head. For a Llama, llama.cpp rotates neighbouring pairs."""
    config, own, width = model.empty.config, model.empty.state_dict(), _head_width(model.empty.config)
    for name, tensor in model.tensors(with_carried=False):
        name = name if name in own else f"model.{name}"
        if name in own:
            if pairs_rotate and name.split(".")[-2] in ("q_proj", "k_proj"):
                tensor = tensor.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
            yield name, tensor
    if config.rope_parameters["rope_type"] == "llama3":  # llama.cpp divides each frequency by a stored factor.
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        yield "rope_freqs.weight", plain / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]


def _head_width(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
