"""Another launch config, micro-batch or activation checkpointing, for a plan that needs one."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from ...distributed.topology import Topology
from ...modeling.context_parallel import obstacle_to_splitting
from ...training.plan import RunPlan
from ..settings.rules import divisors
from .step import StepModel

_GPUS_IN_A_NODE = 8


class Advice(NamedTuple):
    flags: str
    step: StepModel
    micro_batch: int
    accumulation: int


def way_to_fit(step: StepModel, plan: RunPlan) -> Advice | None:
    """The first that fits. Smaller micro-batches cost least, then sharding, then split rows, then recomputing."""
    args, now = step.args, step.machine.topology
    for recompute, topology in itertools.product((False, True), list(_topologies(step))):
        other = dataclasses.replace(step, machine=step.machine._replace(topology=topology), recompute=recompute)
        share = plan.global_batch // topology.data_size
        if plan.global_batch % topology.data_size:
            continue
        if rows := max((n for n in divisors(share) if n <= plan.micro_batch and other.fits(n, share // n)), default=0):
            flags = [launch_flags(topology)] * (topology != now)
            # Without these flags the run would fit more rows, or take another global batch.
            if rows < plan.micro_batch or (recompute and step.machine.is_gpu) or topology.data_size != now.data_size:
                flags.append(f"--global_batch_size {plan.global_batch} --per_device_train_batch_size {rows}")
            if recompute:  # Older versions of transformers have only the second name.
                is_renamed = hasattr(args, "activation_checkpointing")
                flags.append("--activation_checkpointing" if is_renamed else "--gradient_checkpointing")
            return Advice(", and ".join(flags), other, rows, share // rows)
    return None


def sharding_within_nodes(step: StepModel, plan: RunPlan) -> Advice | None:
    """For FSDP2 over several machines: HSDP, if it fits too."""
    now = step.machine.topology
    if now.backend != "fsdp2" or now.replicas > 1 or now.context_size > 1 or (nodes := _nodes(step)) == 1:
        return None
    topology, batch = dataclasses.replace(now, replicas=nodes), (plan.micro_batch, plan.accumulation)
    other = dataclasses.replace(step, machine=step.machine._replace(topology=topology))
    return Advice(launch_flags(topology), other, *batch) if other.fits(*batch) else None


def launch_flags(topology: Topology) -> str:
    name = "context_parallel" if topology.context_size > 1 else "hsdp" if topology.replicas > 1 else "fsdp2"
    sizes = {"dp_replicate": topology.replicas, "dp_shard": topology.data_size // topology.replicas}
    sizes |= {"cp": topology.context_size}
    flags = [f"--parallelism_config_{key}_size {size}" for key, size in sizes.items() if size > 1 or key == "dp_shard"]
    return " ".join([f"accelerate launch --config_file accelerate_configs/{name}.yaml", *flags * (name != "fsdp2")])


def _topologies(step: StepModel) -> Iterator[Topology]:
    args, now, nodes = step.args, step.machine.topology, _nodes(step)
    yield now
    if args.load_in_4bit or now.backend == "zero3":
        return
    if now.weight_shards == 1 and nodes > 1:
        yield Topology("fsdp2", 0, now.size, replicas=nodes)
    if now.weight_shards < now.size and now.context_size == 1:
        yield Topology("fsdp2", 0, now.size)
    for ranks in divisors(now.size // nodes):  # A row stays within a machine.
        if ranks > now.context_size and not obstacle_to_splitting(step.model, ranks, args.max_length):
            yield Topology("fsdp2", 0, now.size // ranks, ranks)


def _nodes(step: StepModel) -> int:
    size = step.machine.topology.size
    each = _GPUS_IN_A_NODE if step.args.plan_gpus else int(os.environ.get("LOCAL_WORLD_SIZE", size))
    return size // each if size % each == 0 else 1
