"""`hf-pretrain ime`."""

import argparse
import re
import sys

from transformers.utils import logging

from ..errors import InputError
from ..ime.input_method import InputMethod
from ..ime.lattice import MAX_KEYS
from ..ime.literals import written
from ..ime.session import TypingSession
from ..text.characters import is_han

_HELP = (
    "Type pinyin, then a number (Enter takes 1, and 0 keeps the letters). Other text is added as it is. "
    "/more, /back, /clear, /quit."
)
_PINYIN = re.compile("[a-zü][a-zü:' ]*", re.IGNORECASE)
# Letters mixed with digits and punctuation. A dot inside a word means a URL or a file name.
_MIXED = re.compile(r"""(?=.*[a-z])(?!.*\.[a-z])[a-zü0-9' ,.?!:;"()]+""", re.IGNORECASE)


def run(args: argparse.Namespace) -> None:
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # A plain BERT lacks our key embeddings, as expected.
    options = {name: getattr(args, name) for name in ("rescorer", "script", "typos", "shuangpin", "user_dictionary")}
    fuzzy = args.fuzzy_pairs.split(",") if args.fuzzy_pairs else args.fuzzy
    method = InputMethod.from_pretrained(args.model, fuzzy=fuzzy, **options)
    if sys.stdin.isatty() and sys.stdout.isatty():
        from .ime_terminal import Terminal

        print(Terminal(method.session(), min(args.candidates, 9)).run())
    else:
        print(f"\n{_by_line(method, args.candidates)}")


def _by_line(method: InputMethod, count: int) -> str:
    """For a pipe: each line is keys, a choice or a command."""
    print(_HELP)
    session, shown = method.session(), count
    while (typed := _ask(f"{session.text}> ")) != "/quit":
        shown = shown + count if typed == "/more" else shown if typed.isdecimal() else count
        try:
            if typed == "/clear":
                session = method.session()
            elif typed != "/more":
                _handle_line(session, typed, shown)
        except InputError as error:
            print(error)
        if session.keys:
            _offer(session, shown)
    _leave_keys(session)
    return session.text


def _handle_line(session: TypingSession, typed: str, shown: int) -> None:
    if session.keys and (not typed or typed.isdecimal()):
        number, most = int(typed[:9] or 1), min(shown, len(session.candidates))
        if number > most:
            raise InputError(f"Choose from 1 to {most}.")
        session.choose(number - 1) if number else session.insert()
        return
    _leave_keys(session)
    if typed == "/back":
        session.backspace()
    elif _PINYIN.fullmatch(typed):
        session.press(re.sub("(?<=[nlNL])[uU]:", "v", typed))
    elif _MIXED.fullmatch(typed) and len(typed) <= MAX_KEYS:
        session.press(typed)
        if not any(map(is_han, session.candidates[0].text)):
            session.insert()
    else:
        session.insert(written(typed, session.text) if len(typed) == 1 else typed)


def _leave_keys(session: TypingSession) -> None:
    """When nothing is chosen, plain pinyin is dropped, and other text is kept."""
    session.insert("" if _PINYIN.fullmatch(session.keys) else None)


def _ask(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except EOFError:
        return "/quit"


def _offer(session: TypingSession, count: int) -> None:
    offered = session.candidates[:count]
    if all(text.isascii() for text, _ in offered):
        print("Nothing fits those keys as pinyin.")
    print("  ".join(f"{number} {text}" for number, (text, _) in enumerate(offered, 1)))
