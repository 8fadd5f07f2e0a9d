"""The model card."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import ModelCardData
from tokenizers import Tokenizer

from ..errors import printable
from ..interfaces import HasNoiseSettings, Json
from ..metrics.curves import corpus_names, draw
from ..metrics.history import read_history
from ..metrics.results import pooled_results, positions_table, regressions, results_before, results_table, tasks_table
from ..storage import atomic, read_json, write_json
from .header import license_in_words, valid_header
from .signature import LOCAL_NAME, is_edited, signed

if TYPE_CHECKING:
    from transformers import TrainingArguments

    from ..checkpointing.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_OBJECTIVES = {
    "DataCollatorForBartDenoising": "BART denoising: rebuilding a text from its masked, shuffled sentences",
    "DataCollatorForSpanCorruption": "T5 span corruption: the model writes out the spans that sentinels hide",
    "DataCollatorForUL2": "UL2's mixture of denoisers: the model writes out the spans that sentinels hide",
    "DataCollatorForWholeWordMLM": "whole-word masked language modelling",
    "DataCollatorForCausalLM": "next-token prediction",
    "DataCollatorForPinyin": "pinyin input: the model picks characters from typed keys and the text around the cursor",
}
TRAINING_SETTINGS = (
    "optimizer learning_rate lr_scheduler_type warmup_steps weight_decay max_grad_norm mixed_precision seed".split()
)
_SHOWN_TOKENS = 60
_BEFORE = '"Before" is the starting model as it was published, with its own tokenizer, on the same text.'
_NO_BEFORE = 'There is no "before": the starting model could not be scored in the same way.'
_DICTIONARY_TERMS = """\
`ngrams.safetensors` and the model's table of readings are derived from dictionaries that have their own terms:

| Source | Terms |
|---|---|
| CC-CEDICT, published by MDBG | CC BY-SA: give credit, and share derived data under the same licence |
| Phrases from zdic.net, by way of pypinyin-dict | We know of no open licence from the source |
| The Unihan database, by way of pypinyin | The Unicode licence |
| jieba's words, and the packages pypinyin and pypinyin-dict | MIT |
| OpenCC's tables | Apache-2.0 |"""

_LOAD = f"""from transformers import {{auto}}, AutoTokenizer

{LOCAL_NAME}
tokenizer = AutoTokenizer.from_pretrained(model_id)
model = {{auto}}.from_pretrained(model_id)
inputs = tokenizer({{text}}, return_tensors="pt", return_token_type_ids=False{{options}})
"""
_GENERATE = "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=16)[0]))"
_FILL = "print(tokenizer.decode(model(**inputs).logits[0].argmax(-1)))"
_TYPE = f"""from hf_pretrain import InputMethod

{LOCAL_NAME}
print(InputMethod.from_pretrained(model_id).candidates("nihao"))"""


def write_card(
    saved: "Checkpoint",
    args: "TrainingArguments | None" = None,
    collator: object = None,
    data: Sequence[str] = (),
    results: Mapping[str, float] | None = None,
    remarks: Sequence[str] = (),
) -> None:
    """Write `eval_results.json`, `loss.png` and `README.md` beside the `saved` model. An edited card is kept.

    `remarks` come first. `data` has no paths. `results` are by default those of the last evaluation.
    """
    folder, position = saved.path, saved.position
    config, history = read_json(folder / "config.json"), read_history(folder)
    results = results or next((line for line in reversed(history) if "eval_loss" in line), {})
    if results := {name: value for name, value in results.items() if name.startswith("eval_")}:
        write_json(folder / "eval_results.json", results)
    has_curves = any("loss" in line or "eval_loss" in line for line in history)
    if has_curves:
        draw({"run": history}, folder / "loss.png")
    if (folder / "README.md").exists() and is_edited((folder / "README.md").read_bytes()):
        logger.warning("Keeping %s, which may be your own work. Delete it to get a current card.", folder / "README.md")
        return

    architecture = (config.get("architectures") or [config["model_type"]])[0]
    task, usage = _usage(architecture, config, folder)
    if "auto_map" in config:
        usage = usage.replace("from_pretrained(model_id)", "from_pretrained(model_id, trust_remote_code=True)")
    origin, before = saved.metadata.origin, results_before(saved.metadata.baseline, history, results)
    inherited = origin.header if origin else {}
    declared = valid_header(inherited)
    header = ModelCardData(library_name="transformers", pipeline_tag=task, tags=["hf_pretrain"], **declared)
    lines = ["---", header.to_yaml(), "---", "", f"# {_literal(architecture)}", ""]
    objective = _OBJECTIVES.get(type(collator).__name__)
    lines += [f"Pre-trained with hf_pretrain{f' on {objective}' if objective else ''}.", ""]
    for remark in [*remarks, *regressions(before, results)]:
        lines += [f"**{_literal(remark)}**", ""]
    lines += ["## Usage", "", "```python", usage, "```", ""]

    facts = {
        "Data": ", ".join([*data[:20], *[f"and {len(data) - 20} more"] * (len(data) > 20)]),
        "Started from": origin and origin.name,
        "Branched from": "{run}, at step {step:,}".format(**parent) if (parent := saved.metadata.parent) else None,
        "Context extended from": saved.metadata.short_length and f"{saved.metadata.short_length:,} tokens",
        "Added tokens": _added_tokens(folder, range(*origin.added_ids)) if origin and origin.added_ids else None,
        "Steps": saved.step or None,
        "Tokens seen": position and position.tokens,
        "Samples per step": position and position.global_batch,
    }
    settings = {name: getattr(args, name, None) for name in TRAINING_SETTINGS}
    if getattr(args, "use_peft", False):
        settings |= {name: getattr(args, name) for name in ("lora_r", "lora_alpha", "lora_dropout", "load_in_4bit")}
    settings |= collator.settings() if isinstance(collator, HasNoiseSettings) else {}
    scores = {name.removeprefix("eval_"): value for name, value in pooled_results(results).items()}
    lines += _table("Training", facts) + _stages(position.mixture["history"] if position else [])
    lines += _table("Results on held-out text", scores)
    if corpus_names(results):
        lines += _markdown(results_table(before, results))
        lines += [_BEFORE if before else _NO_BEFORE, ""] if origin and origin.name else []
    if rows := positions_table(results):
        lines += ["## Loss by position", "", *_markdown(rows)]
    if rows := tasks_table(before, results):
        lines += ["## Benchmarks", "", "Scored by lm-eval, with standard errors.", "", *_markdown(rows)]
    overlap = saved.metadata.corpora.get("overlap", {})
    shares = {name: "unknown" if share is None else f"{share:.1%}" for name, share in overlap.items()}
    searched = "a sample of the training data" if "eras" in saved.metadata.corpora else "the training data"
    lines += _table(f"Evaluation text that also occurs in {searched}", shares)
    unknown = {name: f"{share:.1%}" for name, share in saved.metadata.corpora.get("unknown", {}).items() if share}
    lines += _table("Tokens that the tokenizer cannot spell, which are neither trained on nor scored", unknown)
    if has_curves:
        lines += ["![Loss and accuracy during training](loss.png)", ""]
    lines += _table("Settings", settings) + _terms(inherited, architecture)
    card = "\n".join(lines)
    with atomic(folder / "README.md") as draft:  # Half a card would be taken for the user's.
        draft.write_text(signed(card), encoding="utf-8")


def _usage(architecture: str, config: Json, folder: Path) -> tuple[str | None, str]:
    if architecture == "PinyinInputModel":
        return None, _TYPE
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")) if (folder / "tokenizer.json").exists() else None
    is_chinese = tokenizer is not None and all(_is_one_token(tokenizer, character) for character in "今天气很")
    before, after = ("今天天气很", "。") if is_chinese else ("The weather is ", " today.")
    masked = f'f"{before}{{tokenizer.mask_token}}{after}"'
    if architecture.endswith("ForMaskedLM"):
        return "fill-mask", _LOAD.format(auto="AutoModelForMaskedLM", text=masked, options="") + _FILL
    if config.get("is_encoder_decoder"):
        text = f'"{before}<extra_id_0>{after}"' if "t5" in config["model_type"] else masked
        return None, _LOAD.format(auto="AutoModelForSeq2SeqLM", text=text, options="") + _GENERATE
    auto = "AutoModelForMultimodalLM" if "text_config" in config else "AutoModelForCausalLM"
    # A start token belongs in a prompt. An end token, which BERT's template adds too, does not.
    options = ", add_special_tokens=False" if _ends_texts(tokenizer) else ""
    load = _LOAD.format(auto=auto, text=f'"{before.strip()}"', options=options)
    return "text-generation", load + _GENERATE


def _is_one_token(tokenizer: Tokenizer, text: str) -> bool:
    return text in (tokenizer.decode([index]) for index in tokenizer.encode(text).ids)


def _ends_texts(tokenizer: Tokenizer | None) -> bool:
    if tokenizer is None:
        return True
    marks = tokenizer.encode("a").special_tokens_mask
    return bool(marks and marks[-1])


def _table(title: str, values: Json) -> list[str]:
    rows = [f"| {_literal(name)} | {_literal(value)} |" for name, value in values.items() if value not in (None, "")]
    return [f"## {title}", "", "| | |", "|---|---|", *rows, ""] if rows else []


def _added_tokens(folder: Path, ids: range) -> str:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = (tokenizer.decode([index], skip_special_tokens=False).strip() for index in ids)
    shown = list(itertools.islice((text for text in texts if text and "\ufffd" not in text), _SHOWN_TOKENS))
    return f"{len(ids):,}, from id {ids.start:,} on{', such as' if len(shown) < len(ids) else ':'} {'  '.join(shown)}"


def _terms(inherited: Json, architecture: str) -> list[str]:
    licence = license_in_words(inherited)
    parts = [f"The starting model's licence is {_literal(licence)}. Its terms apply to this model too."] * bool(licence)
    parts += ["No licence was found for the starting model. Check its terms."] * bool(inherited and not licence)
    parts += [_DICTIONARY_TERMS] * (architecture == "PinyinInputModel")
    return ["## Licence", "", "\n\n".join(parts), ""] if parts else []


def _stages(history: list[Json]) -> list[str]:
    names = list(dict.fromkeys(name for stage in history for name in stage["shares"]))
    if len(history) < 2 and len(names) < 2:
        return []
    rows = [[f"{stage['step']:,}", *(f"{stage['shares'].get(name, 0):.0%}" for name in names)] for stage in history]
    return ["## Stages" if len(history) > 1 else "## Mixture", "", *_markdown([["From step", *names], *rows])]


def _markdown(rows: list[list[str]]) -> list[str]:
    header, *body = ("| " + " | ".join(map(_literal, row)) + " |" for row in rows)
    return [header, "|---" * len(rows[0]) + "|", *body, ""]


def _literal(value: object) -> str:
    """A value that Markdown and HTML will show as it is, whatever the user put in it."""
    value = getattr(value, "value", value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
    text = printable(str(value)).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~$!@:]|(?<![^\W_])_|_(?![^\W_])", lambda found: "\\" + found.group(), text)
