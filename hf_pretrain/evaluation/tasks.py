"""The evaluator for `--eval_tasks`: benchmarks of lm-eval, on the live model."""

import contextlib
import copy
import difflib
import functools
import importlib.util
import io
import logging
import math
import os
import random
import statistics
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

import numpy as np
import torch
import yaml
from accelerate.utils import patch_environment

from ..collators.base import Collator
from ..compat.harness import reusing_datasets
from ..distributed.collectives import on_all, on_main, rank
from ..errors import InputError, first_line
from ..interfaces import Json
from ..modeling.facts import bare_model, class_name, config_of, is_causal
from ..modeling.probing import probing
from ..modeling.tensors import reshard
from .evaluation import Evaluation

if TYPE_CHECKING:
    from lm_eval.api.instance import Instance
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks import TaskManager

    from .harness import LiveModel

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_SEED = 1234  # As in lm-eval's own command.
_BOOTSTRAPS = 1000  # For the standard error of a metric that is no mean.


class Tasks:
    """Loads each task and its data at once. Every rank makes the same calls."""

    def __init__(self, names: Sequence[str], model: torch.nn.Module, collator: object) -> None:
        if importlib.util.find_spec("lm_eval") is None:
            raise InputError('--eval_tasks needs lm-eval. Install it with: pip install "hf_pretrain[tasks]"')
        generates = is_causal(model, collator) or getattr(config_of(model), "is_encoder_decoder", False)
        if not generates or not isinstance(collator, Collator):
            raise InputError(
                f"lm-eval cannot score {class_name(bare_model(model))}: it needs a causal or an encoder-decoder model, "
                "with one of our text collators. Leave out --eval_tasks."
            )
        self._loaded: dict[str, Json] = {}
        self._warned: set[str] = set()

        def load(known: dict[str, bytes]) -> dict[str, bytes]:
            with probing(model, _CPU, training=False), reusing_datasets(known):
                _seed(_CPU)
                for name in dict.fromkeys(names):
                    with self._explained(name, "cannot be loaded", "Check its YAML, and that its data can be reached"):
                        self._loaded[name] = _load(name)
            return known

        def load_if(is_turn: bool) -> None:
            if is_turn:
                load(known)

        # The Hub counts the requests of all ranks. So rank 0 fills its cache, and then one rank for each other one.
        known = on_main(lambda: load({}))
        is_first_here = os.environ.get("LOCAL_RANK", "0") == "0"
        on_all(lambda: load_if(rank() > 0 and is_first_here))
        on_all(lambda: load_if(rank() > 0 and not is_first_here))
        own = [name for loaded in self._loaded.values() for name in loaded["groups"] or loaded["tasks"]]
        if twice := next((name for name in own if own.count(name) > 1), None):
            raise InputError(f"--eval_tasks has two tasks named {twice}. Keep one, or rename it.")

    def __call__(self, evaluation: Evaluation, limit: int | None = None, is_trial: bool = False) -> dict[str, float]:
        """`limit` is the most examples for each name. The tasks of a group share them."""
        return self._run(evaluation, self._loaded, limit, is_trial)

    def where_possible(self, evaluation: Evaluation) -> dict[str, float]:
        """For another model than the run's. A task that does not suit it is left out."""
        suitable = {}
        for name, loaded in self._loaded.items():
            try:
                self._run(evaluation, {name: loaded}, None, is_trial=True)
                suitable[name] = loaded
            except InputError:  # If it suits neither model, the run's own trial will say why.
                logger.info("The task %s will have no 'before': it does not suit the published model.", name)
        return self._run(evaluation, suitable, None, is_trial=False)

    def _run(
        self, evaluation: Evaluation, tasks: dict[str, Json], limit: int | None, is_trial: bool
    ) -> dict[str, float]:
        from .harness import LiveModel

        assert isinstance(evaluation.collator, Collator)
        results: dict[str, float] = {}
        with probing(evaluation.model, evaluation.device, training=False), _quiet():
            model = LiveModel(evaluation, evaluation.collator, is_trial)
            for name, loaded in tasks.items():
                _seed(evaluation.device)
                with self._explained(name, "does not suit this model", "Correct the task, or leave it out", is_trial):
                    results |= _scores(model, loaded, limit and math.ceil(limit / len(loaded["tasks"])), is_trial)
        reshard(evaluation.model)
        return {f"task_{name}": value for name, value in results.items()}

    @contextlib.contextmanager
    def _explained(self, name: str, problem: str, advice: str, catches: bool = True) -> Iterator[None]:
        """Also log lm-eval's first warning about a task, such as that its examples are cut to fit."""
        try:
            with _quiet() as warnings:
                yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A task is code, and may fail in any way.
            if not catches:
                raise
            cause = error.__cause__ or error  # Such as the line that `datasets` could not parse.
            where = traceback.extract_tb(error.__traceback__)[-1].name  # Its functions are named as the YAML's keys.
            reason = f"{type(cause).__name__}: {first_line(cause)}" if str(cause) else f"{first_line(cause)} in {where}"
            reason = " ".join(str(error).split()) if isinstance(error, InputError | yaml.YAMLError) else reason
            raise InputError(f"The task {name} {problem}: {reason.rstrip('.')}. {advice}.") from error
        if warnings and name not in self._warned:
            self._warned.add(name)
            logger.warning("lm-eval says of %s: %s", name, warnings[0])


def _load(name: str) -> Json:
    from lm_eval.tasks import TaskManager

    path = Path(name).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)
        if not isinstance(config, dict) or not config.get("task"):
            raise InputError("it has no line `task: NAME`")
        group = config.get("group")  # Its tasks are in the files beside it, or are built in.
        manager = TaskManager(include_path=path.parent if group else None, include_defaults=False)
        if group and any(task not in manager.all_tasks for task in config["task"]):
            manager = TaskManager(include_path=path.parent)
        loaded = manager.load([group or str(path)])
    elif name in (known := _built_in().all_tasks):
        loaded = _built_in().load([name])
    else:
        nearest = "".join(f". Did you mean {one}" for one in difflib.get_close_matches(name, known, 1))
        raise InputError(f"lm-eval has no such task, and it is no YAML file{nearest}")
    for task in loaded["tasks"].values():
        task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
    return dict(loaded)


@functools.cache
def _built_in() -> "TaskManager":
    from lm_eval.tasks import TaskManager

    return TaskManager()


def _scores(model: "LiveModel", loaded: Json, limit: int | None, is_trial: bool) -> dict[str, float]:
    """A group that has scores of its own stands for its tasks."""
    from lm_eval import evaluate

    tasks = loaded["tasks"]
    for task in tasks.values():
        task.set_fewshot_seed(_SEED)
        if is_trial:
            task.build_all_requests(limit=limit)
            model.check([one for one in task.instances if one.request_type == "loglikelihood"])
    found = evaluate(model, loaded, limit, bootstrap_iters=0 if is_trial else _BOOTSTRAPS, log_samples=False)["results"]
    bits = {name: list(_bits_per_byte(model, task)) for name, task in tasks.items()}
    top = next(iter(loaded["groups"]), "")
    if any("," in key for key in found.get(top, ())):
        bits = {top: [value for own in bits.values() for value in own]}
    scores: dict[str, float] = {}
    for name, values in bits.items():
        if len(values) > 1:
            error = statistics.stdev(values) / math.sqrt(len(values))
            scores |= {f"{name}_bits_per_byte": statistics.fmean(values), f"{name}_bits_per_byte_stderr": error}
        for key, value in found[name].items():  # Such as "acc_stderr,none". The last part is the filter.
            metric, comma, filtered = key.partition(",")
            if comma and isinstance(value, int | float | np.number) and math.isfinite(value):
                metric, stderr = metric.removesuffix("_stderr"), "_stderr" * metric.endswith("_stderr")
                scores[f"{name}_{metric}{f'_{filtered}' * (filtered != 'none')}{stderr}"] = float(value)
    return scores


def _bits_per_byte(model: "LiveModel", task: "ConfigurableTask") -> Iterator[float]:
    """Of each example's right answer. Unlike accuracy, it moves while a model is still at chance."""
    requests = [request for request in task.instances if _is_right(task, request)]
    if task.OUTPUT_TYPE == "generate_until":
        requests = list(filter(None, (_scoring_of(task, request) for request in requests)))
    for request, log_probability in zip(requests, model.whole_answers(requests), strict=True):
        if math.isfinite(log_probability):
            yield -log_probability / math.log(2) / len(request.args[1].encode())


def _is_right(task: "ConfigurableTask", request: "Instance") -> bool:
    if task.OUTPUT_TYPE != "multiple_choice":
        return task.OUTPUT_TYPE != "loglikelihood_rolling"  # That kind has no answer, and has bits per byte already.
    right = _first(task.doc_to_text(request.doc) if task.multiple_input else task.doc_to_target(request.doc))
    if isinstance(right, str) and right in (choices := task.doc_to_choice(request.doc)):
        right = choices.index(right)
    return request.idx == right


def _scoring_of(task: "ConfigurableTask", request: "Instance") -> "Instance | None":
    """A request for the probability of the answer that `request` should generate. None if that is no text."""
    scoring, answer = copy.copy(request), _first(task.doc_to_target(request.doc))
    scoring.arguments = request.args[0], f"{task.config.target_delimiter}{answer}"
    scoring.resps = []
    return scoring if isinstance(answer, str | int | float) else None


def _first(answers: object) -> object:
    return next(iter(answers), None) if isinstance(answers, list) else answers


def _seed(device: torch.device) -> None:
    """Only the generators that `probing` restores. `torch.manual_seed` would seed those of every GPU."""
    random.seed(0)
    np.random.seed(_SEED)
    torch.default_generator.manual_seed(_SEED)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(_SEED)


@contextlib.contextmanager
def _quiet() -> Iterator[list[str]]:
    """Hide lm-eval's progress bars, and collect its warnings."""
    warnings, handler = list[str](), logging.Handler(logging.WARNING)
    with (
        mock.patch.object(handler, "emit", lambda record: warnings.append(" ".join(record.getMessage().split()))),
        mock.patch.multiple(logging.getLogger("lm_eval"), handlers=[handler], propagate=False),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        patch_environment(DISABLE_MULTIPROC="1"),  # Its bootstrap would fork the training process.
    ):
        yield warnings
