"""What the benchmarks share: their text, their clock, their processes and their tables."""

import contextlib
import dataclasses
import functools
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal, TypeVar
from unittest import mock

import psutil
import torch
from transformers import AutoTokenizer, BartConfig, BartForConditionalGeneration, TrainerCallback

from hf_pretrain import TokenCorpus, prepare
from hf_pretrain.runner.settings.arguments import Shape
from hf_pretrain.text.reading.documents import Documents
from hf_pretrain.text.reading.records import ReadOptions

Result = TypeVar("Result")

QUIET = {
    "report_to": [],
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
    "dataloader_pin_memory": torch.cuda.is_available(),
}


@dataclasses.dataclass
class Bench:
    text: Path
    tokenizer_name: str
    scratch: Path

    @functools.cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.tokenizer_name)

    @functools.cached_property
    def texts(self) -> list[str]:
        return list(Documents(self.text, ReadOptions()))

    @functools.cached_property
    def corpus(self) -> TokenCorpus:
        return prepare(self.text, self.scratch / "corpus", self.tokenizer)


def clock() -> float:
    """Wall time with a GPU. On a CPU the time of the one thread in use, which other programs do not disturb."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time()


def median_seconds(contenders: dict[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """The contenders take turns, after one round to warm up, so that a drift in the machine's speed hits all."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            start = clock()
            run()
            seconds[name].append(clock() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def in_new_process(
    function: Callable[..., Result],
    *arguments: object,
    seconds: float | None = None,
    start: Literal["spawn", "forkserver"] = "spawn",
) -> Result:
    """After `seconds`, the process and its children are killed, and `TimeoutError` is raised."""
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        job = pool.submit(function, *arguments)
        try:
            return job.result(seconds)
        except TimeoutError:
            for child in set(multiprocessing.active_children()) - others:
                _kill_with_children(psutil.Process(child.pid))
            raise


def _kill_with_children(process: psutil.Process) -> None:
    for member in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def tolerate_mock_gpu() -> None:
    """For the rest of this process. Its kernels give no values, so there is no loss to check or to log."""
    if torch.cuda.is_available() and torch.cuda.get_device_name().endswith("(mock)"):
        mock.patch.multiple(
            "hf_pretrain.training.run", DivergenceGuard=mock.Mock(), SmoothedMetrics=mock.MagicMock()
        ).start()


def peak_bytes() -> int:
    """This process's own peak. `ru_maxrss` would start at its parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def fastest_precision() -> str:
    """Flags for a recipe. On a CPU, SDPA's backward pass is slow in bf16."""
    has_bf16 = not torch.cuda.is_available() and torch.cpu._is_avx512_bf16_supported()
    return "--bf16 --attn_implementation eager" if has_bf16 else ""


def mean_and_error(values: Sequence[float], digits: int) -> str:
    """The mean, and its standard error."""
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else float("nan")
    return f"{statistics.fmean(values):.{digits}f} ± {error:.{digits}f}"


def bart(tokenizer: Any, shape: Shape, **settings: Any) -> Any:
    sizes = {"layers": shape.layers, "attention_heads": shape.heads, "ffn_dim": 4 * shape.width}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    return BartForConditionalGeneration(
        BartConfig(d_model=shape.width, max_position_embeddings=512, **halves | ids | settings)
    )


class Stopwatch(TrainerCallback):
    """The clock at the start of training and after each step."""

    def on_train_begin(self, *arguments: Any, **named: Any) -> None:
        self.marks = [clock()]

    def on_step_end(self, *arguments: Any, **named: Any) -> None:
        self.marks.append(clock())
