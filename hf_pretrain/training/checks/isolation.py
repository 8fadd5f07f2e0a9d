"""Check, before the first step, that a model keeps the documents of a row apart."""

import torch

from ...collators.causal import DataCollatorForCausalLM
from ...device_batch import DeviceBatch
from ...errors import InputError
from ...modeling.facts import bare_model
from ...modeling.inputs import model_inputs
from ...modeling.probing import probing
from ...modeling.tensors import reshard

# Two rows, because FlashAttention treats a single row in its own way. Each has two documents.
_POSITIONS = [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 0, 1]]


def check_isolation(model: torch.nn.Module, collator: object, device: torch.device) -> None:
    """If the collator isolates documents, refuse a model in which one document changes the logits of the next.

    `model` may be wrapped or sharded, and must be ready to run on `device`. Every rank must call this.
    """
    if not isinstance(collator, DataCollatorForCausalLM) or not collator.isolate_documents:
        return
    positions = torch.tensor(_POSITIONS)
    is_first = positions == torch.arange(positions.shape[1])
    ordinary = torch.tensor(collator.vocabulary.ordinary, dtype=torch.int64)
    ids, others = ordinary[torch.linspace(0, len(ordinary) - 1, 2 * positions.numel()).long()].view(2, *positions.shape)
    with probing(model, device, training=False), torch.no_grad():
        before = _logits(model, ids, positions, device)[~is_first]
        after = _logits(model, torch.where(is_first, others, ids), positions, device)[~is_first]
    reshard(model)

    # Both passes have the same shapes, so they round alike, except where a mixture of experts regroups the tokens.
    is_exact = device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    is_exact &= all(parameter.dtype == torch.float32 for parameter in model.parameters())
    if (after - before).norm() > (1e-4 if is_exact else 1e-2) * (before - before.mean()).norm():
        raise InputError(
            f"{type(bare_model(model)).__name__} lets attention cross the edges of documents, whatever position_ids "
            "says. Train it without isolate_documents."
        )


def _logits(model: torch.nn.Module, ids: torch.Tensor, positions: torch.Tensor, device: torch.device) -> torch.Tensor:
    batch = DeviceBatch.from_host({"input_ids": ids, "position_ids": positions, "labels": ids}, device)
    inputs = model_inputs(bare_model(model), model, batch, causal=True)
    return model(**inputs)["logits"].float().cpu()
