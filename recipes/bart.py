"""Pre-train BART or mBART.

accelerate launch recipes/bart.py --train_file corpus.jsonl --output_dir out
accelerate launch recipes/bart.py --train_file corpus.jsonl --model_name_or_path facebook/bart-base
"""

from dataclasses import dataclass, fields
from typing import ClassVar, Literal

from transformers import AutoModelForSeq2SeqLM, BartConfig, PreTrainedModel

from hf_pretrain import DataCollatorForBartDenoising, Recipe, RecipeArguments, SampleStream, flag


@dataclass
class NoiseArguments:
    """Each overrides the preset."""

    mask_ratio: float | None = flag(None, "The fraction of the tokens that are masked in spans.")
    poisson_lambda: float | None = flag(None, "The mean span length, in words.")
    random_ratio: float | None = flag(None, "The fraction of the masks that become a random token.")
    permute_sentence_ratio: float | None = flag(None, "The fraction of the sentences that are shuffled.")
    whole_word: bool = flag(True, "Mask whole words instead of single tokens.")
    token_mask_ratio: float | None = flag(None, "An extra fraction of the tokens to mask, one mask each.")
    token_deletion_ratio: float | None = flag(None, "An extra fraction of the tokens to delete.")
    rotate_ratio: float | None = flag(None, "The fraction of the rows rotated to start at a random word.")


@dataclass
class BartArguments(NoiseArguments, RecipeArguments):
    preset: Literal["paper", "fairseq", "mbart", "fengshen"] = flag(
        "paper", "The noise settings. Each noise flag overrides one of them."
    )
    languages: list[str] | None = flag(None, "For mBART and NLLB: a code, such as zh_CN, for all or each file.")

    demo: ClassVar[dict[str, object]] = {"max_steps": 350, "max_length": 48, "vocab_size": 1500, "eval_steps": 0.5}


def bart_config(args: BartArguments) -> BartConfig:
    width, layers, heads = args.shape
    return BartConfig(
        d_model=width,
        encoder_layers=layers,
        decoder_layers=layers,
        encoder_attention_heads=heads,
        decoder_attention_heads=heads,
        encoder_ffn_dim=4 * width,
        decoder_ffn_dim=4 * width,
        max_position_embeddings=max(args.max_length, 512),
    )


def build(
    recipe: Recipe[BartArguments],
) -> tuple[PreTrainedModel, DataCollatorForBartDenoising, SampleStream, SampleStream]:
    """The model, the collator, and the streams to train and to evaluate on. `accelerate_loop.py` uses them too."""
    args = recipe.args
    tokenizer = recipe.load_tokenizer()
    noise_flags = {field.name: getattr(args, field.name) for field in fields(NoiseArguments)}
    noise = {name: value for name, value in noise_flags.items() if value is not None}
    collator = DataCollatorForBartDenoising.from_preset(tokenizer, args.preset, **noise, **recipe.collator_options)
    model = recipe.load_model(AutoModelForSeq2SeqLM, collator, lambda: bart_config(args))
    train, held_out = recipe.load_windows(collator, "sentences", args.languages)
    return model, collator, train, held_out


def main() -> None:
    with Recipe(BartArguments) as recipe:
        model, collator, train, held_out = build(recipe)
        recipe.train(model, collator, train, held_out)


if __name__ == "__main__":
    main()
