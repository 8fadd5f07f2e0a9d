"""Train a pinyin input method on plain Chinese text. Then type with it: hf-pretrain ime out

accelerate launch recipes/pinyin.py --train_file corpus.jsonl --output_dir out
accelerate launch recipes/pinyin.py --train_file corpus.jsonl --model_name_or_path google-bert/bert-base-chinese
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from transformers import BertConfig

from hf_pretrain import (
    DataCollatorForPinyin,
    InputMethod,
    PinyinInputDataset,
    PinyinInputModel,
    PinyinNgramModel,
    Recipe,
    RecipeArguments,
    evaluate_typing,
    flag,
)


@dataclass
class PinyinArguments(RecipeArguments):
    py_style_weight: list[float] = field(
        default_factory=lambda: [90, 2, 1],
        metadata={"help": "Weights of the three ways to type a syllable: zhong, zh, z."},
    )
    abbreviated_share: float = flag(
        0.1, "The fraction of the inputs in which every syllable is abbreviated. 0 if you give --py_style_weight."
    )
    phrases: list[str] | None = flag(None, "Your own readings, each like '单田芳=shan tian fang'.")
    eval_runs: int = flag(200, "How many held-out clauses and runs to type at the end, for P@1, P@5 and P@10.")

    demo: ClassVar[dict[str, object]] = {"max_steps": 600}
    follows_rules: ClassVar[bool] = False  # They count tokens, and here a row has one label.

    @classmethod
    def defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Rows are short and have one label each, so batches are larger and the nearest context counts most."""
        values = super().defaults(given)
        if "py_style_weight" in given:  # The keys then follow those weights alone.
            values["abbreviated_share"] = 0.0
        if given.get("model_name_or_path"):
            return values | {"max_length": 72, "per_device_train_batch_size": 32, "learning_rate": 5e-6}
        values["learning_rate"] = min(values["learning_rate"], 3e-3)
        length = {"tiny": 24, "small": 40}.get(values["model_size"], 72)
        return values | {
            "max_length": length,
            "per_device_train_batch_size": 256,
            "vocab_size": 8000,
            "max_eval_samples": 2048,
        }


def pypinyin_phrases() -> Iterable[str]:
    from pypinyin.phrases_dict import phrases_dict

    return phrases_dict


def bert_config(args: PinyinArguments) -> BertConfig:
    width, layers, heads = args.shape
    return BertConfig(
        hidden_size=width, num_hidden_layers=layers, num_attention_heads=heads, intermediate_size=4 * width
    )


def main() -> None:
    with Recipe(PinyinArguments, built_in=pypinyin_phrases) as recipe:
        args = recipe.args
        tokenizer = recipe.load_tokenizer(kind="wordpiece")
        phrases = dict(entry.partition("=")[::2] for entry in args.phrases or [])
        collator = DataCollatorForPinyin(tokenizer, pad_to_multiple_of=args.pad_to_multiple_of)
        model = recipe.load_model(PinyinInputModel, collator, lambda: bert_config(args))
        assert isinstance(model, PinyinInputModel)
        model.use_tokenizer(tokenizer, phrases)
        model.config.max_context = (args.max_length - 10) // 2  # Beside [CLS], [SEP] and a run of up to 8.

        def datasets(sources: Sequence[Iterable[str]]) -> list[PinyinInputDataset]:
            return [
                PinyinInputDataset(
                    source,
                    tokenizer,
                    args.py_style_weight,
                    abbreviated_share=args.abbreviated_share,
                    max_context=model.config.max_context,
                    phrases=phrases,
                )
                for source in sources
            ]

        train, held_out = map(datasets, recipe.load_texts(tokenizer))

        def finish() -> dict[str, float]:
            if args.process_index != 0:
                return {}
            PinyinNgramModel.from_datasets(train).save_pretrained(args.output_dir)
            saved = InputMethod.from_pretrained(args.output_dir, args.device)  # The one in training may be sharded.
            return evaluate_typing(saved, train, held_out, args.eval_runs)

        train_stream, held_out_stream = recipe.streams(train, held_out)
        recipe.train(model, collator, train_stream, held_out_stream, final_metrics=finish)


if __name__ == "__main__":
    main()
