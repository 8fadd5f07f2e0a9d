"""The `hf-pretrain` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

import argparse
import glob
import importlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn, get_args

from .. import __version__
from ..errors import InputError, printable
from ..remote.keys import refuse_keys
from ..text.display import EscapingFormatter, tolerate_any_console
from ..text.reading.records import DocumentUnit, FileFormat, Quoting

OBJECTIVES = ("bart", "span", "ul2", "mlm", "causal", "pinyin")
_FILES = "Text files, folders or globs, here or at a URL."


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    _split_inputs_from_columns(args)
    tolerate_any_console()
    logger = logging.getLogger("hf_pretrain")
    handler, level = logging.StreamHandler(sys.stderr), logger.level
    handler.setFormatter(EscapingFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        if args.command not in ("generate", "preview"):  # Their text may quote any URL, and they write no file.
            refuse_keys(vars(args))
        importlib.import_module(f".{args.command}", __name__).run(args)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-pretrain", description="Tools around pre-training. To train, launch a recipe.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str, inputs: str | None = None) -> Callable[..., object]:
        """Returns the function that adds a flag. A command that reads text describes its `inputs`."""
        own = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        if inputs:
            _add_text_flags(own, inputs)
        return own.add_argument

    add = command("prepare", "Turn text into a memory-mapped corpus.", _FILES)
    add("--tokenizer", "--tokenizer_name", required=True, metavar="NAME", help="A Hub id or a folder.")
    add("--output", "--output_dir", required=True, metavar="DIR", help="The corpus's folder, or its URL.")
    add("--shard", metavar="I/N", help="Make part I of N, counting from 0. The parts open as one corpus.")
    add("--num_workers", type=_positive, help="The number of processes. By default one per core.")
    add("--deduplicate", action="store_true", help="Keep only the first of identical documents.")
    add("--overwrite", action="store_true", help="Replace a corpus that was made from something else.")
    add("--add_unknown_characters", action="store_true", help="Add the characters that the tokenizer lacks.")

    add = command("tokenizer", "Train a byte BPE, or a character-level Chinese WordPiece.", _FILES)
    add("--output", "--output_dir", required=True, metavar="DIR", help="The tokenizer's folder.")
    add(
        "--kind",
        choices=("auto", "bpe", "wordpiece"),
        default="auto",
        help="auto: wordpiece for Chinese, unless --causal.",
    )
    add("--vocab_size", type=_positive, default=32000, help="The maximum number of tokens.")
    add("--sentinels", action="store_true", help="Include the tokens that T5 and UL2 need.")
    add("--causal", action="store_true", help="For a causal model: lossless, with chat tokens and a chat template.")

    add = command("inspect", "Report on a corpus or token file: counts, duplicates, garbled text, lengths.")
    add("paths", nargs="+", metavar="PATH")
    add("--tokenizer", "--tokenizer_name", metavar="NAME", help="A Hub id or a folder.")
    add("--dtype", help="The dtype of bare token files: uint16, int32 or uint32.")
    add("--samples", type=int, default=3, help="How many documents to show.")
    add("--verify", action="store_true", help="Read every byte: check the digests, and report on all.")

    add = command("preview", "Show the inputs and labels that an objective makes of a text.", "A text, or text files.")
    add("--tokenizer", "--tokenizer_name", metavar="NAME", help="A Hub id or a folder.")
    add("--objective", choices=(*OBJECTIVES, "all"), default="bart")
    add(
        "--preset",
        choices=("paper", "fairseq", "mbart", "fengshen"),
        default="paper",
        help="The noise, for --objective bart.",
    )
    add("--max_length", type=_positive, default=128, help="The longest row, special tokens included.")
    add("--samples", type=int, default=3, help="How many documents to show.")
    add("--seed", type=int, default=0)

    add = command("report", "Draw and compare runs, finished or not.")
    add("runs", nargs="+", metavar="RUN", help="A run's output_dir.")
    add("--by", choices=("step", "tokens", "time"), default="step", help="The x axis.")
    add("--output", default="report.png", metavar="FILE", help="A .png, .svg or .pdf.")

    add = command("export", "Make a stock model, or a GGUF file, from a checkpoint. From several, make their mean.")
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="A run's output_dir or remote_dir, or a checkpoint of any back end.",
    )
    add("--output", "--output_dir", required=True, metavar="DIR", help="A new folder. For GGUF, also NAME.gguf.")
    add("--format", choices=("safetensors", "gguf"), default="safetensors", help="gguf is for llama.cpp.")
    dtypes = ("float32", "bfloat16", "float16", "fp32", "bf16", "fp16")
    add("--dtype", choices=dtypes, help="The weights' type. By default that of the run's final model.")
    add("--model_name_or_path", metavar="MODEL", help="The model that the run began from, if it has moved.")
    add("--trust_remote_code", action="store_true", help="Allow the model's own code to run.")

    add = command("push", "Publish a model with its card. The token comes from HF_TOKEN or `hf auth login`.")
    add("folder", metavar="DIR", help="A finished run, or one of its checkpoints.")
    add("repo", metavar="REPO", help="owner/name")
    private = {"dest": "hub_private_repo", "default": None}
    add("--public", action="store_false", help="Make the repo public. By default a new one is private.", **private)
    add("--hub_private_repo", "--private", action="store_true", help="Refuse a repo that is public.", **private)
    add("--hub_revision", help="The branch to push to.")
    add("--hub_timeout", type=float, default=600, help="The time limit in seconds. One second per megabyte is added.")

    add = command("generate", "Try a trained model: continue a text, or fill its masks.")
    add("model", metavar="MODEL", help="A run's folder, a checkpoint or a Hub id.")
    add("text", metavar="TEXT", help="A prompt, a text with [MASK] in it, or pinyin.")
    add("--max_new_tokens", type=_positive, default=64, help="Generate at most this many tokens.")
    add("--temperature", type=float, default=0, help="Above 0, sample. By default take the best token.")
    add("--seed", type=int, default=0, help="The seed of the sampling.")
    add("--trust_remote_code", action="store_true", help="Allow the model's repo to run its own code.")

    add = command("ime", "Type pinyin, and choose from numbered candidates.")
    add("model", metavar="MODEL", help="A pinyin model, or a Chinese BERT.")
    add("--candidates", type=_positive, default=9, help="How many candidates to show.")
    add("--rescorer", metavar="MODEL", help="A Chinese BERT or a causal model, to rank MODEL's words.")
    scripts = ("context", "simplified", "traditional")
    add("--script", choices=scripts, default="context", help="context: that of the text so far.")
    add("--fuzzy", action="store_true", help="Treat the usual pairs of sounds alike, such as z and zh.")
    add("--fuzzy_pairs", metavar="PAIRS", help="Only these pairs, as in z/zh,in/ing.")
    add("--typos", action="store_true", help="Allow swapped and neighbouring keys.")
    add("--shuangpin", metavar="LAYOUT", help="xiaohe, ziranma, microsoft, sogou, abc or ziguang.")
    add("--user_dictionary", metavar="FILE", help="Your own phrases. What you choose is added to it.")

    command("env", "Print what a bug report needs.")
    return parser


def _add_text_flags(parser: argparse.ArgumentParser, inputs: str) -> None:
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=inputs)
    add = parser.add_argument_group("reading text").add_argument
    add("--dataset_name", help="A dataset on the Hub, which is streamed.")
    add("--dataset_config", help="The dataset's configuration.")
    add("--dataset_split", default="train", help="The dataset's split.")
    add("--dataset_revision", help="The dataset's branch, tag or commit.")
    add("--hub_token", help="For a private dataset. By default HF_TOKEN, or that of `hf auth login`.")
    add("--max_documents", type=_positive, help="Read at most this many documents.")
    add(
        "--text_column",
        nargs="+",
        default=["text"],
        metavar="NAME",
        help="The text. a.b is nested; several are joined.",
    )
    add("--encoding", help="The files' encoding. By default detected for each file.")
    add("--document_unit", choices=get_args(DocumentUnit), default="auto", help="What one document of a .txt file is.")
    add("--document_separator", nargs="+", metavar="MARK", help="Marks, such as </s>, at which documents end.")
    add("--file_format", choices=get_args(FileFormat), default="auto", help="Read every file in this format.")
    add("--delimiter", help="The delimiter of CSV files. By default detected from the header.")
    add("--quoting", choices=get_args(Quoting), default="auto", help="Quotes enclose CSV cells (excel), or are text.")
    add("--skip_broken", action="store_true", help="Count and leave out records that cannot be read.")


def _split_inputs_from_columns(args: argparse.Namespace) -> None:
    """In `--text_column body a.jsonl`, the last word is an input."""
    if hasattr(args, "text_column") and not args.inputs:
        words = args.text_column
        paths = (
            at for at, word in enumerate(words) if at and ("://" in word or os.path.exists(word) or glob.glob(word))
        )
        first = next(paths, len(words) if args.dataset_name else 1)
        args.text_column, args.inputs = words[:first], words[first:]


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0")
    return int(word)
