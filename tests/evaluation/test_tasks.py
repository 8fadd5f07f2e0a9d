"""--eval_tasks in one process. `tests/cluster/test_tasks.py` compares the scores with lm-eval's own command."""

import json
import math

import pytest
import torch
import yaml
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import hf_pretrain as hp

from ..launching import final_weights, flags, history, run_recipe
from ..parts import arguments, distinct_documents, documents, make_model, make_tokenizer, write_jsonl
from ..tasks import examples, task_scores, write_task

SHORT = "--max_steps 4 --eval_strategy steps --eval_steps 2 --dropout 0.1 --num_previews 0"


@pytest.fixture(scope="module")
def run(text_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    sampling = {"until": ["。"], "max_gen_toks": 3, "do_sample": True, "temperature": 1.0}
    tasks = write_task(folder, num_fewshot=1), write_task(folder, "writing", generation_kwargs=sampling)
    assert run_recipe("causal_lm", flags(text_file, folder / "run", f"{SHORT} --eval_tasks {tasks[0]} {tasks[1]}")) == 0
    return folder / "run"


def evaluations(folder):
    return [line for line in history(folder) if "eval_loss" in line]


def test_training_is_the_same_without_them(run, text_file, tmp_path):
    run_recipe("causal_lm", flags(text_file, tmp_path, SHORT))
    assert final_weights(tmp_path) == final_weights(run)


def test_no_generator_stays_seeded(tmp_path, monkeypatch):
    """Not even that of a GPU, on which the model does not run here."""
    gpu_seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", gpu_seeds.append)
    tokenizer = make_tokenizer("bpe")
    model = make_model("llama", tokenizer)
    collator = hp.DataCollatorForCausalLM(tokenizer, 64)
    args = arguments(tmp_path, eval_tasks=[str(write_task(tmp_path))], seed=7)
    hp.PretrainTrainer(model, args, collator, None, documents(2)).evaluate()
    assert gpu_seeds[-1] == torch.initial_seed() == 7


def test_a_few_examples_during_the_run_and_all_at_the_end(run, text_file, tmp_path):
    first = write_task(tmp_path, "writing", list(examples())[:6])
    more = f"--max_steps 0 --resume_from_checkpoint {run}/checkpoint-4 --eval_tasks {first} --max_eval_samples 1"
    run_recipe("causal_lm", flags(text_file, tmp_path / "six", more))
    six, (during, final) = json.loads((tmp_path / "six/eval_results.json").read_text()), evaluations(run)
    key = "eval_task_writing_bits_per_byte"
    assert f"{key}_stderr" in six and six[key] != pytest.approx(final[key], abs=1e-3)
    for line, count in ((during, 6), (final, 13)):  # The error of an accuracy gives its number of examples away.
        accuracy, error = line["eval_task_choice_acc"], line["eval_task_choice_acc_stderr"]
        assert accuracy * (1 - accuracy) / error**2 + 1 == pytest.approx(count)


@pytest.mark.parametrize("more", ["", "--extend_vocab 5", "--use_peft"])
def test_a_continued_run_shows_the_scores_before_and_after(more, run, tmp_path):
    text, task = write_jsonl(tmp_path / "text.jsonl", distinct_documents(100)), run.parent / "choice.yaml"
    more += f" --model_name_or_path {run} --max_steps 2 --learning_rate 1e-2 --eval_tasks {task} --num_previews 0"
    assert run_recipe("causal_lm", flags(text, tmp_path / "next", more)) == 0
    key, card = "eval_task_choice_bits_per_byte", (tmp_path / "next/README.md").read_text()
    before, after = (
        f"{one[key]:.4f} ± {one[key + '_stderr']:.4f}"
        for one in (evaluations(run)[-1], evaluations(tmp_path / "next")[-1])
    )
    assert f"| {before} | {after} |" in card and before != after


def test_a_group_stands_for_its_tasks_and_bart_is_scored(tmp_path):
    tokenizer = make_tokenizer("wordpiece")
    write_task(tmp_path, "one"), write_task(tmp_path, "two", list(examples())[:5])
    group = {"group": "both", "task": ["one", "two"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "both.yaml").write_text(yaml.safe_dump(group))

    def scores(*names):
        args = arguments(tmp_path / "out", eval_tasks=[str(tmp_path / f"{name}.yaml") for name in names])
        collator = hp.DataCollatorForBartDenoising(tokenizer, 32)
        return task_scores(hp.PretrainTrainer(make_model("bart", tokenizer), args, collator).evaluate(documents(2)))

    apart, together = scores("one", "two"), scores("both")
    assert {key.removesuffix("_stderr") for key in together} == {"eval_task_both_acc", "eval_task_both_bits_per_byte"}
    for metric in ("acc", "bits_per_byte"):
        mean = (13 * apart[f"eval_task_one_{metric}"] + 5 * apart[f"eval_task_two_{metric}"]) / 18
        assert together[f"eval_task_both_{metric}"] == pytest.approx(mean)


@pytest.mark.parametrize("kind", ["choice", "writing"])
@pytest.mark.parametrize("question", ["船是", "是"])
def test_bits_per_byte_cover_a_token_that_joins_question_and_answer(kind, question, tmp_path):
    """Every token costs the same, and each answer has two: 是红 and 。, or 蓝 and 。."""
    names = ["<pad>", "</s>", *"船是红蓝。", "是红"]
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, [("是", "红")]))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
    model = make_model("llama", tokenizer)
    torch.nn.init.zeros_(model.lm_head.weight)
    choices = ["红。", "蓝。"]
    rows = [{"question": question, "choices": choices, "label": n, "answer": choices[n]} for n in (0, 1)]
    args = arguments(tmp_path, eval_tasks=[str(write_task(tmp_path, kind, rows, target_delimiter=""))])
    scores = hp.PretrainTrainer(model, args, hp.DataCollatorForCausalLM(tokenizer, 16)).evaluate(["船是蓝。"])
    assert scores[f"eval_task_{kind}_bits_per_byte"] == pytest.approx(2 * math.log2(len(names)) / 6)
    assert scores.get("eval_task_choice_acc", 0.5) == 0.5  # lm-eval's own: it always prefers the answer that it cuts.


LAST = [*examples()][-1]
FAULTS = {
    "no file": ("causal_lm", None, "cannot be loaded"),
    "no data": ("causal_lm", {"dataset_kwargs": {"data_files": {"test": "gone.jsonl"}}}, "gone.jsonl"),
    "no name": ("causal_lm", {"task": ""}, "no line `task: NAME`"),
    "a wrong field": ("causal_lm", {"doc_to_text": "{{prompt}}"}, "prompt"),
    "no prompt": ("causal_lm", {"doc_to_text": None}, "TypeError in doc_to_text"),
    "unsafe code": ("causal_lm", {"unsafe_code": True}, "unsafe"),
    "a long last answer": ("causal_lm", {"rows": [*examples(), LAST | {"choices": ["你好" * 9000] * 3}]}, "needs 1 to"),
    "an encoder": ("mlm", {}, "needs a causal or an encoder-decoder"),
}


def test_it_is_explained_when_the_published_model_is_measured_apart(run, text_file, tmp_path, capsys):
    task = write_task(tmp_path, **FAULTS["a long last answer"][1])
    more = f"--model_name_or_path {run} --max_length 64 --max_steps 2 --eval_tasks {task}"
    assert run_recipe("causal_lm", flags(text_file, tmp_path / "run", more)) == 2
    assert "needs 1 to" in capsys.readouterr().err


@pytest.mark.parametrize(("recipe", "changes", "message"), FAULTS.values(), ids=FAULTS)
def test_a_bad_task_fails_before_step_1(recipe, changes, message, text_file, tmp_path, capsys):
    task = tmp_path / "typo.yaml" if changes is None else write_task(tmp_path, **changes)
    assert run_recipe(recipe, flags(text_file, tmp_path / "run", f"--max_steps 2 --eval_tasks {task}")) == 2
    assert message in capsys.readouterr().err and not history(tmp_path / "run")
