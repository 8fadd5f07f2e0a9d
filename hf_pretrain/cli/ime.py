"""`hf-pretrain ime`."""

import argparse
import re

from transformers.utils import logging

from ..errors import InputError
from ..pinyin.input_method import InputMethod

_HELP = "Type pinyin, then a number (Enter takes 1). Other text is added as it is. /back, /clear, /quit."
_WIDE = str.maketrans(",.!?:;", "，。！？：；")


def run(args: argparse.Namespace) -> None:
    logging.disable_progress_bar()
    method = InputMethod.from_pretrained(args.model)
    print(_HELP)
    text = ""
    offered: list[str] = []
    while (typed := _ask(f"{text}> ")) not in ("/quit", None):
        choices, offered = offered, []
        if typed in ("/back", "/clear"):
            text = text[:-1] if typed == "/back" else ""
        elif choices and (not typed or typed.isdecimal()):
            if 1 <= int(typed or 1) <= len(choices):
                text += choices[int(typed or 1) - 1]
            else:
                print(f"Choose from 1 to {len(choices)}.")
                offered = choices
        elif re.fullmatch(r"[a-zü][a-zü:' ]*", typed, re.IGNORECASE):
            offered = _offer(method, typed, text, args.candidates)
        else:
            text += typed.translate(_WIDE) if len(typed) == 1 else typed
    print(f"\n{text}")


def _ask(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except EOFError:
        return None


def _offer(method: InputMethod, keys: str, context: str, count: int) -> list[str]:
    try:
        found = [text for text, _ in method.candidates(keys, prefix=context, k=count)]
    except InputError as error:
        print(error)
        return []
    print("  ".join(f"{number} {text}" for number, text in enumerate(found, 1)) or "Nothing fits those keys.")
    return found
