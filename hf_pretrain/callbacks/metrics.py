"""Smoothed, token-weighted training metrics for any Trainer."""

from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from ..compat.modules import model_of
from ..compat.stock_trainer import TrainerHooks
from ..errors import InputError
from ..interfaces import Json
from ..metrics.smoothed import SmoothedMetrics
from .base import AttachedCallback, stored_state


class SmoothedMetricsCallback(AttachedCallback, ExportableState):
    """Adds its keys to each training log line, where the console, `log_history` and every tracker get them.

        trainer = Trainer(model, args, collator, stream, callbacks=[SmoothedMetricsCallback(window=20)])

    `docs/metrics.md` lists the keys. The device is waited for only when a line is logged or a checkpoint saved.
    `PretrainTrainer` logs them without being given this callback.

    Args:
        window: How many steps to smooth over.
        peak_tflops: What one device can do, for `mfu`. Common GPUs are known.
    """

    def __init__(self, window: int = 20, peak_tflops: float | None = None) -> None:
        if window < 1:
            raise InputError(f"window is {window}: give 1 step or more.")
        self.window, self.peak_tflops = window, peak_tflops
        self.metrics: SmoothedMetrics | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        super().on_train_begin(args, state, control)
        stored = stored_state(self, state)
        if self.run is not None:
            self.metrics = self.run.metrics
            return
        self.count_stock_steps()
        metrics = self.metrics = SmoothedMetrics(model_of(self.trainer), args, self.window, self.peak_tflops, stored)

        def add_metrics(logs: dict[str, float]) -> None:
            if "loss" in logs and "learning_rate" in logs:  # The Trainer's own loss stands.
                logs.update(metrics.line(state.max_steps - state.global_step) | logs)

        TrainerHooks.of(self.trainer).before_log = add_metrics

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.run is None and self.metrics is not None:
            self.metrics.add_step(state.global_step, self.stock_stats)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.metrics is not None:
            self.metrics.restart_clock()

    on_save = on_evaluate

    def state(self) -> Json:
        arguments = {"window": self.window, "peak_tflops": self.peak_tflops}
        return {"args": arguments, "attributes": {}} | (self.metrics.state() if self.metrics else {})
