"""A training step of the stock Trainer and of PretrainTrainer, on one GPU in bf16: python -m benchmarks.gpu

It needs no network and no data. Each row runs in a process of its own, from the same weights, on the same batches and
with the same fused AdamW, so the losses of one model's rows should agree. The batches are made beforehand and have one
shape: nobody collates or compiles during the timed steps, and our regrouping by length gains nothing.
"""

import argparse
import dataclasses
import importlib.util
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from typing import NamedTuple

import torch
import transformers as tf

import hf_pretrain as hp
from hf_pretrain.metrics.flops import FlopCounter
from hf_pretrain.metrics.gpus import gpu_of
from hf_pretrain.metrics.step_stats import StepTotals, count_batch
from hf_pretrain.runner.settings.arguments import SHAPES, Shape

from .bench import QUIET, clock, in_new_process, peak_bytes, table, tolerate_mock_gpu

Row = dict[str, torch.Tensor]
START, PAD, END = 0, 1, 2
# What --small imports once for all rows. Accelerate imports DeepSpeed wherever that is installed.
FORK_IMPORTS = ["benchmarks.bench", "hf_pretrain.training.trainer", "torch._dynamo", "deepspeed"]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    causal: bool
    shape: Shape
    vocabulary: int
    rows: int
    length: int
    dropout: float = 0.0
    warmup_steps: int = 10
    timed_steps: int = 30


# Every contender gets a vocabulary that is a multiple of 64, which tensor cores want.
FULL = (
    Workload("bart-base", causal=False, shape=SHAPES["base"], vocabulary=50304, rows=16, length=512, dropout=0.1),
    Workload("Llama 125M", causal=True, shape=SHAPES["base"], vocabulary=50304, rows=8, length=1024),
)
SMALL = tuple(
    Workload(name, causal, Shape(64, 1, 2), vocabulary=512, rows=4, length=32, warmup_steps=2, timed_steps=4)
    for name, causal in (("Small BART", False), ("Small Llama", True))
)


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    ours: bool = False
    compiled: bool = False
    liger: bool = False
    extra: bool = False  # Runs only in the time that the others leave.

    @property
    def share(self) -> int:
        """Of the time. Compiling takes most of it."""
        return 0 if self.extra else 3 if self.compiled else 1


class Result(NamedTuple):
    tokens_per_second: float
    flops_per_second: float
    peak_bytes: int
    loss: float  # The mean over all steps.


def why_no_liger(workload: Workload, on_gpu: bool) -> str | None:
    if not workload.causal:
        return "Liger has no BART"
    if importlib.util.find_spec("liger_kernel") is None:
        return "Liger is not installed"
    return None if on_gpu else "Liger needs a GPU"


def contenders(workload: Workload, on_gpu: bool) -> list[Contender]:
    """Liger and the compiler do not always gain from each other, so each is also tried alone."""
    if reason := why_no_liger(workload, on_gpu):
        best = [Contender(f"Stock, compiled ({reason})", compiled=True)]
    else:
        best = [
            Contender("Stock, compiled, Liger", compiled=True, liger=True),
            Contender("Stock, Liger", liger=True, extra=True),
            Contender("Stock, compiled", compiled=True, extra=True),
        ]
    ours = [Contender("Ours", ours=True, extra=True), Contender("Ours, compiled", ours=True, compiled=True)]
    return [Contender("Stock"), *best, *ours]


def make_model(workload: Workload) -> tf.PreTrainedModel:
    width, layers, heads = workload.shape
    common = {"vocab_size": workload.vocabulary, "max_position_embeddings": 1024, "use_cache": False}
    common |= {"bos_token_id": START, "pad_token_id": PAD, "eos_token_id": END}
    torch.manual_seed(0)
    if workload.causal:
        sizes = {"num_hidden_layers": 2 * layers, "num_attention_heads": heads, "intermediate_size": 8 * width // 3}
        return tf.LlamaForCausalLM(tf.LlamaConfig(hidden_size=width, tie_word_embeddings=True, **sizes, **common))
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    return tf.BartForConditionalGeneration(tf.BartConfig(d_model=width, dropout=workload.dropout, **halves, **common))


def make_rows(workload: Workload) -> list[Row]:
    """Full rows of tokens that follow Zipf's law, so that the loss falls. BART's input is shorter, as after noise."""
    generator = torch.Generator().manual_seed(0)
    count, length = workload.rows * (workload.warmup_steps + workload.timed_steps), workload.length
    frequencies = 1 / torch.arange(1, workload.vocabulary - END)
    texts = torch.multinomial(frequencies, count * length, True, generator=generator).view(count, length) + END + 1
    if workload.causal:
        return [{"input_ids": text, "attention_mask": torch.ones_like(text), "labels": text} for text in texts]
    width = length * 7 // 8
    masks = torch.arange(width) < torch.randint(length * 3 // 4, width, (count, 1), generator=generator)
    return [
        {
            "input_ids": text[:width].where(mask, PAD),
            "attention_mask": mask.long(),
            "decoder_input_ids": torch.cat([torch.tensor([END]), text[:-1]]),
            "labels": text,
        }
        for text, mask in zip(texts, masks, strict=True)
    ]


def collate(rows: list[Row]) -> Row:
    names = [name for name in ("input_ids", "attention_mask", "decoder_input_ids", "labels") if name in rows[0]]
    return {name: torch.stack([row[name] for row in rows]) for name in names}


class Timer(tf.TrainerCallback):
    """Waits for the device only before and after the timed steps, so that the host may run ahead in between."""

    def __init__(self, steps: tuple[int, int], on_gpu: bool) -> None:
        self.steps, self.clock = steps, clock if on_gpu else time.process_time
        self.marks: list[float] = []

    def on_step_end(self, args: object, state: tf.TrainerState, control: object, **named: object) -> None:
        if state.global_step in self.steps:
            self.marks.append(self.clock())


def training_arguments(workload: Workload, contender: Contender, on_gpu: bool, folder: str) -> tf.TrainingArguments:
    settings = QUIET | {
        "per_device_train_batch_size": workload.rows,
        "max_steps": workload.warmup_steps + workload.timed_steps,
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "optim": "adamw_torch_fused",
        "learning_rate": 3e-4,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "weight_decay": 0.01,
        "adam_beta2": 0.98,
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
        "dataloader_pin_memory": on_gpu,
        "use_liger_kernel": contender.liger,
    }
    if on_gpu:
        settings |= {"tf32": True, "accelerator_config": {"non_blocking": True}}
    if contender.compiled:  # Inductor takes minutes on a CPU.
        settings |= {"torch_compile": True, "torch_compile_backend": "inductor" if on_gpu else "eager"}
    if contender.compiled or contender.liger:  # The filter waits for the device at every step.
        settings["logging_nan_inf_filter"] = False
    return (hp.PretrainArguments if contender.ours else tf.TrainingArguments)(folder, **settings)


def measure(workload: Workload, contender: Contender, on_gpu: bool, folder: str) -> Result:
    logging.getLogger("hf_pretrain").setLevel(logging.ERROR)
    tolerate_mock_gpu()
    model, rows = make_model(workload), make_rows(workload)
    counts = count_batch(collate(rows[workload.rows * workload.warmup_steps :]), workload.causal)
    timed = StepTotals(*counts.tolist(), correct=0, loss=0)
    flops = FlopCounter(model)(timed)

    args = training_arguments(workload, contender, on_gpu, folder)
    timer = Timer((workload.warmup_steps, args.max_steps), on_gpu)
    if contender.ours:
        trainer = hp.PretrainTrainer(model, args, collate, hp.SampleStream(rows, shuffle=False), callbacks=[timer])
    else:
        trainer = tf.Trainer(model, args, collate, rows, callbacks=[timer])
    trainer.remove_callback(tf.PrinterCallback)
    loss = trainer.train().training_loss
    seconds = timer.marks[1] - timer.marks[0]
    peak = torch.cuda.max_memory_allocated() if on_gpu else peak_bytes()
    return Result(timed.tokens / seconds, flops / seconds, peak, loss)


def measure_within(seconds: float, workload: Workload, contender: Contender, on_gpu: bool) -> Result | str:
    """The result, or why there is none."""
    if seconds < 1:
        return "no time was left"
    start = "spawn" if on_gpu else "forkserver"  # A fork saves the imports, but CUDA may not survive it.
    with tempfile.TemporaryDirectory() as folder:
        try:
            return in_new_process(measure, workload, contender, on_gpu, folder, seconds=seconds, start=start)
        except TimeoutError:
            return f"stopped after {seconds:.0f} s"
        except Exception as error:  # Such as a full card, or no compiler. The other rows still count.
            logging.exception("%s, %s:", workload.name, contender.name)
            return f"failed with {type(error).__name__}"


def measure_all(
    jobs: list[tuple[Workload, Contender]], deadline: float, on_gpu: bool
) -> dict[tuple[Workload, Contender], Result | str]:
    """The quick rows go first, and pass the time that they leave on to the others."""
    queue = sorted(jobs, key=lambda job: (job[1].extra, job[1].compiled, not job[1].ours))
    results = {}
    for at, (workload, contender) in enumerate(queue):
        seconds = deadline - time.monotonic()
        if not contender.extra:  # It may overrun its share by half.
            seconds *= min(1.5 * contender.share / sum(later.share for _, later in queue[at:]), 1)
        print(f"{workload.name}: {contender.name}, within {max(seconds, 0):.0f} s", file=sys.stderr, flush=True)
        results[workload, contender] = measure_within(seconds, workload, contender, on_gpu)
    return {job: results[job] for job in jobs}


def cells(result: Result | str, stock: Result | str, peak: float | None) -> list[str]:
    if isinstance(result, str):
        return [result, "-", "-", "-", "-"]
    return [
        f"{result.tokens_per_second:,.0f}",
        "-" if isinstance(stock, str) else f"{result.tokens_per_second / stock.tokens_per_second:.2f}",
        f"{result.peak_bytes / 1e9:.2f}",
        "-" if peak is None else f"{result.flops_per_second / (peak * 1e12):.1%}",
        f"{result.loss:.4f}",
    ]


def main() -> int:
    """Returns 1 if a row that is not extra has no result."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="Small shapes on the CPU, to try the benchmark itself.")
    parser.add_argument("--seconds", type=float, default=400, help="The time for all rows, compiling included.")
    parser.add_argument("--rows", type=int, help="Rows in a batch. By default 16 for BART and 8 for Llama.")
    parser.add_argument("--peak_tflops", type=float, help="The device's peak, for mfu. Common GPUs are known.")
    args = parser.parse_args()
    if any(value is not None and value <= 0 for value in (args.seconds, args.rows, args.peak_tflops)):
        parser.error("--seconds, --rows and --peak_tflops must be above 0.")
    on_gpu = not args.small
    if on_gpu and not (torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)):
        parser.error("There is no CUDA device with bf16. Use --small to run on the CPU.")
    # The stock Trainer would use every card that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if on_gpu else ""
    multiprocessing.set_forkserver_preload(FORK_IMPORTS)

    workloads = [dataclasses.replace(one, rows=args.rows or one.rows) for one in (FULL if on_gpu else SMALL)]
    jobs = [(workload, contender) for workload in workloads for contender in contenders(workload, on_gpu)]
    results = measure_all(jobs, time.monotonic() + args.seconds, on_gpu)

    peak = args.peak_tflops or getattr(gpu_of(torch.device("cuda" if on_gpu else "cpu")), "tflops", None)
    device = f"{torch.cuda.get_device_name()}, bf16" if on_gpu else "CPU, fp32, compiled by Dynamo alone"
    rows = (
        [f"{one.name}, {one.rows} x {one.length}", who.name, *cells(result, results[one, Contender("Stock")], peak)]
        for (one, who), result in results.items()
    )
    header = ["Model, batch", "Trainer", "Tokens/s", "Over stock", "Peak GB", "mfu", "Mean loss"]
    table(f"{device}: torch {torch.__version__}, transformers {tf.__version__}", header, rows)
    if any(isinstance(result, str) for result in results.values()):
        print("\nFor the missing rows, try more --seconds or fewer --rows.")
    return int(any(isinstance(result, str) and not who.extra for (_, who), result in results.items()))


if __name__ == "__main__":
    sys.exit(main())
