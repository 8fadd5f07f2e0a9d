"""Muon's time for a step on each rank, at one rank and at two: python -m benchmarks.muon

The model is a BART of `base` shape, on the CPU with one thread for each rank. The ranks talk through gloo. Only the
matrices that Muon updates have gradients, so AdamW's share of a step is left out.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from hf_pretrain.runner.settings.arguments import SHAPES, Shape
from hf_pretrain.training.optim.muon import Muon

from .bench import table

JOBS = (("One process", 1), ("DDP", 2), ("FSDP2", 2))


def matrix_shapes(shape: Shape) -> list[tuple[int, int]]:
    """An encoder layer has 4 attention matrices and a decoder layer 8. Each has a feed-forward pair."""
    width = shape.width
    return shape.layers * ([(width, width)] * 12 + [(4 * width, width), (width, 4 * width)] * 2)


def time_rank(layout: str, rank: int, ranks: int, store: str, shape: Shape, steps: int) -> tuple[float, float]:
    """Median CPU seconds, gloo's threads included, and median wall seconds. One more step comes first, to warm up."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))

    def random_matrix(size: tuple[int, int]) -> torch.Tensor:
        matrix = torch.randn(size)
        return distribute_tensor(matrix, mesh, [Shard(0)], src_data_rank=None) if layout == "FSDP2" else matrix

    parameters = []
    for size in matrix_shapes(shape):
        parameters.append(torch.nn.Parameter(random_matrix(size)))
        parameters[-1].grad = random_matrix(size)
    settings = {"lr": 1e-3, "momentum": 0.95, "weight_decay": 0.01}
    optimizer = Muon([{"params": parameters, "muon": True}], settings, replicated=ranks > 1)
    cpu, wall = [], []
    for _ in range(steps + 1):
        dist.barrier()
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        optimizer.step()
        cpu.append(time.process_time() - cpu_start)
        wall.append(time.perf_counter() - wall_start)
    dist.barrier()
    dist.destroy_process_group()
    return statistics.median(cpu[1:]), statistics.median(wall[1:])


def time_job(layout: str, ranks: int, shape: Shape, steps: int) -> tuple[float, float]:
    """The CPU and wall seconds of the slowest rank."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.bench", "hf_pretrain.training.optim.muon"])
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(ranks, context) as pool:
        jobs = [pool.submit(time_rank, layout, rank, ranks, f"{scratch}/store", shape, steps) for rank in range(ranks)]
        cpu, wall = zip(*(job.result() for job in jobs), strict=True)
    return max(cpu), max(wall)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_size", choices=SHAPES, default="base")
    parser.add_argument("--steps", type=int, default=3, help="Timed steps of each job.")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more.")
    times = [time_job(layout, ranks, SHAPES[args.model_size], args.steps) for layout, ranks in JOBS]
    cpu_alone, wall_alone = times[0]
    rows = (
        [layout, ranks, f"{cpu:.2f}", f"{cpu / cpu_alone:.2f}", f"{wall:.2f}", f"{wall / wall_alone:.2f}"]
        for (layout, ranks), (cpu, wall) in zip(JOBS, times, strict=True)
    )
    header = ["", "Ranks", "CPU s", "Over one process", "Wall s", "Over one process"]
    table(f"A Muon step at `{args.model_size}` shape, on the slowest rank", header, rows)


if __name__ == "__main__":
    main()
