"""How long a save holds up the training of a 100M model: blocking, in the background, and late in a run."""

import json
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PrinterCallback, TrainerCallback

import hf_pretrain as hp
from hf_pretrain.distributed.collectives import gather, leave_job, rank
from tests.cluster import ranks

from .bench import QUIET, Bench, table

ROUNDS, STEPS_BETWEEN, LOGGING_STEPS = 11, 2, 20
BACKENDS = {"One process": "single", "DDP": "ddp", "FSDP2, gathered": "fsdp2", "FSDP2, sharded": "fsdp2_large"}


class Timed(hp.PretrainTrainer):
    """It saves in each way in turn, so that a drift in the disk's speed hits all. The first round fills the buffers."""

    def __init__(self, *arguments: Any, ages: list[int]) -> None:
        super().__init__(*arguments)
        self.turns = [(age, background) for _ in range(ROUNDS + 1) for age in ages for background in (False, True)]
        self.args.max_steps = STEPS_BETWEEN * len(self.turns) + 1
        self.histories: dict[int, Any] = {}
        self.seconds: dict[str, list[float]] = {}
        self.is_writing = False

    def save_checkpoint(self) -> None:
        if not self.turns:
            return
        (age, background), run = self.turns.pop(0), self.run
        run.saves.manager.wait()  # A run's saves are further apart than these few steps.
        line = run.log_line() | {"grad_norm": 1.0, "learning_rate": 1e-3, "epoch": 0.5}
        if age not in self.histories:  # No two lines of a real history are the same.
            steps = range(0, age, LOGGING_STEPS)
            history = [{name: value * (1 + (step + 1) ** -0.5) for name, value in line.items()} for step in steps]
            self.histories[age] = history, type(run.history)()
        self.state.log_history, run.history = self.histories[age]
        self.state.log_history += [line] * 25
        run.saves.in_background = background
        gather(None)
        start = time.perf_counter()
        super().save_checkpoint()
        self.seconds.setdefault(f"{age} {background}", []).append(max(gather(time.perf_counter() - start)))
        self.is_writing = background


class Steps(TrainerCallback):
    """The time of the step after each save: on a CPU, the writing thread takes its share of the cores."""

    def __init__(self, trainer: Timed) -> None:
        self.trainer = trainer

    def on_step_begin(self, *arguments: Any, **named: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, *arguments: Any, **named: Any) -> None:
        if state.global_step > 1 and state.global_step % STEPS_BETWEEN == 1:
            self.trainer.seconds.setdefault(f"step {self.trainer.is_writing}", []).append(
                time.perf_counter() - self.start
            )


def measure(tokenizer_name: str, texts: list[str], folder: Path, ages: list[int]) -> None:
    settings = QUIET | {"save_strategy": "steps", "save_steps": STEPS_BETWEEN, "save_total_limit": 1}
    args = hp.PretrainArguments(str(folder / "run"), per_device_train_batch_size=1, max_steps=1, **settings)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes))
    trainer = Timed(model, args, hp.DataCollatorForCausalLM(tokenizer, 16), texts, ages=ages)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Steps(trainer))
    trainer.train()
    if rank() == 0:
        medians = {name: statistics.median(times[1:]) for name, times in trainer.seconds.items()}
        first = {"first": trainer.seconds[f"{ages[0]} True"][0], "parameters": model.num_parameters()}
        (folder / "seconds.json").write_text(json.dumps(medians | first))
    leave_job()


def run(bench: Bench) -> None:
    rows, results = [], {}
    for name, backend in BACKENDS.items():
        (folder := bench.scratch / "saves").mkdir()
        words = [bench.tokenizer_name, bench.texts[:200], folder, [1000, 10**6] if backend == "single" else [1000]]
        ranks.run(measure, words, backend, precision="no", timeout=1800).check()
        seconds = results[backend] = json.loads((folder / "seconds.json").read_text())
        shutil.rmtree(folder)
        blocking, background = seconds["1000 False"], seconds["1000 True"]
        figures = (
            blocking,
            background,
            background / blocking,
            seconds["first"],
            seconds["step True"] - seconds["step False"],
        )
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    single = results["single"]
    header = ["", "Blocking", "Background", "Ratio", "First in the background", "Added to the next step"]
    table(f"Seconds for which a save stops training, {single['parameters'] / 1e6:.0f}M parameters", header, rows)
    rows = []
    for name, background in {"Blocking": False, "Background": True}.items():
        early, late = single[f"1000 {background}"], single[f"{10**6} {background}"]
        rows.append([name, f"{early:.3f}", f"{late:.3f}", f"{late / early:.2f}"])
    table("The same in one process, by the run's age", ["", "Step 1,000", "Step 1,000,000", "Ratio"], rows)
