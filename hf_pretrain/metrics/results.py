"""Evaluation results corpus by corpus, and how training changed them."""

from collections.abc import Mapping

from .curves import History, corpus_names

_METRICS = {
    "loss": ("Loss", "{:.4f}"),
    "accuracy": ("Accuracy", "{:.1%}"),
    "bits_per_byte": ("Bits per byte", "{:.4f}"),
}


def results_table(history: History, results: Mapping[str, float]) -> list[list[str]]:
    """A header, and a row for each corpus. If `history` has an evaluation at step 0, its values are shown too."""
    before = next((line for line in history if line["step"] == 0 and "eval_loss" in line), None)
    names = corpus_names(results)
    prefixes = {name: f"eval_{name}_" for name in names} | ({"(pooled)": "eval_"} if len(names) != 1 else {})
    metrics = [metric for metric in _METRICS if f"eval_{metric}" in results]
    sides = [(before, " before"), (results, " after")] if before else [(results, "")]
    rows = [["Corpus", *(_METRICS[metric][0] + when for metric in metrics for _, when in sides)]]
    for name, prefix in prefixes.items():
        cells = [(metric, side.get(prefix + metric)) for metric in metrics for side, _ in sides]
        if before and prefix == "eval_" and corpus_names(before) != names:  # The pool itself has changed.
            cells = [(metric, value if number % 2 else None) for number, (metric, value) in enumerate(cells)]
        rows.append([name, *("-" if value is None else _METRICS[metric][1].format(value) for metric, value in cells)])
    return rows


def as_columns(rows: list[list[str]]) -> str:
    """For a terminal. The names come last, since their width on the screen is not their length."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][1:]
    return "\n".join(
        "  ".join(["", *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)), name])
        for name, *cells in rows
    )


def pooled_results(line: Mapping[str, float]) -> dict[str, float]:
    """An evaluation's results, without its timings and those of single corpora."""
    own = {f"eval_{name}_{metric}" for name in corpus_names(line) for metric in _METRICS}
    names = (name for name in line if name.startswith("eval_") and not name.endswith(("runtime", "per_second")))
    return {name: line[name] for name in names if name not in own}
