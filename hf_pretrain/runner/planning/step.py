"""A model of one training step: its memory, its time, and the micro-batch that suits a GPU.

Bytes and launches are fitted to PyTorch's allocator and kernels on a mock GPU: see `docs/benchmarks.md`.
"""

import dataclasses
import functools
from typing import NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from ...compat.deepspeed import full_shape
from ...compat.modules import attention_implementation
from ...loss.computer import KNOWN_MODELS
from ...loss.cross_entropy import CHUNK_ELEMENTS
from ...metrics.flops import FlopCounter
from ...metrics.step_stats import StepTotals
from ...modeling.facts import bare_model, class_name, config_of, head_matrix, is_causal, output_head
from ...modeling.quantization import NF4_BYTES, quantization_of
from ...modeling.roles import Role, weights_of
from ...training.optim.muon import ROUND_ELEMENTS
from ...training.optim.optimizers import moments_of
from ..settings.arguments import RecipeArguments
from ..settings.rules import divisors
from .machines import Machine

# Bytes kept for the backward pass, for each of `BlockSizes.features`. By (compiled, gated): in 16 bits, and in fp32.
_KEPT = {(False, False): (2.7, 4.0), (False, True): (3.5, 5.2), (True, False): (2.2, 3.8), (True, True): (2.0, 4.0)}
_RESERVED = 1.12  # What CUDA's allocator holds, for each byte in use.
_WORKSPACES = 0.2e9  # Of cuBLAS and the other kernels.
_USABLE = 0.95  # Of a device's memory.

_MOVED = {(False, False): 15, (False, True): 42, (True, False): 9, (True, True): 10}  # By all but matrix products.
_MOVED_FOR_A_WEIGHT = 24  # In each micro-batch: to cast it, and to add its gradient.
_MOVED_BY_THE_OPTIMIZER = 70
_LAUNCHES = {False: 28, True: 12}  # For each matrix, by `compiled`.
_LAUNCH_SECONDS = 12e-6  # With Python's work around it.
# The share of a data sheet's figure that a whole step reaches. It is assumed: 85% of what single kernels reach.
_MATMUL, _ATTENTION, _BANDWIDTH = 0.69, 0.39, 0.76
_FIXED_COST = 1.05  # A micro-batch is large enough once it takes only this much longer than its rows need.
_GATES = ("gate_proj", "wi_0", "Wi", "gate_up_proj")


class StateBytes(NamedTuple):
    """What trains is in fp32."""

    frozen: int
    trained: int
    optimizer: int
    final: int  # The saved model, which is never quantized.

    @classmethod
    def of(cls, model: torch.nn.Module, args: RecipeArguments) -> "StateBytes":
        weights, packed = weights_of(model), _quantized_bytes(model, args)
        sizes = [(weight.parameter, weight.shape.numel()) for weight in weights]
        frozen = sum(size * packed.get(one, one.element_size()) for one, size in sizes if not one.requires_grad)
        trained = sum(4 * size for one, size in sizes if one.requires_grad)
        moments = sum(4 * weight.shape.numel() * moments_of(weight, args) for weight in weights)
        widths = (weight.parameter.element_size() for weight in weights if weight.role == Role.EMBEDDING)
        width = next(widths, 4) if args.use_peft else 4
        return cls(round(frozen), trained, moments, width * sum(size for _, size in sizes))


def _quantized_bytes(model: torch.nn.Module, args: RecipeArguments) -> dict[torch.Tensor, float]:
    """For each value of each quantized matrix. A dry run's model is not quantized yet."""
    settings = quantization_of(config_of(model))
    size = NF4_BYTES if args.load_in_4bit or settings.get("load_in_4bit") else 1 if settings.get("load_in_8bit") else 0
    layers = (module for module in model.modules() if size and isinstance(module, torch.nn.Linear | Conv1D))
    return {layer.weight: size for layer in layers if layer.weight is not head_matrix(model)}


class BlockSizes(NamedTuple):
    """The model without its embeddings and its head."""

    layers: int
    heads: int
    matrices: int
    weights: int
    largest: int  # The weights of the largest matrix, or stack of experts, that trains.
    halved: int  # Those that are stored in 16 bits or fewer.
    features: float  # The inputs and outputs of all the matrices that one token passes through.
    gated: bool

    @classmethod
    def of(cls, model: torch.nn.Module) -> "BlockSizes":
        config = config_of(model)
        config = config.get_text_config() if hasattr(config, "text_config") and config else config
        matrices = [weight for weight in weights_of(model) if weight.role == Role.MATRIX]
        without_lora = [weight for weight in matrices if ".lora_" not in weight.name]
        return cls(
            layers=getattr(config, "num_hidden_layers", 1) * (1 + getattr(config, "is_encoder_decoder", False)),
            heads=getattr(config, "num_attention_heads", 1),
            matrices=len(matrices),
            weights=sum(weight.shape.numel() for weight in matrices),
            largest=max((weight.shape.numel() for weight in matrices if weight.parameter.requires_grad), default=0),
            halved=sum(weight.shape.numel() for weight in matrices if weight.parameter.element_size() <= 2),
            features=sum(sum(one.shape[-2:]) * one.shape[:-2].numel() * one.share for one in without_lora),
            gated=any(weight.name.removesuffix(".weight").endswith(_GATES) for weight in matrices),
        )


@dataclasses.dataclass(frozen=True)
class StepModel:
    """One device's part of a step, in `accumulation` micro-batches of `rows`. `recompute` adds checkpointing."""

    model: torch.nn.Module
    args: RecipeArguments
    machine: Machine
    compiled: bool = False
    recompute: bool = False

    def memory(self, rows: int, accumulation: int) -> float:
        """Peak bytes, without `machine.overhead`."""
        args, machine, state, blocks = self.args, self.machine, self._state, self._blocks
        (vocabulary, width), tokens, topology = self._head, self._tokens(rows), machine.topology
        chunk = min(tokens * vocabulary, CHUNK_ELEMENTS["other" if machine.is_gpu else "cpu"])
        is_chunked = args.chunked_loss and not args.label_smoothing_factor
        is_chunked &= class_name(output_head(self.model)) == "Linear"  # `peft` wraps a head that has new rows.
        head_gradients = 8 * vocabulary * width * getattr(head_matrix(self.model), "requires_grad", 0)
        loss = 8 * chunk + head_gradients if is_chunked else 12 * tokens * vocabulary
        weights = (state.frozen + state.trained) / topology.weight_shards
        # Autocast keeps a 16-bit copy of each matrix. A sharded model has two layers and its tables whole instead.
        copies = 2.0 * (blocks.weights - blocks.halved) * machine.half
        if topology.weight_shards > 1:
            copies = (2 if machine.half else 4) * (3 * blocks.weights / blocks.layers + 2 * vocabulary * width)
        workspace = 20 * min(blocks.weights, max(ROUND_ELEMENTS, blocks.largest)) * (args.optimizer == "muon")
        # DDP's buckets hold the gradients. A GPU needs another copy only while micro-batches accumulate.
        buckets = state.trained * (topology.backend == "ddp" and (accumulation > 1 or not machine.is_gpu))
        lasting = weights + (state.trained + state.optimizer) / topology.optimizer_shards + buckets
        peak = lasting + max(self._activations(rows) + loss + copies, workspace)
        exact = state.frozen / topology.weight_shards  # Allocated once, and never split.
        return exact + (peak - exact) * _RESERVED + _WORKSPACES if machine.is_gpu else peak

    def fits(self, rows: int, accumulation: int) -> bool:
        return self.machine.overhead + self.memory(rows, accumulation) <= _USABLE * self.machine.memory

    def seconds(self, rows: float, accumulation: int, row: StepTotals) -> float:
        """`rows` counts average rows like `row`, and their padding. Communication is taken to be hidden."""
        machine, topology, blocks = self.machine, self.machine.topology, self._blocks
        newton_schulz = 25 * self._head[1] * min(blocks.weights, self._state.trained / 4) / topology.size
        optimizer = newton_schulz * (self.args.optimizer == "muon") / (_MATMUL * machine.flops)
        optimizer += self._moving(_MOVED_BY_THE_OPTIMIZER * self._state.trained / 4 / topology.optimizer_shards)
        return accumulation * self._micro_batch_seconds(rows, row) + optimizer

    def micro_batch(self, share: int, usual: int) -> int:
        """The smallest divisor of a device's `share` of the rows that is at least `usual` and keeps the GPU busy.

        If that does not fit, the largest that does. It must fit without compiling, since compiling may fail.
        """
        eager, length = dataclasses.replace(self, compiled=False), self.args.max_length
        target = length * getattr(config_of(self.model), "is_encoder_decoder", False)
        row = StepTotals(length, length, target, length + target, 1, length, correct=0, loss=0)
        chosen = 1
        for rows in divisors(share):
            is_busy = self._micro_batch_seconds(chosen, row) <= _FIXED_COST * chosen * self._row_seconds(row)
            if not eager.fits(rows, share // rows) or (rows > usual and (is_busy or not self._known)):
                break
            chosen = rows
        return chosen

    def _tokens(self, rows: int) -> float:
        return rows * self.args.max_length / self.machine.topology.context_size

    def _activations(self, rows: int) -> float:
        args, machine, blocks, config = self.args, self.machine, self._blocks, config_of(self.model)
        tokens, size = self._tokens(rows), 2 if machine.half else 4
        # Each adapter keeps its own copy of its input, which takes about what compiling saves.
        kept = _KEPT[self.compiled and not args.use_peft, blocks.gated][not machine.half]
        if machine.is_gpu:
            if machine.topology.weight_shards > 1 and machine.half:  # Its norms and residuals are in 16 bits too.
                kept *= 0.9 if blocks.gated else 0.8
            kept += 0.15 * (args.dropout != 0) + 0.15 * size * (not machine.has_flash)  # Masks, and repeated keys.
        pair = 0  # Bytes for each pair of tokens in a row, where no fused kernel does without them.
        if config is not None and attention_implementation(config) == "eager":
            pair = (4 + 2 * size) * blocks.heads
        elif hasattr(config, "relative_attention_num_buckets") and machine.is_gpu:
            pair = size * blocks.heads
        elif getattr(args, "isolate_documents", False) and not machine.has_flash:
            pair = size * machine.topology.context_size  # Each rank has the mask of the whole rows.
        activations = tokens * (kept * blocks.features + pair * args.max_length * blocks.layers)
        if self._recomputes:
            return 2 * activations / blocks.layers + 4 * tokens * blocks.layers * self._head[1]
        return activations

    def _micro_batch_seconds(self, rows: float, row: StepTotals) -> float:
        device = rows * self._row_seconds(row) + self._moving(_MOVED_FOR_A_WEIGHT * self._blocks.weights)
        return max(device, _LAUNCHES[self.compiled] * self._blocks.matrices * _LAUNCH_SECONDS)

    def _row_seconds(self, row: StepTotals) -> float:
        machine, blocks, counter = self.machine, self._blocks, self.flops
        attention = counter.attention(row) * 7 / 6 / (2 if is_causal(self.model) else 1)  # Backward redoes a product.
        arithmetic = ((counter(row) - counter.attention(row)) / _MATMUL + attention / _ATTENTION) / machine.flops
        tokens = (row.source + row.target) / (2 if row.target else 1)
        moved = tokens * blocks.features * _MOVED[self.compiled, blocks.gated] * (1 if machine.half else 1.6)
        seconds = (arithmetic + self._moving(moved + 6 * row.labels * self._head[0])) / machine.topology.context_size
        return seconds * (4 / 3 if self._recomputes else 1)

    def _moving(self, size: float) -> float:
        return size / (_BANDWIDTH * self.machine.bandwidth)

    @property
    def _recomputes(self) -> bool:
        asked = self.args.gradient_checkpointing or getattr(self.args, "activation_checkpointing", False)
        return self.recompute or asked or self.machine.recomputes

    @property
    def _known(self) -> bool:
        """Another architecture may keep far more than its matrices suggest."""
        return class_name(bare_model(self.model)) in KNOWN_MODELS

    @functools.cached_property
    def _state(self) -> StateBytes:
        return StateBytes.of(self.model, self.args)

    @functools.cached_property
    def _blocks(self) -> BlockSizes:
        return BlockSizes.of(self.model)

    @functools.cached_property
    def flops(self) -> FlopCounter:
        return FlopCounter(self.model)

    @functools.cached_property
    def _head(self) -> tuple[int, ...]:
        """The vocabulary and the width."""
        return (0, 0) if (head := head_matrix(self.model)) is None else tuple(full_shape(head))
