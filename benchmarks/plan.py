"""A recipe's default steps on one GPU, beside what `--dry_run` plans for them: python -m benchmarks.plan

It needs no network and no data: the text is Python's documentation, in documents of 1,000 words.
"""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from hf_pretrain.metrics.gpus import gpu_of
from hf_pretrain.runner.sources import python_documentation

from .bench import clock, in_new_process, table, tolerate_mock_gpu
from .workloads import WORKLOADS, run_steps

WARMUP_STEPS = 10


def measure(name: str, steps: int) -> list[str]:
    tolerate_mock_gpu()
    marks = []

    @contextlib.contextmanager
    def timed() -> Iterator[None]:
        marks.append(clock())
        try:
            yield
        finally:
            marks.append(clock())

    with tempfile.NamedTemporaryFile("w", suffix=".txt", encoding="utf-8") as file:
        words = " ".join(python_documentation()).split()
        file.writelines(" ".join(words[at : at + 1000]) + "\n" for at in range(0, len(words), 1000))
        file.flush()
        window = range(WARMUP_STEPS, WARMUP_STEPS + steps)
        done = run_steps(WORKLOADS[name], "ours", window, timed(), text=Path(file.name))
    seconds, peak = (marks[1] - marks[0]) / steps, getattr(gpu_of(torch.device("cuda")), "tflops", None)
    mfus = [f"{done.own_flops / (seconds * peak * 1e12):.1%}", f"{done.planned_mfu:.1%}"] if peak else ["-", "-"]
    sizes = (f"{size / 1e9:.1f}" for size in (torch.cuda.max_memory_reserved(), done.planned_bytes))
    return [name, done.batch, f"{1e3 * seconds:.1f}", *mfus, *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["125m", "BART base"])
    parser.add_argument("--steps", type=int, default=30, help="The number of timed steps.")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("There is no CUDA device.")
    header = ["Model", "Micro-batches", "ms", "mfu", "Planned mfu", "Reserved GB", "Planned GB"]
    rows = (in_new_process(measure, name, args.steps) for name in args.workloads)
    table(f"{torch.cuda.get_device_name()}: torch {torch.__version__}", header, rows)


if __name__ == "__main__":
    main()
