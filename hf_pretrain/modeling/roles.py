"""What each tensor of a model is for. Its optimizer, its weight decay, its FLOPs and its memory follow from that."""

import enum
import re
from typing import NamedTuple

import torch

from ..compat.deepspeed import full_shape
from .facts import bare_model, class_name, config_of, head_matrix, is_multimodal, output_head

_WRAPPERS = re.compile(
    r"\.(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer|token_adapter|original_module)\b"
)
_LINEAR_CLASSES = ("Linear", "Linear4bit", "Linear8bitLt", "Conv1D")  # How the names of such layers end.
_CONVOLUTION = re.compile(r"(Conv(Transpose)?\dd|Convolution)$")
# Some families give these more than one dimension, such as a state-space layer's time scales.
_ELEMENTWISE = re.compile(r"(bias|\.A_log|\.D|\.scale|\.time_mix_\w+)$")
_TABLE = re.compile(r"(emb\w*(\.weight)?|(lora_embedding_[AB]|trainable_tokens_delta)\.\w+)$")
_POSITIONS = ("embed_positions", "position_embeddings", "wpe")
_EXPERTS_FOR_A_TOKEN = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_selected_experts")


class Role(enum.StrEnum):
    EMBEDDING = "embedding"  # Of the tokens. A head may be tied to it.
    POSITION = "position"
    HEAD = "head"
    TABLE = "table"  # Any other that is looked up, and what adapts a table or the head.
    MATRIX = "matrix"  # A hidden linear map, a router too, or a stack of them with one for each expert.
    KERNEL = "kernel"  # It multiplies each token, but not as a plain matrix: a convolution, for example.
    VECTOR = "vector"  # Each value acts alone, whatever the shape: biases, norms and a state-space layer's constants.


class Weight(NamedTuple):
    name: str  # As it would be without wrappers, but for a prefix.
    parameter: torch.nn.Parameter
    role: Role
    share: float  # Of its values that one token of text meets: a few of the experts, and none of a vision tower.

    @property
    def shape(self) -> torch.Size:
        return full_shape(self.parameter)

    @property
    def in_blocks(self) -> bool:
        """Whether hidden states are multiplied by it."""
        return self.role in (Role.MATRIX, Role.KERNEL)


def weights_of(model: torch.nn.Module) -> list[Weight]:
    """One for each of `model.parameters()`, in that order."""
    inner = unwrapped(model)
    tables, shares, head = _tables(inner), _shares(inner), output_head(inner)
    in_head = set() if head is None else set(head.modules())  # peft may have wrapped it.
    weights = []
    for path, parameter in model.named_parameters():
        name, owner = _WRAPPERS.sub("", f".{path}"), model.get_submodule(path.rpartition(".")[0])
        role = _role(name, full_shape(parameter), owner)
        if owner in in_head and role != Role.VECTOR:
            role = Role.TABLE
        role = tables.get(id(parameter), role)
        weights.append(Weight(name[1:], parameter, role, shares.get(owner, 1)))
    return weights


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """What can name its embedding and its head. DDP and DeepSpeed hide those, and other wrappers do not."""
    return model if hasattr(model, "get_input_embeddings") else bare_model(model)


def _role(name: str, shape: torch.Size, owner: torch.nn.Module) -> Role:
    kind = class_name(owner)
    if len(shape) < 2 or _ELEMENTWISE.search(name) or kind.endswith("Norm"):
        return Role.VECTOR
    if isinstance(owner, torch.nn.Linear) or kind.endswith(_LINEAR_CLASSES):
        return Role.MATRIX
    if _CONVOLUTION.search(kind):
        return Role.KERNEL
    if isinstance(owner, torch.nn.Embedding | torch.nn.EmbeddingBag) or _TABLE.search(name):
        return Role.TABLE
    is_stack = len(shape) == 3 and (kind.endswith("Experts") or name.endswith("_weight"))
    return Role.MATRIX if len(shape) == 2 or is_stack else Role.KERNEL


def _tables(model: torch.nn.Module) -> dict[int, Role]:
    """By the id of the weight."""
    head = head_matrix(model)
    roles = {} if head is None else {id(head): Role.HEAD}
    rows = _vocabulary_rows(model)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding):
            if _WRAPPERS.sub("", name).endswith(_POSITIONS):
                roles[id(module.weight)] = Role.POSITION
            elif module.num_embeddings == rows:
                roles[id(module.weight)] = Role.EMBEDDING
    return roles


def _vocabulary_rows(model: torch.nn.Module) -> int:
    try:
        tokens = getattr(model, "get_input_embeddings", lambda: None)()
    except NotImplementedError:
        return 0
    layers = tokens.modules() if isinstance(tokens, torch.nn.Module) else ()  # peft may have wrapped it.
    return next((layer.num_embeddings for layer in layers if isinstance(layer, torch.nn.Embedding)), 0)


def _shares(model: torch.nn.Module) -> dict[torch.nn.Module, float]:
    """Of the modules that not every token passes through."""
    bare, config = bare_model(model), config_of(bare_model(model))
    shares: dict[torch.nn.Module, float] = {}
    for block in bare.modules():
        for name, experts in block.named_children():
            if count := _count_experts(name, experts):
                holders = [*block.modules(), config and config.get_text_config()]
                found = (getattr(holder, field, None) for holder in holders for field in _EXPERTS_FOR_A_TOKEN)
                chosen = next((one for one in found if isinstance(one, int)), 1)
                shares |= dict.fromkeys(experts.modules(), min(chosen / count, 1))
    if is_multimodal(config):
        reached, head = set(bare.get_decoder().modules()), output_head(bare)  # type: ignore[operator]
        shares |= {module: 0 for module in bare.modules() if module not in reached and module is not head}
    return shares


def _count_experts(name: str, module: torch.nn.Module) -> int:
    """0 unless a router chooses among what `module` holds."""
    if name == "base_layer" or "shared" in name or not (name == "experts" or class_name(module).endswith("Experts")):
        return 0
    if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
        return len(module)
    stacks = (shape[0] for shape in map(full_shape, module.parameters()) if len(shape) == 3)
    return next(stacks, getattr(module, "num_experts", 0))
