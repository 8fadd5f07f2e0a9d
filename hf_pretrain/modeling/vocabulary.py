"""Give a trained model rows for the tokens that its tokenizer has gained.

No list of architectures says which tensors have such rows. They are those whose shape follows the config's vocabulary.
"""

import copy
from typing import cast

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..compat.deepspeed import full_shape, gathered, partition_like
from ..errors import InputError
from ..text.tokenization.vocabulary import Vocabulary
from .facts import class_name, skeleton
from .tensors import replace_tensor
from .token_ids import sub_configs

# The weight of each piece, relative to the piece before it. The model has learnt to predict the first piece.
_DECAY = 0.5
_TRIAL_ROWS = 1024


def vocab_size(config: PreTrainedConfig) -> int:
    return config.get_text_config(decoder=True).vocab_size


def set_vocab_size(config: PreTrainedConfig, size: int) -> None:
    """Also in the config's text parts, and in fields such as `vocab_size_per_layer_input` that have the same value."""
    old = vocab_size(config)
    for part in (*_text_parts(config), config.get_text_config()):
        part.update({name: size for name, value in vars(part).items() if "vocab_size" in name and value == old})


def embedding_rows(model: PreTrainedModel) -> int:
    return full_shape(cast(torch.nn.Embedding, model.get_input_embeddings()).weight)[0]


def token_tables(model: PreTrainedModel) -> list[tuple[list[str], torch.Tensor, int]]:
    """Each tensor that is indexed by token: all its names, the tensor, and the dimension of the tokens."""
    size = vocab_size(model.config)
    small, large = (_tensors(_with_vocabulary(model, rows)) for rows in (size, size + _TRIAL_ROWS))
    tables: dict[int, tuple[list[str], torch.Tensor, int]] = {}
    for name, tensor in _tensors(model).items():
        if name in small and small[name].shape != large[name].shape:
            growth = [new - old for old, new in zip(small[name].shape, large[name].shape, strict=True)]
            if sum(growth) != _TRIAL_ROWS or _TRIAL_ROWS not in growth:
                raise _no_rows(model, name)
            tables.setdefault(id(tensor), ([], tensor, growth.index(_TRIAL_ROWS)))[0].append(name)
    return list(tables.values())


@torch.no_grad()
def resize(model: PreTrainedModel, size: int) -> None:
    """Rows that are added are zero. Those that a model keeps past its vocabulary stay at the end."""
    known = vocab_size(model.config)
    old, new = _with_vocabulary(model, known), _with_vocabulary(model, size)
    for names, table, dim in token_tables(model):
        if full_shape(table)[dim] + size - known != _tensors(new)[names[0]].shape[dim]:  # It is rounded up.
            raise _no_rows(model, names[0])
        with gathered([table]):
            own, others = table.tensor_split([known], dim)
            resized = torch.cat([with_rows(own, dim, size), others], dim)
        if isinstance(table, torch.nn.Parameter):
            resized = partition_like(table, torch.nn.Parameter(resized, table.requires_grad))
        for name in names:
            replace_tensor(model, name, resized)
    for (name, before), after in zip(old.named_modules(), new.modules(), strict=True):  # Such as `out_features`.
        for key, value in vars(after).items():
            if type(value) is int and value != vars(before)[key]:
                setattr(model.get_submodule(name), key, value)
    set_vocab_size(model.config, size)


@torch.no_grad()
def add_rows(model: PreTrainedModel, vocabulary: Vocabulary, size: int) -> None:
    """Start the rows of the ids from `size` on, each from the older tokens that spell it."""
    if len(vocabulary) > vocab_size(model.config):
        resize(model, len(vocabulary))
    pieces = vocabulary.older_pieces(size)
    for _, table, dim in token_tables(model):
        with gathered([table]):
            start_rows(table.movedim(dim, 0), pieces, size)


def with_rows(table: torch.Tensor, dim: int, rows: int) -> torch.Tensor:
    """A copy that is cut, or padded with zeros, in one dimension."""
    return torch.nn.functional.pad(table, (0, 0) * (table.ndim - 1 - dim) + (0, rows - table.shape[dim]))


def start_rows(table: torch.Tensor, pieces: list[list[int]], size: int) -> None:
    """`pieces` has the older ids of each row from `size` on. Whole numbers, such as routes to experts, are copied."""
    if not table.is_floating_point():
        table[size : size + len(pieces)] = table[[ids[0] if ids else 0 for ids in pieces]]
        return
    average = table[:size].mean(0)
    for index, ids in enumerate(pieces, size):
        weights = _DECAY ** torch.arange(len(ids), dtype=torch.float32, device=table.device)
        table[index] = table[ids].float().movedim(0, -1) @ weights / weights.sum() if ids else average


def _text_parts(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Not a vision tower's, whose own vocabulary may happen to be as large."""
    return [config, *(part for inner in sub_configs(config) for part in _text_parts(inner))]


def _no_rows(model: PreTrainedModel, name: str) -> InputError:
    return InputError(
        f"The vocabulary of {class_name(model)} cannot grow, since {name} has no single row for each token. Train it "
        "with its own tokenizer."
    )


def _with_vocabulary(model: PreTrainedModel, size: int) -> PreTrainedModel:
    config = copy.deepcopy(model.config)
    set_vocab_size(config, size)
    return skeleton(type(model), config)


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
