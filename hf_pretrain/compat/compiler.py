"""The private parts of `torch.compile` that the fused loss and the compiled blocks need."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_leaves

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
BlockCall = Callable[[torch.nn.Module, Sequence[object], Mapping[str, object]], object]

_OPTIONS: dict[str, str | int | bool] = {
    # Otherwise Inductor times several orders of summation and keeps the fastest, which differs between runs.
    "deterministic": True,
    # Otherwise a graph holds only for batches above, or only for batches below, a certain size.
    "triton.mix_order_reduction_non_strict_mode": True,
}


def compile_deterministic(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    return torch.compile(function, fullgraph=True, dynamic=False, options=_OPTIONS)  # type: ignore[arg-type]


def compile_block() -> BlockCall:
    """Dynamo keeps its graphs, and its limit on them, with the code object. So each model gets a copy of its own."""

    def call(block: torch.nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return type(block).forward(block, *args, **kwargs)

    return compile_deterministic(types.FunctionType(call.__code__.replace(), globals()))


@contextlib.contextmanager
def compiling_ahead() -> Iterator[None]:
    """Compile the backward pass with the forward pass, and check each block's weights and hooks at every call."""
    from torch._functorch import config

    dynamo = torch._dynamo.config.patch(
        skip_fsdp_guards=False,
        skip_nnmodule_hook_guards=False,
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # The `kernels` package sets a variable in each layer.
    )
    # Under activation checkpointing, dropout would draw from a generator of its own, which no checkpoint stores.
    with config.patch(force_non_lazy_backward_lowering=True, graphsafe_rng_functionalization=False), dynamo:
        yield


def is_unsupported_code(error: Exception) -> bool:
    """Whether Dynamo gave up on the model's code, before any compiler was needed."""
    errors = torch._dynamo.exc
    return isinstance(error, errors.Unsupported | errors.UserError | errors.FailOnRecompileLimitHit)


def mark_dynamic(tensor: torch.Tensor, dimension: int) -> None:
    """Compile once for every size of this dimension."""
    torch._dynamo.mark_dynamic(tensor, dimension)


def mark_lengths_dynamic(arguments: object) -> None:
    """Mark every dimension but the batch's. Those that a weight fixes become static again."""
    for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
        for dimension in range(1, tensor.ndim):
            torch._dynamo.maybe_mark_dynamic(tensor, dimension)
