"""Find out whether DDP must search, at every step, for parameters that get no gradient."""

import contextlib
import logging
from unittest import mock

import torch

from ...collators.base import Collator
from ...interfaces import Batch, HasExampleBatch
from ...modeling.facts import bare_model, is_causal
from ...modeling.inputs import model_inputs
from ...modeling.probing import probing

logger = logging.getLogger(__name__)


def has_unused_parameters(model: torch.nn.Module, collator: object) -> bool:
    """Whether a step may leave a trainable parameter without a gradient. True when that cannot be ruled out.

    It runs one forward pass on a few tokens, on the device where the model is. Call it before DDP wraps the model.
    """
    bare = bare_model(model)
    batch = _small_batch(bare, collator)
    if batch is None or _may_branch(bare):
        return True
    try:
        device = next(model.parameters()).device
        batch = {name: value.to(device) for name, value in batch.items()}
        with probing(model, device, training=True), torch.enable_grad(), contextlib.ExitStack() as stack:
            for module in model.modules():
                if vars(module).get("gradient_checkpointing"):  # It may hide layers from the graph.
                    stack.enter_context(mock.patch.object(module, "gradient_checkpointing", False))
            logits = model(**model_inputs(bare, model, batch, causal=is_causal(model, collator)))["logits"]
    except Exception as error:  # A model may need a GPU, or more than this batch has. The search is always safe.
        logger.info("DDP will search for unused parameters, because a trial forward pass failed: %r", error)
        return True
    used = _parameters_behind(logits)
    return any(parameter.requires_grad and id(parameter) not in used for parameter in model.parameters())


def _small_batch(model: torch.nn.Module, collator: object) -> Batch | None:
    """The fields that the collator makes. Calling the collator would move its random state."""
    ones = torch.ones(1, 4, dtype=torch.int64)
    if isinstance(collator, Collator):
        ids = ones * int(collator.vocabulary.ordinary[0])
        is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        return dict.fromkeys(["input_ids", "labels"] + ["decoder_input_ids"] * is_seq2seq, ids)
    return collator.example_batch() if isinstance(collator, HasExampleBatch) else None


def _may_branch(model: torch.nn.Module) -> bool:
    """Whether one pass says too little about the next: in unknown code, with LayerDrop, or with separate experts."""
    known = ("torch.", "transformers.", "peft.", "hf_pretrain.")
    for name, module in model.named_modules():
        if not type(module).__module__.startswith(known) or vars(module).get("layerdrop"):
            return True
        if "expert" in name.rpartition(".")[2] and next(module.children(), None) is not None:
            is_list = isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
            if is_list or next(module.parameters(recurse=False), None) is None:
                return True
    return False


def _parameters_behind(output: torch.Tensor) -> set[int]:
    """The ids of the leaves of an autograd graph. DDP's own search is this same walk."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
