"""Muon (Jordan et al., 2024), with its work shared between the ranks.

Every rank updates its own momentum. Each matrix then has one owner in the job, which orthogonalises it:

1. The ranks that hold its rows send them to the owner (FSDP2: one all-to-all).
2. The owner orthogonalises its matrices, those of one shape in one batch.
3. The rows go back to their ranks (FSDP2: one all-to-all).
4. The ranks that hold copies of those rows get them too (DDP, or FSDP2 with replicas: one all-gather).

A stack of matrices, such as a layer's experts, has one owner too, and each of its matrices is orthogonalised alone.

This happens in rounds of many matrices, which bounds the memory. The plan depends on shapes alone, so the ranks agree
on it without talking, and the host never waits for the device.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim.adamw import adamw

# The quintic of Jordan et al. (2024). It lands singular values near 1, which is as good as on it.
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
ROUND_ELEMENTS = 1 << 26  # Of the matrices that a rank holds in one round: 256 MB a buffer, in fp32.

ParameterGroup = dict[str, Any]  # As torch.optim declares it.


def orthogonalise(matrices: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The nearest matrices, roughly, whose singular values are all 1. Works on the last two dimensions."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if tall else matrices).float()
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-12)).to(dtype)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).to(matrices.dtype)


def _working_dtype(device: torch.device, bf16: bool) -> torch.dtype:
    fast = bf16 or (device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.bfloat16 if fast else torch.float32


class Muon(torch.optim.Optimizer):
    """One optimizer for both kinds of group, as the Trainer and Accelerate expect.

    `torch.optim.Muon` takes matrices only, and works in bfloat16, which is four times slower on most CPUs. Updates
    are scaled to AdamW's typical size (Liu et al., 2025), so one learning rate serves both.

    Args:
        params: Groups of parameters. Those with `muon=True` hold matrices, or stacks of them. The others get AdamW.
        defaults: `lr`, `momentum`, `betas`, `eps` and `fused`.
        replicated: Whether all ranks hold the same parameters and gradients, as under DDP. They then share the work,
            and all must call `step`. Parameters that FSDP2 has sharded are shared by their own mesh in any case.
        bf16: Orthogonalise in bf16 on any device. A GPU that has bf16 always does.
    """

    replicated = bf16 = False  # For copies: an optimizer pickles only its groups and its state.
    takes_found_inf = True  # As in fused AdamW, a step changes nothing if the attribute `found_inf` is a tensor of 1.

    def __init__(
        self, params: Iterable[ParameterGroup], defaults: ParameterGroup, replicated: bool = False, bf16: bool = False
    ) -> None:
        super().__init__(params, defaults)
        self.replicated, self.bf16 = replicated, bf16

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        found_inf: torch.Tensor | None = getattr(self, "found_inf", None)
        self._skip = None if found_inf is None else found_inf.bool()
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            (self._muon_step if group["muon"] else self._adamw_step)(parameters, group)

    def _muon_step(self, parameters: list[torch.Tensor], group: ParameterGroup) -> None:
        by_layout = collections.defaultdict(list)
        for parameter in parameters:
            by_layout[_layout_of(parameter, self.replicated)].append(parameter)
        for layout, matrices in by_layout.items():
            shards = _size(layout.shards)
            for owned in plan_rounds(matrices, shards * _size(layout.replicas), shards * ROUND_ELEMENTS):
                self._run_round(owned, layout, group)

    def _run_round(self, owned: list[list[torch.Tensor]], layout: "_Layout", group: ParameterGroup) -> None:
        """`owned` has each rank's matrices, replica by replica."""
        shards, replica = _size(layout.shards), _rank(layout.replicas)
        by_replica = [owned[at : at + shards] for at in range(0, len(owned), shards)]
        matrices = [list(itertools.chain(*owners)) for owners in by_replica]
        directions: list[torch.Tensor] = []
        for index, parameters in enumerate(matrices):
            gradients, momenta = self._update_momenta(parameters, layout, group["momentum"])
            if index == replica and parameters:
                directions += torch._foreach_lerp(gradients, momenta, group["momentum"])

        shapes = [[parameter.shape for parameter in parameters] for parameters in by_replica[replica]]
        updates = _orthogonalise_shards(directions, shapes, layout, _working_dtype(layout.device, self.bf16))
        sizes = [[_shard_sizes(one.shape, shards)[_rank(layout.shards)] for one in part] for part in matrices]
        gathered = _all_gather(updates, [sum(part) for part in sizes], layout.replicas)
        for parameters, flat, part in zip(matrices, gathered, sizes, strict=True):
            flat = flat if self._skip is None else flat.masked_fill(self._skip, 0)
            _apply(parameters, flat.to(layout.dtype).split(part), layout, group, self._skip)

    def _update_momenta(
        self, parameters: list[torch.Tensor], layout: "_Layout", decay: float
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Returns this rank's rows of the gradients and of the new momenta, flat."""
        gradients, momenta = [], []
        for parameter in parameters:
            state, gradient = self.state[parameter], parameter.grad
            assert gradient is not None
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            momenta.append(state["momentum"] if layout.shards is None else _local(state["momentum"]))
            gradient = gradient if layout.shards is None else _local(gradient)
            gradient = gradient.view_as(momenta[-1])  # Empty shards differ in shape.
            if self._skip is not None:  # Then the momentum moves towards itself.
                gradient = torch.where(self._skip.to(gradient.device), momenta[-1], gradient)
            gradients.append(gradient)
        if parameters:
            torch._foreach_lerp_(momenta, gradients, 1 - decay)
        return [_whole(one).flatten() for one in gradients], [_whole(one).flatten() for one in momenta]

    def _adamw_step(self, parameters: list[torch.Tensor], group: ParameterGroup) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=parameter.device if group["fused"] else "cpu")
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        first, second, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "fused")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        if group["fused"] or not self._skip:
            found_inf = getattr(self, "found_inf", None) if group["fused"] else None
            adamw(parameters, gradients, first, second, [], steps, found_inf=found_inf, **settings)


def plan_rounds(matrices: Sequence[torch.Tensor], ranks: int, elements: int) -> Iterator[list[list[torch.Tensor]]]:
    """For each round, the matrices that each rank owns.

    A round has at most `elements` elements, or else one matrix for each rank. Its ranks wait for each other, so
    matrices of like cost go together, and each goes to the rank that has the least work so far.
    """
    ordered = sorted(matrices, key=lambda matrix: (_cost(matrix.shape), matrix.shape), reverse=True)
    rounds: list[list[torch.Tensor]] = []
    room = 0
    for at in range(0, len(ordered), ranks):
        size = sum(matrix.numel() for matrix in ordered[at : at + ranks])
        if size > room or not rounds:
            rounds.append([])
            room = elements
        rounds[-1] += ordered[at : at + ranks]
        room -= size
    for members in rounds:
        owned: list[list[torch.Tensor]] = [[] for _ in range(ranks)]
        work = [0] * ranks
        for matrix in members:
            owner = work.index(min(work))
            owned[owner].append(matrix)
            work[owner] += _cost(matrix.shape)
        yield owned


def _cost(shape: torch.Size) -> int:
    """Multiplications in one Newton-Schulz iteration."""
    short, long = sorted(shape[-2:])
    return math.prod(shape[:-2]) * short * short * (2 * long + short)


class _Layout(NamedTuple):
    """How the ranks hold a matrix. A group of None stands for this rank alone."""

    shards: dist.ProcessGroup | None  # These ranks each hold some of its rows.
    replicas: dist.ProcessGroup | None  # These hold the same rows as this rank.
    device: torch.device
    dtype: torch.dtype


def _layout_of(parameter: torch.Tensor, replicated: bool) -> _Layout:
    shards, replicas, device = None, dist.group.WORLD if replicated else None, parameter.device
    if isinstance(parameter, DTensor):
        mesh = parameter.device_mesh
        if device.type != mesh.device_type:  # Offloaded to the CPU, which NCCL cannot send from.
            device = torch.device(mesh.device_type)
        if parameter.placements == (Shard(0),):
            shards, replicas = mesh.get_group(0), None
        elif parameter.placements == (Replicate(), Shard(0)):
            shards, replicas = mesh.get_group(1), mesh.get_group(0)
        # Any other DTensor, such as one of tensor parallelism, is gathered whole and treated like a plain tensor.
    return _Layout(shards, replicas, device, parameter.dtype)


def _orthogonalise_shards(
    directions: list[torch.Tensor], shapes: list[list[torch.Size]], layout: _Layout, dtype: torch.dtype
) -> torch.Tensor:
    """Steps 1 to 3. Takes this rank's rows of the matrices, and returns its rows of their updates, end to end.

    `shapes` has the shapes that each rank of `layout.shards` owns, in the order of `directions`. The list
    `directions` is emptied, to free its memory.
    """
    ranks, rank = _size(layout.shards), _rank(layout.shards)
    mine = shapes[rank]
    sizes = [_shard_sizes(shape, ranks) for shape in mine]
    held = [sum(_shard_sizes(shape, ranks)[rank] for shape in owned) for owned in shapes]  # Here, for each owner.
    owed = [sum(size[other] for size in sizes) for other in range(ranks)]  # On each rank, for this owner.

    rows = _all_to_all(_join(directions, layout.device, layout.dtype), held, owed, layout.shards)
    directions.clear()
    pieces = rows.split([size[other] for other in range(ranks) for size in sizes])
    updates: list[torch.Tensor] = []
    for shape, alike in itertools.groupby(range(len(mine)), key=mine.__getitem__):
        batch = torch.cat([piece for index in alike for piece in pieces[index :: len(mine)]])
        updates += orthogonalise(batch.view(-1, *shape[-2:]), dtype).reshape(-1, shape.numel())

    split = [update.split(size) for update, size in zip(updates, sizes, strict=True)]
    # On a GPU the updates were computed in bf16, so they travel at half the size with no loss.
    rows = _join([parts[other] for other in range(ranks) for parts in split], layout.device, dtype)
    return _all_to_all(rows, owed, held, layout.shards)


def _apply(
    parameters: list[torch.Tensor],
    updates: Sequence[torch.Tensor],
    layout: _Layout,
    group: ParameterGroup,
    skip: torch.Tensor | None,
) -> None:
    """Matrices with the same step size share their kernel launches."""
    by_size = collections.defaultdict(list)
    for parameter, update in zip(parameters, updates, strict=True):
        if layout.shards is None and isinstance(parameter, DTensor):
            mesh, placements = parameter.device_mesh, parameter.placements
            update = distribute_tensor(update.view(parameter.shape), mesh, placements, src_data_rank=None).to_local()
        local = _local(parameter)
        by_size[max(parameter.shape[-2:])].append((local, update.to(local.device).view_as(local)))
    for size, pairs in by_size.items():
        weights, steps = map(list, zip(*pairs, strict=True))
        decay = 1 - group["lr"] * group["weight_decay"]
        torch._foreach_mul_(weights, decay if skip is None else torch.where(skip.to(weights[0].device), 1.0, decay))
        torch._foreach_sub_(weights, steps, alpha=group["lr"] * 0.2 * size**0.5)


def _shard_sizes(shape: torch.Size, ranks: int) -> list[int]:
    """Elements on each rank. FSDP2 cuts rows as `torch.chunk` does, so the last ranks may have few or none."""
    rows, columns = shape[0], math.prod(shape[1:])
    most = (rows + ranks - 1) // ranks
    return [columns * min(max(rows - rank * most, 0), most) for rank in range(ranks)]


def _all_to_all(
    flat: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None
) -> torch.Tensor:
    if _size(group) == 1:
        return flat
    result = flat.new_empty(sum(received))
    dist.all_to_all_single(result, flat, received, sent, group=group)
    return result


def _all_gather(flat: torch.Tensor, sizes: list[int], group: dist.ProcessGroup | None) -> list[torch.Tensor]:
    if _size(group) == 1 or not any(sizes):
        return [flat] * len(sizes)
    parts = list(flat.new_empty(len(sizes), max(sizes)))  # gloo gathers only equal sizes.
    dist.all_gather(parts, torch.nn.functional.pad(flat, (0, max(sizes) - len(flat))), group=group)
    return [part[:size] for part, size in zip(parts, sizes, strict=True)]


def _join(pieces: list[torch.Tensor], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return torch.cat(pieces).to(device, dtype) if pieces else torch.empty(0, device=device, dtype=dtype)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _size(group: dist.ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def _rank(group: dist.ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()
