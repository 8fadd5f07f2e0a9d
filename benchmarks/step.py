"""Label tokens per second and the memory of a step: a BART of 3+3 layers and width 256, on rows of uneven length."""

from typing import Any

import psutil
import torch
import torch.nn.functional as F
from transformers import PrinterCallback, Trainer

import hf_pretrain as hp
from hf_pretrain.runner.settings.arguments import SHAPES

from .bench import QUIET, Bench, Stopwatch, bart, in_new_process, peak_bytes, table

ROWS, ACCUMULATION, STEPS = 8, 4, 3
OURS = "PretrainTrainer"
WAYS = {
    "Stock, padded to 512, accuracy from the logits": None,
    "Stock, padded to the longest": None,
    "+ chunked head and loss": {"regroup_by_length": False},
    f"+ regrouped by length: {OURS}": {},
}


def loss_and_accuracy(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> torch.Tensor:
    (outputs.logits.argmax(-1) == labels).sum()
    return F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum") / num_items_in_batch


def measure(bench: Bench, way: str, threads: int) -> tuple[float, float]:
    """Every way trains the same model, dropout included, on the same global batches. The first step warms up."""
    torch.set_num_threads(threads)
    fixed = "512" in way
    collator = hp.DataCollatorForBartDenoising(bench.tokenizer, pad_to_multiple_of=512 if fixed else None)
    stream = hp.SampleStream(hp.MemmapDataset(bench.corpus, 512, split="sentences"))
    timed = stream.__getitems__(range(ROWS * ACCUMULATION, ROWS * ACCUMULATION * STEPS))
    labels = int((collator(timed)["labels"] != -100).sum())
    settings = {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": ACCUMULATION, "max_steps": STEPS}
    args = hp.PretrainArguments(
        str(bench.scratch / "run"), train_sampling_strategy="sequential", **QUIET | settings | (WAYS[way] or {})
    )
    kind, more = (
        (Trainer, {"compute_loss_func": loss_and_accuracy if fixed else None})
        if WAYS[way] is None
        else (hp.PretrainTrainer, {})
    )
    trainer = kind(
        bart(bench.tokenizer, SHAPES["small"]), args, collator, stream, callbacks=[watch := Stopwatch()], **more
    )
    trainer.remove_callback(PrinterCallback)
    gpu = torch.cuda.is_available()
    before = torch.cuda.memory_allocated() if gpu else psutil.Process().memory_info().rss
    trainer.train()
    peak = torch.cuda.max_memory_allocated() if gpu else peak_bytes()
    return labels / (watch.marks[-1] - watch.marks[1]), (peak - before) / 1e9


def run(bench: Bench) -> None:
    fresh = Bench(bench.text, bench.tokenizer_name, bench.scratch)
    results = {way: in_new_process(measure, fresh, way, torch.get_num_threads()) for way in WAYS}
    speed, memory = results[list(WAYS)[-1]]
    rows = (
        [way, f"{one[0]:,.0f}", f"{speed / one[0]:.2f}", f"{one[1]:.2f}", f"{memory / one[1]:.2f}"]
        for way, one in results.items()
    )
    header = ["", "Label tokens/s", f"{OURS}'s speed over this", "Added GB", f"{OURS}'s memory over this"]
    table(f"A step of {ACCUMULATION} x {ROWS} rows", header, rows)
