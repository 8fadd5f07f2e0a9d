"""Evaluation results corpus by corpus, and how training changed them."""

from collections.abc import Mapping

from ..interfaces import Json
from .curves import by_position, corpus_names, task_keys
from .history import History

_METRICS = {
    "loss": ("Loss", "{:.4f}"),
    "accuracy": ("Accuracy", "{:.1%}"),
    "bits_per_byte": ("Bits per byte", "{:.4f}"),
}


def results_before(baseline: Json, history: History, results: Mapping[str, float]) -> dict[str, float]:
    """The starting model's results. Unless a run's `baseline` has them, they are those of step 0."""
    if "results" in baseline:
        return baseline["results"]
    before = next((line for line in history if line["step"] == 0 and "eval_loss" in line), {})
    is_same_pool = set(corpus_names(before)) == set(corpus_names(results))
    return {name: value for name, value in before.items() if is_same_pool or name.removeprefix("eval_") not in _METRICS}


def results_table(before: Mapping[str, float], results: Mapping[str, float]) -> list[list[str]]:
    """A header, and a row for each corpus. What `before` has is shown too."""
    prefixes, columns = _prefixes(results), []
    for metric in (metric for metric in _METRICS if f"eval_{metric}" in results):
        columns += [(metric, before, " before")] * any(prefix + metric in before for prefix in prefixes.values())
        columns.append((metric, results, " after" * bool(before)))
    rows = [["Corpus", *(_METRICS[metric][0] + when for metric, _, when in columns)]]
    for name, prefix in prefixes.items():
        cells = [(metric, side.get(prefix + metric)) for metric, side, _ in columns]
        rows.append([name, *("-" if value is None else _METRICS[metric][1].format(value) for metric, value in cells)])
    repeats_another = any(row[1:] == rows[-1][1:] for row in rows[1:-1])  # As when it covers one validation file.
    return rows[:-1] if repeats_another else rows


def tasks_table(before: Mapping[str, float], results: Mapping[str, float]) -> list[list[str]]:
    """A header, and a row for each benchmark score. Empty if there is none."""
    sides = {"Before": before, "After": results} if task_keys(before) else {"Score": results}
    rows = [
        [key.removeprefix("eval_task_"), *(score_of(side, key) for side in sides.values())]
        for key in task_keys(results)
    ]
    return rows and [["Benchmark", *sides], *rows]


def score_of(line: Mapping[str, float], key: str) -> str:
    error = line.get(f"{key}_stderr")
    return f"{line[key]:.4f}" + ("" if error is None else f" ± {error:.4f}") if key in line else "-"


def positions_table(results: Mapping[str, float]) -> list[list[str]]:
    rows = [[f"{first:,} to {end - 1:,}", f"{loss:.4f}"] for (first, end), loss in by_position(results).items()]
    return rows and [["Position", "Loss"], *rows]


def regressions(before: Mapping[str, float], results: Mapping[str, float]) -> list[str]:
    """A sentence for each corpus on which training has made the model worse."""
    metric, unit = ("bits_per_byte", "bits per byte") if "eval_bits_per_byte" in results else ("loss", "nats a token")
    found = []
    for name in corpus_names(results) or [""]:
        key = f"eval_{name}_{metric}" if name else f"eval_{metric}"
        if key in before and key in results and round(results[key], 4) > round(before[key], 4):
            found.append(
                f"The final model is worse than the starting model on {name or 'the held-out text'}, with "
                f"{results[key]:.4f} {unit}, up from {before[key]:.4f}."
            )
    return found


def _prefixes(results: Mapping[str, float]) -> dict[str, str]:
    names = corpus_names(results)
    return {name: f"eval_{name}_" for name in names} | ({"(pooled)": "eval_"} if len(names) != 1 else {})


def as_columns(rows: list[list[str]]) -> list[str]:
    """The lines of a table. The names come last, since their width on the screen is not their length."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][1:]
    return [
        "  ".join(["", *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)), name])
        for name, *cells in rows
    ]


def pooled_results(line: Mapping[str, float]) -> dict[str, float]:
    """An evaluation's results, without its timings and those of single corpora, positions and benchmarks."""
    own = {f"eval_{name}_{metric}" for name in corpus_names(line) for metric in _METRICS}
    own |= {key + ending for key in task_keys(line) for ending in ("", "_stderr")}
    own |= {f"eval_loss_position_{first}_{end}" for first, end in by_position(line)}
    names = (name for name in line if name.startswith("eval_") and not name.endswith(("runtime", "per_second")))
    return {name: line[name] for name in names if name not in own}
