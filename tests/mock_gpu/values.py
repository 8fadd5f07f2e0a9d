"""Give the mock GPU real values.

Each operator runs twice. CUDA's own code checks devices and dtypes, and allocates the results. The CPU's code then
fills them in, through a host view of the same memory. Attention ignores dropout. Dynamo traces and guards as ever, but
its graphs run operator by operator, because a Triton kernel gives no values here.

To run a module so: python -m tests.mock_gpu.driver -m tests.mock_gpu.values {all,counts} MODULE ARGUMENTS
"""

import contextlib
import functools
import itertools
import runpy
import sys
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from hf_pretrain.loss import cross_entropy as loss

from . import driver

aten = torch.ops.aten
MODEL_DTYPES = torch.float32, torch.bfloat16, torch.float16
NO_KERNEL = set(
    "empty empty_like empty_strided new_empty new_empty_strided set_ resize_ record_stream is_pinned _unsafe_view "
    "_local_scalar_dense _has_compatible_shallow_copy_type is_set_to".split()
)
# CUDA's code for these reads a result of its own kernels, so only the CPU's can run.
READS_BACK = set(
    "nonzero masked_select _unique2 unique_consecutive equal allclose bincount repeat_interleave isin multinomial "
    "embedding_dense_backward".split()
)


def on_host(value):
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())


def attention(query, key, value, attn_bias=None, is_causal=False, scale=None, grad_out=None, **others):
    """The output. Given `grad_out`, the gradients of the query, the key, the value and the bias."""
    q, repeats = query.float(), query.shape[1] // key.shape[1]
    k, v = (one.float().repeat_interleave(repeats, 1) for one in (key, value))
    scale = scale or q.shape[-1] ** -0.5
    scores = q @ k.mT * scale + (0 if attn_bias is None else attn_bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    weights = scores.softmax(-1).nan_to_num()
    if grad_out is None:
        return [weights @ v]
    of_weights = grad_out.float() @ v.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    shared = [of_scores.mT @ q * scale, weights.mT @ grad_out.float()]
    return [of_scores @ k * scale, *(one.unflatten(1, (-1, repeats)).sum(2) for one in shared), of_scores]


def varlen_attention(cum_seq_q, max_q, is_causal, scale=None, **named):
    """The same for sequences that lie end to end, with the kernel's demands on their offsets."""
    tensors = {name: named[name] for name in ("query", "key", "value", "grad_out") if name in named}
    assert cum_seq_q[0] == 0 and cum_seq_q[-1] == len(named["query"]) and cum_seq_q.diff().max() <= max_q
    parts = [
        attention(**{n: x[None, a:b].transpose(1, 2) for n, x in tensors.items()}, is_causal=is_causal, scale=scale)[:3]
        for a, b in itertools.pairwise(cum_seq_q.tolist())
    ]
    return [torch.cat(pieces, 2)[0].transpose(0, 1) for pieces in zip(*parts, strict=True)]


# The CPU has no kernel for these, or none for their dtypes. Each gets its operator's arguments by name.
CUDA_ONLY = {
    "_scaled_dot_product_flash_attention": attention,
    "_scaled_dot_product_flash_attention_backward": lambda **named: attention(**named)[:3],
    "_scaled_dot_product_efficient_attention": attention,
    "_scaled_dot_product_efficient_attention_backward": lambda grad_out_, **named: attention(
        grad_out=grad_out_, **named
    ),
    "_flash_attention_forward": varlen_attention,
    "_flash_attention_backward": varlen_attention,
    "_softmax": lambda self, dim, **_: self.float().softmax(dim),
    "_log_softmax": lambda self, dim, **_: self.float().log_softmax(dim),
    "_softmax_backward_data": lambda grad_output, output, dim, **_: aten._softmax_backward_data(
        grad_output, output, dim, output.dtype
    ),
    "_log_softmax_backward_data": lambda grad_output, output, dim, **_: aten._log_softmax_backward_data(
        grad_output, output, dim, output.dtype
    ),
}


def by_name(op, args, kwargs):
    return dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs


class OperatorMode(TorchDispatchMode):
    """Calls `run` for each operator on real tensors, inside compiled code too."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if torch._guards.active_fake_mode():  # The compiler is tracing.
            return op(*args, **kwargs or {})
        if isinstance(op, torch._ops.HigherOrderOperator):  # It keeps the random state around another operator.
            args = [functools.partial(self.run_inner, one) if callable(one) else one for one in args]
            return op(*args, **kwargs or {})
        return self.run(op, args, kwargs or {})

    def run_inner(self, op, *args, **kwargs):
        return self.run(op, args, kwargs) if hasattr(op, "overloadpacket") else op(*args, **kwargs)


class Values(OperatorMode):
    """With `counts_only`, only integers and fp64 get values: a model of any size then runs, on its true branches."""

    def __init__(self, counts_only=False):
        super().__init__()
        self.counts_only = counts_only

    def run(self, op, args, kwargs):
        name = op.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        devices = [leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        kinds = {device.type for device in devices if isinstance(device, torch.device)}
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        has_values = name in CUDA_ONLY or (op.namespace == "aten" and not is_view and name not in NO_KERNEL)
        if self.counts_only:
            dtypes = [leaf.dtype if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            dtypes = [dtype for dtype in dtypes if isinstance(dtype, torch.dtype)]
            has_values &= (bool(dtypes) or name in ("full", "arange")) and not any(
                dtype in MODEL_DTYPES for dtype in dtypes
            )
        if "cuda" not in kinds or "meta" in kinds or not has_values:
            return op(*args, **kwargs)
        host_args, host_kwargs = tree_map(on_host, (args, kwargs))
        by_mask = name.startswith(("index", "_index_put")) and any(getattr(x, "dtype", 0) == torch.bool for x in leaves)
        with following_cuda_generator() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
            if name in READS_BACK or by_mask:
                values = op(*host_args, **host_kwargs)
                if op._schema.is_mutable:
                    return args[0]
                waits = name != "embedding_dense_backward"  # That one reads its result on the device.
                return tree_map_only(torch.Tensor, lambda x: x.contiguous().cuda(non_blocking=not waits), values)
            with driver.skipping_copies(above=0):
                results = op(*args, **kwargs)
            if name in CUDA_ONLY:
                values = CUDA_ONLY[name](**by_name(op, host_args, host_kwargs))
            else:
                values = op(*host_args, **host_kwargs)
        for result, value in zip(tree_leaves(results), tree_leaves(values), strict=False):
            if isinstance(result, torch.Tensor) and value is not None and result.data_ptr() != value.data_ptr():
                on_host(result).copy_(value)
        return results


@contextlib.contextmanager
def following_cuda_generator():
    """Draw from the state of CUDA's generator, so that a resume has to restore it."""
    with torch.random.fork_rng([]):
        generator = torch.cuda.default_generators[0]
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**32)
        yield


@contextlib.contextmanager
def real_values(with_inductor=False):
    def run_graph(self, graph, inputs, **options):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    inductor = mock.patch.object(torch._TorchCompileInductorWrapper, "__call__", run_graph)
    chunks = mock.patch.dict(loss.CHUNK_ELEMENTS, other=1 << 18)  # The fused loss is first tried on a full chunk.
    with contextlib.nullcontext() if with_inductor else inductor, chunks, Values():
        yield


if __name__ == "__main__":
    _, which, *sys.argv = sys.argv
    with {"all": real_values, "counts": lambda: Values(counts_only=True)}[which]():
        runpy.run_module(sys.argv[0], run_name="__main__")
