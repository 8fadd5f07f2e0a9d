"""Small lm-eval tasks in local files, and lm-eval's own command to compare with."""

import json
import random
import subprocess
import sys

import yaml

from .parts import CHINESE, ENGLISH

KINDS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["。"], "max_gen_toks": 3},
        "metric_list": [{"metric": "exact_match"}],
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
}


def examples(count=13):
    generator = random.Random(0)
    for number in range(count):
        texts = generator.sample(CHINESE if number % 3 else ENGLISH, 3)
        choices, label = [text[4:].strip() for text in texts], generator.randrange(3)
        yield {"question": texts[label][:4].strip(), "choices": choices, "label": label, "answer": choices[label]}


def write_task(folder, name="choice", rows=None, **changes):
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows or examples()))
    task = {"task": name, "dataset_path": "json", "test_split": "test", "doc_to_text": "question"}
    task["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(task | KINDS.get(name, KINDS["choice"]) | changes))
    return path


def own_command(model, tasks, folder):
    """Its scores under our keys, and its responses to the examples of each task."""
    words = ["--model", "hf", "--model_args", f"pretrained={model}", "--device", "cpu", "--log_samples"]
    words += ["--tasks", ",".join(map(str, tasks)), "--output_path", str(folder)]
    done = subprocess.run([sys.executable, "-m", "lm_eval", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (results,) = (json.loads(path.read_text())["results"] for path in folder.rglob("results_*.json"))
    pairs = ((name, key, value) for name, own in results.items() for key, value in own.items() if "," in key)
    scores = {f"eval_task_{name}_{key.removesuffix(',none')}": value for name, key, value in pairs if value != "N/A"}
    samples = {name: next(folder.rglob(f"samples_{name}_*")).read_text().splitlines() for name in results}
    return scores, {name: list(map(json.loads, lines)) for name, lines in samples.items()}


def task_scores(line):
    return {key: value for key, value in line.items() if key.startswith("eval_task_")}
