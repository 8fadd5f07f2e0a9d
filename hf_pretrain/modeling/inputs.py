"""Turn a batch into a model's arguments, in the forms that do not make the host wait.

Given a 2D mask, or none, transformers reads from the device to choose an attention kernel. We make that choice from
the batch's CPU copy, and pass a form that it takes without looking: a 4D mask, a cache, or the documents' offsets.
"""

import inspect

import torch
import torch.nn.functional as F
from transformers import DynamicCache, PreTrainedConfig

from ..compat.modules import attention_implementation, is_compiled
from ..device_batch import on_host, to_device
from ..errors import InputError
from ..interfaces import Batch
from ..noise.padding import IGNORE_INDEX
from . import attention
from .facts import class_name

Inputs = dict[str, object]

# These use their masks for attention and nothing else. A test compares each with its own loss.
_BARTS = frozenset(f"{name}ForConditionalGeneration" for name in ("Bart", "MBart"))
_ENCODERS = _BARTS.union(
    [f"{name}ForConditionalGeneration" for name in ("T5", "MT5")],
    [f"{name}ForMaskedLM" for name in ("Bert", "Roberta", "XLMRoberta")],
)
DECODERS = frozenset(
    [f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "GPTNeoX", "Olmo2")]
    + ["GPT2LMHeadModel"]
)


def model_inputs(
    model: torch.nn.Module, wrapper: torch.nn.Module, batch: Batch, *, causal: bool, keep_padding_mask: bool = False
) -> Inputs:
    """The keyword arguments for `wrapper`, which runs the bare `model`.

    A model that is compiled whole never reads its masks, and each new form would compile it again, so it keeps the
    batch's own. With `keep_padding_mask`, for compiled blocks, an encoder gets a mask even if no row has padding.
    """
    attention.install()
    inputs: Inputs = {name: value for name, value in batch.items() if not isinstance(value, list)}
    if not getattr(model, "reads_labels", False):
        del inputs["labels"]
    if (shape_arguments := getattr(model, "shape_arguments", None)) is not None:
        inputs |= shape_arguments(lambda name: on_host(batch, name))
    if causal:
        inputs["use_cache"] = False  # A cache would switch document isolation off.
    config = getattr(model, "config", None)
    if not isinstance(config, PreTrainedConfig):
        return inputs
    if config.is_encoder_decoder and "decoder_input_ids" not in inputs:
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=batch["labels"])  # type: ignore[operator]
    mask = batch.get("attention_mask")
    if "input_ids" not in batch or (mask is not None and mask.shape != batch["input_ids"].shape):
        return inputs
    is_packed = causal and mask is None and batch.get("position_ids") is not None
    if isinstance(wrapper, torch.nn.DataParallel):  # It would cut every argument as if it had one entry a row.
        if is_packed and "flash" in attention_implementation(config):
            raise InputError("FlashAttention needs one process a GPU to isolate documents. Use accelerate launch.")
        return inputs
    compiled = is_compiled(wrapper)
    if is_packed:
        return inputs | _packed_arguments(model, config, batch, compiled)
    if causal and class_name(model) in DECODERS and _needs_no_mask(config, batch, compiled):
        return inputs | {"attention_mask": None} | _plain_causal_arguments(model, config, batch)
    if not causal and class_name(model) in _ENCODERS and attention_implementation(config) == "sdpa" and not compiled:
        return inputs | _encoder_arguments(model, config, batch, keep_padding_mask)
    return inputs


def _encoder_arguments(model: torch.nn.Module, config: PreTrainedConfig, batch: Batch, keep_mask: bool) -> Inputs:
    arguments: Inputs = {"use_cache": False} if config.is_encoder_decoder else {}
    if (mask := batch.get("attention_mask")) is not None and not getattr(config, "is_decoder", False):
        is_full = not keep_mask and "position_ids" not in batch and bool(on_host(batch, "attention_mask").all())
        arguments["attention_mask"] = None if is_full else mask.bool()[:, None, None, :]
    if class_name(model) in _BARTS and "decoder_attention_mask" not in batch:  # It would make ones, and read them.
        arguments["decoder_attention_mask"] = attention.causal_mask(batch["labels"].device)
    return arguments


def _needs_no_mask(config: PreTrainedConfig, batch: Batch, compiled: bool) -> bool:
    """Causal attention never reaches padding that comes last. It must also predict no label."""
    if not getattr(config, "is_causal", True) or "position_ids" in batch:
        return False
    if batch.get("attention_mask") is None:
        return True
    if config.model_type == "gpt2" and config.pad_token_id is not None and not compiled:
        return False  # It would wait all the same, to look for pad tokens, and then warn of them.
    return pads_last(batch)


def pads_last(batch: Batch) -> bool:
    """Whether no label comes after any padding."""
    padding = on_host(batch, "attention_mask")[:, :-1] == 0
    predicts = on_host(batch, "labels")[:, 1:] != IGNORE_INDEX
    return not bool(((padding.cumsum(1) > 0) & predicts).any())


class _EmptyCache(DynamicCache):
    """Stores nothing. A model that has a cache does not search its positions for the edges of documents."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *others: object, **named: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return key_states, value_states


def _is_plain_sdpa(model: torch.nn.Module, config: PreTrainedConfig, width: int) -> bool:
    """Whether every layer attends to all earlier tokens, through the function that `attention` wraps."""
    has_window = (getattr(config, "sliding_window", None) or width) < width
    is_plain = class_name(model) in DECODERS and getattr(config, "is_causal", True) and not has_window
    return is_plain and attention_implementation(config) == "sdpa"


def _plain_causal_arguments(model: torch.nn.Module, config: PreTrainedConfig, batch: Batch) -> Inputs:
    if _is_plain_sdpa(model, config, batch["input_ids"].shape[1]):
        return {"attention_mask": attention.causal_mask(batch["input_ids"].device)}
    if getattr(model.base_model, "gradient_checkpointing", False):  # It would warn of the cache.
        return {}
    name = "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"
    return {name: _EmptyCache()}


def _packed_arguments(model: torch.nn.Module, config: PreTrainedConfig, batch: Batch, compiled: bool) -> Inputs:
    """For rows of several documents, whose `position_ids` restart at each."""
    if batch["position_ids"].ndim != 2:
        return {}
    ids, is_flash = batch["input_ids"], "flash" in attention_implementation(config)
    width = ids.shape[1]
    if not is_flash and (compiled or not _is_plain_sdpa(model, config, width)):
        return {}
    positions = on_host(batch, "position_ids").expand_as(ids)
    if not is_flash:
        return {"attention_mask": isolating_mask(positions, ids.device)}
    offsets = to_device(_document_offsets(positions), ids.device)  # By itself it finds them only in a single row.
    # An upper bound will do for the longest document, and this one changes only with the batch's shape.
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": width, "max_length_k": width}


def isolating_mask(positions: torch.Tensor, device: torch.device) -> torch.Tensor:
    """For the function that `attention` wraps. `positions` are on the host, and restart at each document."""
    offsets, (rows, width) = _document_offsets(positions), positions.shape
    if len(offsets) == rows + 1:
        return attention.causal_mask(device)
    return attention.documents_mask(to_device(offsets, device), rows, width)


def _document_offsets(positions: torch.Tensor) -> torch.Tensor:
    starts = F.pad(positions.diff() != 1, (1, 0), value=True)
    return F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
