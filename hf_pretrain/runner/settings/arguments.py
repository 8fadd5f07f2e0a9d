"""The flags that all recipes share, and the defaults that come with each model size."""

import dataclasses
import json
import re
from typing import Any, ClassVar, Literal, NamedTuple

from ...errors import InputError
from ...text.reading.records import DocumentUnit, FileFormat
from ...training.arguments import PretrainArguments, flag


class Shape(NamedTuple):
    """`layers` is the depth of each half of an encoder-decoder. A model with one stack takes twice as many."""

    width: int
    layers: int
    heads: int


SHAPES = {
    "tiny": Shape(128, 2, 4),
    "small": Shape(256, 3, 4),
    "base": Shape(768, 6, 12),
    "large": Shape(1024, 12, 16),
    "125m": Shape(768, 6, 12),
    "350m": Shape(1024, 13, 16),
    "1b": Shape(2048, 10, 16),
    "3b": Shape(3072, 14, 24),
}

# A new run from fresh weights takes only the vocabulary, the context and the largest micro-batch from this table, and
# the other values from `rules.py`. The pinyin recipe takes them all, and so does a checkpoint that has no settings.
_SHORT_RUNS = {
    "optimizer": "muon",
    "muon_momentum": 0.85,
    "lr_scheduler_type": "warmup_stable_decay",
    "warmup_steps": 0.03,
    "decay_steps": 0.4,
    "min_lr_ratio": 0.05,
    "dropout": 0.0,
}
_BY_SIZE: dict[str, dict[str, Any]] = {
    "tiny": _SHORT_RUNS | {"learning_rate": 8e-3, "vocab_size": 4000, "max_length": 64, "micro_batch": 32},
    "small": _SHORT_RUNS | {"learning_rate": 4e-3, "vocab_size": 16000, "max_length": 128, "micro_batch": 16},
    "base": {"learning_rate": 6e-4, "dropout": 0.1, "vocab_size": 32000, "max_length": 512, "micro_batch": 16},
    "large": {"learning_rate": 4e-4, "dropout": 0.1, "vocab_size": 50000, "max_length": 512, "micro_batch": 8},
    "125m": {"learning_rate": 6e-4, "vocab_size": 32000, "max_length": 2048, "micro_batch": 8},
    "350m": {"learning_rate": 3e-4, "vocab_size": 32000, "max_length": 2048, "micro_batch": 8},
    "1b": {"learning_rate": 2e-4, "vocab_size": 32000, "max_length": 4096, "micro_batch": 2},
    "3b": {"learning_rate": 2e-4, "vocab_size": 50000, "max_length": 4096, "micro_batch": 1},
}
_LORA_LEARNING_RATE = 5e-4  # Ten times that of full training, as adapters usually need.
_FROM_WEIGHTS = {"learning_rate": 5e-5, "max_length": 512, "micro_batch": 8}
_LEAST = dict.fromkeys(["lora_r", "lora_alpha", "num_threads", "global_batch_size", "max_eval_samples"], 1)
_LEAST |= {"plan_tokens": 1, "extend_vocab": 0, "num_previews": 0}
_LEAST_CACHE = 10**6
_NEED_A_PASS = {
    "deduplicate": "Run `hf-pretrain prepare --deduplicate` once, and stream its corpus without the flag.",
    "add_unknown_characters": "Run `hf-pretrain prepare --add_unknown_characters` once, or leave the flag out.",
    "max_documents": "Set the run's length with --max_tokens, or leave --streaming out.",
}


@dataclasses.dataclass
class RecipeArguments(PretrainArguments):
    """`PretrainArguments`, and where the data, the tokenizer and the model come from.

        from dataclasses import dataclass

        @dataclass
        class MyArguments(RecipeArguments):
            mask_ratio: float = flag(0.3, "The fraction of the tokens to mask.")

        args = MyArguments("out", train_file=["corpus.jsonl"], mask_ratio=0.5)

    A recipe adds its own fields in a subclass, and `Recipe` makes each a flag. `docs/flags.md` lists the fields.
    """

    config: str | None = flag(None, "A TOML, YAML or JSON file of settings. Flags override it.")
    output_dir: str = flag("out", "The run's folder. If it has checkpoints, the run resumes.")
    branch_from: str | None = flag(None, "Start from this checkpoint's weights, optimizer and data position.")

    train_file: list[str] | None = flag(None, "Text files, globs, folders, prepared corpora, token files or URLs.")
    train_weights: list[float] | None = flag(None, "A sampling weight for each --train_file. By default its size.")
    temperature: float = flag(1.0, "Weights become weight ** (1 / temperature). Above 1 favours small corpora.")
    validation_file: list[str] | None = flag(None, "Evaluation data. By default some documents are held out.")
    validation_share: float = flag(0.02, "The fraction of the tokens to hold out, up to 2 million tokens.")
    max_eval_samples: int = flag(512, "The most rows to evaluate on, and examples of a task during the run.")
    dataset_name: str | None = flag(None, "A dataset on the Hub to train on.")
    dataset_config: str | None = flag(None, "The configuration of --dataset_name.")
    dataset_split: str = flag("train", "The split of --dataset_name.")
    dataset_revision: str | None = flag(None, "The branch, tag or commit of --dataset_name. A resume keeps the commit.")
    streaming: bool | None = flag(
        None, "Train while the data is read, with no full pass first. false scans even large token files."
    )
    cache_limit: str = flag("20GB", "The most disk space that streamed data takes in the cache.")
    max_documents: int | None = flag(None, "Read at most this many documents, from each weighted corpus.")
    text_column: str | list[str] = flag("text", "The field with the text. a.b is nested; several are joined.")
    encoding: str | None = flag(None, "The encoding of text files. By default detected for each file.")
    document_unit: DocumentUnit = flag("auto", "What one document of a .txt file is. auto looks at each file's start.")
    document_separator: list[str] | None = flag(None, "Marks in the text, such as </s>, at which documents end.")
    file_format: FileFormat = flag("auto", "Read every text file in this format, whatever it looks like.")
    deduplicate: bool = flag(False, "Keep only the first of documents that have exactly the same text.")
    delimiter: str | None = flag(None, "The delimiter of CSV files. By default detected from the header.")
    quoting: Literal["auto", "excel", "none"] = flag("auto", "CSV quotes enclose cells (excel), or are text (none).")
    skip_broken: bool = flag(False, "Skip records that cannot be read, and report their number.")
    dtype: str | None = flag(None, "The dtype of token files with no header: uint16, int32 or uint32.")

    model_name_or_path: str | None = flag(None, "Continue pre-training this model: a Hub id or a folder.")
    config_name: str | None = flag(None, "Use this model's architecture, with random weights.")
    model_size: Literal["tiny", "small", "base", "large", "125m", "350m", "1b", "3b"] = flag(
        "small", "Of a new model. On GPUs, by default what the run's tokens suit."
    )
    init: Literal["shaped", "normal"] = flag(
        "normal", "Initialise fresh weights by their role (shaped), or all with one normal distribution."
    )
    dropout: float | None = flag(None, "The dropout rate. By default by rule, or that of --model_name_or_path.")
    tokenizer_name: str | None = flag(None, "By default the model's tokenizer, or one trained on the text.")
    tokenizer_kind: Literal["auto", "bpe", "wordpiece"] = flag(
        "auto", "Of a tokenizer that is trained. auto: bpe, or wordpiece for Chinese unless the model is causal."
    )
    vocab_size: int = flag(16000, "The vocabulary size, if a tokenizer is trained.")
    add_unknown_characters: bool = flag(False, "Add the text's unknown characters to the tokenizer and the model.")
    extend_vocab: int = flag(0, "Add this many tokens, learnt from the training text.")
    attn_implementation: str | None = flag(None, "Such as sdpa, eager or flash_attention_2. By default the model's.")
    config_overrides: str | None = flag(None, "Change the model's config, such as hidden_size=512,use_cache=false.")
    trust_remote_code: bool = flag(False, "Allow a model, a tokenizer or a checkpoint to run code that it names.")
    use_peft: bool = flag(False, "Train LoRA adapters instead of all the weights. Needs the peft extra.")
    load_in_4bit: bool = flag(False, "With --use_peft: keep the frozen weights in 4 bits. Needs the qlora extra.")
    lora_r: int = flag(16, "The rank of the adapters.")
    lora_alpha: int = flag(32, "The adapters are scaled by lora_alpha / lora_r.")
    lora_dropout: float = flag(0.05, "The dropout rate of the adapters' inputs.")
    lora_target_modules: list[str] | None = flag(None, "The layers to adapt. By default all linear ones but the head.")
    max_length: int = flag(512, "Tokens in a row, special tokens included.")
    pad_to_multiple_of: int | None = flag(None, "Pad rows to a multiple of this. By default up to 64 on a GPU.")
    torch_compile: bool | None = flag(  # type: ignore[assignment]
        None, "Compile the model's blocks. By default on a GPU, in a run of 100 steps or more."
    )
    num_threads: int | None = flag(None, "CPU threads for each process. A single CPU process uses all cores.")

    global_batch_size: int | None = flag(None, "Rows in an optimizer step, on all devices. Sets the accumulation.")
    dry_run: bool = flag(False, "Check the settings and print the plan. Trains and writes nothing.")
    plan_gpus: str | None = flag(None, "With --dry_run: plan for these GPUs, such as 8xH100 or 4xA100-40GB.")
    plan_tokens: int | None = flag(None, "With --dry_run: the real corpus's tokens, such as 2T, if this is a sample.")

    stages: str | None = flag(None, "Other weights for parts of the run. Easiest in --config; here as JSON.")
    num_previews: int | None = flag(
        None, "Examples to show at each evaluation. By default 3, or none if a tracker could upload their text."
    )
    do_train: bool = flag(True, "false only evaluates, as --max_steps 0 does.")
    eval_strategy: str = flag("steps", "When to evaluate: steps, epoch or no (only at the end).")
    eval_steps: float | None = flag(0.2, "Steps between evaluations. Below 1, a fraction of the run.")
    logging_steps: float = flag(20, "Steps between log lines.")
    save_total_limit: int | None = flag(3, "How many checkpoints to keep.")
    disable_tqdm: bool | None = flag(True, "Print log lines instead of a progress bar.")

    demo: ClassVar[dict[str, object]] = {"max_steps": 300}
    """What a run with no data flags changes, so that it shows something within minutes."""

    follows_rules: ClassVar[bool] = True
    """Whether a new run from fresh weights derives its init, batch and optimizer from its shape and its length."""

    @classmethod
    def defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The defaults that depend on what the user gave."""
        no_data = not (given.get("train_file") or given.get("dataset_name"))
        named = given.get("model_name_or_path") or given.get("config_name")
        size = given.get("model_size", "base" if named else "tiny" if no_data else "small")
        values = dict(_FROM_WEIGHTS if given.get("model_name_or_path") else _BY_SIZE[size], model_size=size)
        values["per_device_train_batch_size"] = values.pop("micro_batch")
        if given.get("use_peft"):
            values["learning_rate"] = _LORA_LEARNING_RATE
        if named:
            values["dropout"] = None
        if no_data and not named:
            length_given = given.keys() & {"max_tokens", "num_train_epochs"}
            values |= {name: value for name, value in cls.demo.items() if name != "max_steps" or not length_given}
        if values.get("optimizer") == "muon" and ("optim" in given or given.get("optimizer") == "adamw"):
            values |= {"optimizer": "adamw", "learning_rate": values["learning_rate"] / 4}
        return values

    @property
    def shape(self) -> Shape:
        return SHAPES[self.model_size]

    @property
    def trains(self) -> bool:
        return self.do_train and self.max_steps != 0

    @property
    def unused_settings(self) -> set[str]:
        """Those that have no effect in this run. The log leaves them out."""
        unused = {
            "architecture model_size": self.model_name_or_path or self.config_name,
            "vocab_size": self.model_name_or_path or self.tokenizer_name,
            "init": self.model_name_or_path,
            "muon_momentum": self.optimizer != "muon",
            "decay_steps": self.lr_scheduler_type != "warmup_stable_decay",
        }
        return {name for names, applies in unused.items() if applies for name in names.split()}

    @property
    def cache_bytes(self) -> int:
        """0 if `cache_limit` is no size."""
        found = re.fullmatch(r"(\d*\.?\d+) ?([kmgt]?)(i?)b?", str(self.cache_limit).strip().lower())
        return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")) if found else 0

    @property
    def stage_list(self) -> list[object]:
        try:
            stages = json.loads(self.stages or "[]")
        except ValueError as error:
            raise InputError(f"--stages is not valid JSON ({error}). A --config file is easier.") from None
        return stages if isinstance(stages, list) else [stages]

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if getattr(self, name) is not None and getattr(self, name) < least:
                raise InputError(f"{name} is {getattr(self, name)}: give {least} or more.")
        for name in ("dropout", "lora_dropout"):
            if not 0 <= (getattr(self, name) or 0) < 1:
                raise InputError(f"{name} is {getattr(self, name)}: give a rate from 0 to below 1, such as 0.1.")
        if not 0 < self.validation_share < 1 and not (self.validation_share == 0 and self.validation_file):
            raise InputError(f"validation_share is {self.validation_share}: give a fraction between 0 and 1.")
        if self.dtype and ("float" in self.dtype or self.dtype in ("auto", "bf16", "fp16", "fp32", "half")):
            raise InputError(
                f"--dtype {self.dtype}: that flag is the type of the ids in token files. Weights are kept in fp32, and "
                "--bf16 or --fp16 makes training compute in 16 bits."
            )
        if (self.use_peft or self.extend_vocab) and not self.model_name_or_path:
            raise InputError("--use_peft and --extend_vocab adapt a trained model. Name it with --model_name_or_path.")
        for name in ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "load_in_4bit"):
            if getattr(self, name) != getattr(RecipeArguments, name) and not self.use_peft:
                raise InputError(f"--{name} has no effect without --use_peft. Add that, or leave it out.")
        if self.model_name_or_path and self.config_name:
            raise InputError("--model_name_or_path continues from weights, and --config_name starts anew. Keep one.")
        for name in ("plan_gpus", "plan_tokens"):
            if getattr(self, name) and not self.dry_run:
                raise InputError(f"--{name} only plans. Add --dry_run, or leave it out.")
        if self.cache_bytes < _LEAST_CACHE:
            raise InputError(f"--cache_limit is {self.cache_limit}: give a size of 1MB or more, such as 20GB.")
        for name, way in _NEED_A_PASS.items():
            if self.streaming and getattr(self, name):
                raise InputError(f"--{name} does not work with --streaming, which makes no pass in order. {way}")
        if self.branch_from and not self.trains:
            raise InputError("--branch_from trains. To evaluate a checkpoint, name it with --resume_from_checkpoint.")
        if self.dry_run and not self.trains:
            raise InputError("--dry_run plans training, and this command only evaluates. Leave one out.")
        super().__post_init__()
