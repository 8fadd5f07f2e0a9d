"""What the benchmarks share: their text, their clock and their tables."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, BartConfig, BartForConditionalGeneration, TrainerCallback

from hf_pretrain import TokenCorpus, prepare
from hf_pretrain.runner.arguments import Shape
from hf_pretrain.text.documents import Documents
from hf_pretrain.text.records import ReadOptions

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


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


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
