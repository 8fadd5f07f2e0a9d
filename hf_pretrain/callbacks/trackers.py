"""Keep one wandb run and one MLflow run across restarts."""

import importlib
import os
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from .offset import stored_state


class TrackerRunsCallback(TrainerCallback, ExportableState):
    """Stores the runs' ids in each checkpoint and reopens them. It must come before the trackers' own callbacks."""

    def __init__(self) -> None:
        self.runs: dict[str, str] = {}
        self._variables: list[str] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.runs = stored_state(self, state).get("runs", {})
        if not state.is_world_process_zero:
            return
        if "wandb" in args.report_to and "wandb" in self.runs:
            import wandb

            if wandb.run is None:
                wandb.init(project=_project(), name=args.run_name, id=self.runs["wandb"], resume="allow")
        if "mlflow" in args.report_to and "mlflow" in self.runs and _mlflow_has(self.runs["mlflow"]):
            # MLflow refuses a parameter that has changed, as max_steps may have, so the first values stand.
            wanted = {"MLFLOW_RUN_ID": self.runs["mlflow"], "MLFLOW_MAX_LOG_PARAMS": "0"}
            self._variables = [name for name in wanted if name not in os.environ]
            os.environ.update({name: wanted[name] for name in self._variables})

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The trackers have started their runs by now."""
        self.on_train_end(args, state, control)
        self.runs |= _active_runs(args)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        while self._variables:
            os.environ.pop(self._variables.pop(), None)

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}, "runs": self.runs}


def start_trackers(accelerator: Any, args: Any, runs: dict[str, str]) -> dict[str, str]:
    """The same for Accelerate's own trackers. Returns the ids to store."""
    if not accelerator.log_with or accelerator.trackers:
        return runs
    options = {"wandb": {"name": args.run_name, "id": runs.get("wandb"), "resume": "allow"}}
    if "mlflow" in args.report_to and "mlflow" in runs and _mlflow_has(runs["mlflow"]):
        options["mlflow"] = {"run_id": runs["mlflow"]}
    accelerator.init_trackers(_project(), init_kwargs=options)
    return runs | _active_runs(args)


def _project() -> str:
    return os.environ.get("WANDB_PROJECT", "huggingface")


def _active_runs(args: Any) -> dict[str, str]:
    runs = {}
    if "wandb" in args.report_to and (run := importlib.import_module("wandb").run):
        runs["wandb"] = run.id
    if "mlflow" in args.report_to and (run := importlib.import_module("mlflow").active_run()):
        runs["mlflow"] = run.info.run_id
    return runs


def _mlflow_has(run_id: str) -> bool:
    """A new machine may have a new, empty store."""
    import mlflow

    try:
        return mlflow.get_run(run_id).info.lifecycle_stage == "active"
    except mlflow.MlflowException:
        return False
