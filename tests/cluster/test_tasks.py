"""--eval_tasks on each back end, against lm-eval's own command."""

import math
import statistics

import pytest

from ..launching import history
from ..parts import make_model, make_tokenizer
from ..tasks import KINDS, own_command, task_scores, write_task
from .ranks import run
from .runs import assert_identical, read, train, words


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    return [write_task(folder, name, **{"num_fewshot": 1} if name == "choice" else {}) for name in KINDS]


def flag(tasks):
    return f"--eval_tasks {' '.join(map(str, tasks))}"


@pytest.mark.parametrize("backend", ["single", "fsdp2"])
def test_the_scores_are_those_of_lm_eval(backend, tasks, finished, text, tmp_path):
    precision = None if backend == "single" else "no"
    train(text, folder := tmp_path / "run", "causal_lm", backend, more=flag(tasks), precision=precision).check()
    assert_identical(folder, finished("causal_lm", backend, precision))
    ours, (theirs, samples) = (
        task_scores(read(folder / "eval_results.json")),
        own_command(folder / "checkpoint-4", tasks, tmp_path),
    )
    assert len(theirs) >= 7 and {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)

    def bits(sample):
        right = sample["doc"]["label"]
        return -float(sample["filtered_resps"][right][0]) / math.log(2) / len(f" {sample['doc']['answer']}".encode())

    assert ours["eval_task_choice_bits_per_byte"] == pytest.approx(statistics.fmean(map(bits, samples["choice"])))
    assert len([line for line in history(folder) if task_scores(line)]) == 2


@pytest.mark.parametrize(("backend", "ranks"), [("ddp", 3), ("context_parallel dp_shard=1", 2), ("zero3", 2)])
def test_the_ranks_share_the_work_and_agree(backend, ranks, tasks, finished, text, tmp_path):
    more, scores = f"{flag(tasks)} --model_name_or_path {finished('causal_lm')} --max_steps 1", []
    for name, count in (("single", 1), (backend, ranks)):
        run("causal_lm", words(text, tmp_path / name, "causal_lm", more=more), name, count, precision="no").check()
        scores.append(task_scores(history(tmp_path / name)[0]))
    assert scores[0] and scores[1] == pytest.approx(scores[0], rel=1e-4)


def test_a_task_that_needs_the_longer_context_has_no_before_and_the_others_do(tasks, text, tmp_path):
    tokenizer = make_tokenizer("wordpiece")
    for part in (make_model("llama", tokenizer, max_position_embeddings=48), tokenizer):
        part.save_pretrained(tmp_path / "start")
    essay = write_task(tmp_path, "writing", generation_kwargs={"until": ["。"], "max_gen_toks": 48})
    more = f"{flag([essay, tasks[0]])} --model_name_or_path {tmp_path}/start --max_length 64 --max_steps 1"
    assert "writing.yaml will have no 'before'" in train(text, tmp_path / "run", "causal_lm", "ddp", more=more).check()
    before = task_scores(read(tmp_path / "run/checkpoint-1/checkpoint.json")["baseline"]["results"])
    assert "eval_task_choice_acc" in before and not any("writing" in key for key in before)
