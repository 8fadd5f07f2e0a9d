"""One rank's batch is poisoned, and all ranks skip the step."""

import os
import shutil

import pytest

from ..launching import flags
from .ranks import run
from .runs import assert_identical, series


def poison_rank_1():
    from hf_pretrain.training.run import TrainingRun

    loss = TrainingRun.loss
    if os.environ["RANK"] == "1":
        TrainingRun.loss = lambda run, *given: loss(run, *given) * {18: 99, 20: float("nan")}.get(run.step + 1, 1)


@pytest.mark.parametrize(
    ("recipe", "backend", "optimizer"), [("bart", "fsdp2_large", "muon"), ("accelerate_loop", "ddp", "adamw")]
)
def test_all_ranks_skip_and_a_resume_is_exact(recipe, backend, optimizer, text, tmp_path):
    def train(folder):
        more = (
            f"--max_steps 21 --save_steps 17 --logging_steps 1 --skip_spikes --optimizer {optimizer} --num_previews 0"
        )
        run(recipe, flags(text, folder, more), backend, precision="no", before=poison_rank_1).check()

    train(whole := tmp_path / "whole")
    assert series(whole, "skipped_steps") == [0] * 17 + [1, 1, 2, 2]
    shutil.copytree(whole / "checkpoint-17", tmp_path / "cut/checkpoint-17")
    train(tmp_path / "cut")
    assert_identical(tmp_path / "cut", whole)
