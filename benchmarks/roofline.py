"""Estimate a default step on a mock H100, for us and for the stock Trainer: make roofline TEXT=corpus.jsonl"""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, get_args

import torch

from hf_pretrain.metrics.gpus import GPUS
from tests.cluster.ranks import launcher_variables
from tests.mock_gpu import costs, driver

from .bench import in_new_process, table
from .workloads import WORKLOADS, Contender, Steps, Workload, run_steps

RANKS = {"DDP": 8, "FSDP2": 8, "CP": 8, "HSDP": 16, "T4": 1}
CONFIGS = {"FSDP2": "fsdp2", "CP": "context_parallel", "HSDP": "hsdp"}


class Estimate(NamedTuple):
    """For an average step of rank 0, which gets the longest rows."""

    steps: Steps
    seconds: float
    launches: float
    reserved_bytes: int
    dense_masks: int
    by_operator: Mapping[str, float]

    def mfu(self, flops: float) -> float:
        return flops / (self.seconds * GPUS["H100"].tflops * 1e12)


def estimate(
    workload: Workload, contender: Contender = "ours", setup: str = "DDP", text: Path | None = None, steps: int = 4
) -> Estimate:
    """Call this in a new process. Two steps come first, in which the optimizer and DDP allocate their state."""
    if setup == "T4":
        driver.insert_t4()
    if setup in CONFIGS:
        os.environ.update(launcher_variables(CONFIGS[setup], RANKS[setup], None))
    meter = costs.Roofline()
    with costs.without_values(RANKS[setup]):
        done = run_steps(workload, contender, range(2, 2 + steps), meter, RANKS[setup], text)
    seconds = {name: total / steps for name, total in meter.seconds.most_common()}
    launches = sum(meter.launches.values()) / steps
    return Estimate(done, sum(seconds.values()), launches, torch.cuda.max_memory_reserved(), meter.masked, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:-1])
    parser.add_argument("--trainers", nargs="+", choices=get_args(Contender), default=get_args(Contender))
    parser.add_argument("--setup", choices=RANKS, default="DDP", help="One rank of 8 or 16 H100s, or one T4.")
    parser.add_argument("--profile", action="store_true", help="Also list the operators that take the longest.")
    args = parser.parse_args()
    if not driver.is_loaded():
        parser.error("This needs the mock driver. Run it with make roofline.")
    rows = []
    for name in args.workloads:
        for who in args.trainers:
            found = in_new_process(estimate, WORKLOADS[name], who, args.setup, args.text)
            steps = found.steps
            mfus = f"{found.mfu(steps.own_flops):.1%}", f"{found.mfu(steps.mean_flops):.1%}"
            sizes = f"{found.reserved_bytes / 1e9:.1f}", f"{steps.planned_bytes / 1e9:.1f}" * (who == "ours")
            rows.append([name, who, steps.batch, f"{found.launches:,.0f}", f"{1e3 * found.seconds:.1f}", *mfus, *sizes])
            if args.profile:
                longest = [(operator, f"{1e3 * seconds:.2f}") for operator, seconds in found.by_operator.items()]
                table(f"{name}, {who}", ["Operator", "ms"], longest[:20])
    header = "Model, Trainer, Micro-batches, Launches, ms, mfu of rank 0, mfu of the job, Reserved GB, Planned GB"
    table(f"Estimates from a mock driver, {args.setup}: torch {torch.__version__}", header.split(", "), rows)


if __name__ == "__main__":
    main()
