"""The public names, signatures and flags. To add to them: python -m tests.test_public > tests/fixtures/public.txt

A line of that file may be extended by an optional argument, and must never go.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

from transformers import TrainingArguments

import hf_pretrain
from hf_pretrain.cli import build_parser

RECIPES = {"bart": "Bart", "causal_lm": "Causal", "mlm": "Mlm", "pinyin": "Pinyin", "t5": "T5"}
MEMBERS = {
    "DataCollatorForBartDenoising": "from_preset",
    "DenoisingCollator": "corrupt require_mask",
    "InputMethod": "from_pretrained candidates session add_phrase",
    "MetricLogger": "update add_meter log_every synchronize_between_processes",
    "PinyinInputModel": "from_bert from_tokenizer from_config use_tokenizer forward",
    "PinyinNgramModel": "from_datasets from_pretrained save_pretrained",
    "PretrainTrainer": "stopped_by",
    "Recipe": "sources validation_sources collator_options load_tokenizer load_model load_windows load_texts streams "
    "plan_run train evaluate start_loop log finish_loop",
    "ResumableLoop": "loss totals metrics interval every evaluate log stopped_by",
    "Sample": "key boundaries",
    "SampleStream": "seek passes",
    "SmoothedValue": "update median avg global_avg max value synchronize_between_processes",
    "TypingSession": "text keys candidates press backspace choose insert",
}


def signature(value):
    if not callable(value) or value is hf_pretrain.InputError:
        return ""
    parts = [part.replace(annotation=part.empty) for part in inspect.signature(value).parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parts)))


def own_flags(kind, base):
    return [field.name for field in dataclasses.fields(kind) if field.name not in base.__dataclass_fields__]


def public_lines():
    bases = {"PretrainArguments": TrainingArguments, "RecipeArguments": hf_pretrain.PretrainArguments}
    for name in hf_pretrain.__all__:
        value = getattr(hf_pretrain, name)
        yield from (
            (f"{name} --{flag}" for flag in own_flags(value, bases[name]))
            if name in bases
            else [name + signature(value)]
        )
        yield from (f"{name}.{member}{signature(getattr(value, member))}" for member in MEMBERS.get(name, "").split())
    for recipe, prefix in RECIPES.items():
        kind = getattr(importlib.import_module(f"hf_pretrain.recipes.{recipe}"), f"{prefix}Arguments")
        yield from (f"recipes/{recipe}.py --{flag}" for flag in own_flags(kind, hf_pretrain.RecipeArguments))
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        yield from (
            f"hf-pretrain {command} {' '.join(action.option_strings) or action.metavar}" for action in parser._actions
        )


def test_what_is_public_is_what_is_pinned():
    assert list(public_lines()) == (Path(__file__).parent / "fixtures/public.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_lines(), sep="\n")
