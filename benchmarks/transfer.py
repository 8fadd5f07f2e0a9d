"""Whether the rule's learning rate stays near the best as the model widens.

python -m benchmarks.transfer corpus.jsonl
"""

from hf_pretrain.runner.settings.rules import Scale, rule_values

from .bench import table
from .training_runs import Run, parse

ROWS, BATCH = 2000, 8
WIDTHS = (64, 128, 256)


def shape(recipe: str, width: int) -> str:
    heads = width // 32
    if recipe == "bart":
        halves = (f"{half}_attention_heads={heads},{half}_ffn_dim={4 * width}" for half in ("encoder", "decoder"))
        return f"d_model={width}," + ",".join(halves)
    attention = f"num_attention_heads={heads},num_key_value_heads={heads // 2}"
    return f"hidden_size={width},intermediate_size={3 * width},{attention}"


def main() -> None:
    args, runs = parse(__doc__, recipes=("bart", "causal_lm"))
    rows = []
    for recipe in args.recipes:
        for width in WIDTHS:
            scale = Scale(width, BATCH, ROWS // BATCH, 1, unit_embedding=recipe != "bart")
            rate = rule_values(scale, {})["learning_rate"]

            def loss(times: float, recipe: str = recipe, width: int = width, rate: float = rate) -> float:
                flags = f"--config_overrides {shape(recipe, width)} --learning_rate {rate * times:g}"
                return runs(Run(recipe, ROWS, flags=flags)).loss

            losses = {times: loss(times) for times in (0.5, 1, 2)}
            while (best := min(losses, key=losses.__getitem__)) in (min(losses), max(losses)):
                further = best * 2 if best > 1 else best / 2
                losses[further] = loss(further)
            swept = ", ".join(f"{times:g}x {losses[times]:.3f}" for times in sorted(losses))
            rows.append([recipe, width, rate, swept, f"{best:g}"])
    table(f"Held-out loss after {ROWS:,} rows", ["", "Width", "The rule's rate", "Loss by rate", "Best / rule"], rows)


if __name__ == "__main__":
    main()
