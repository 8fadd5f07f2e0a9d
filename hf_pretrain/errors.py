"""The one exception for a user's mistake."""

import contextlib
import sys
from collections.abc import Iterator


class InputError(ValueError):
    """A file, flag or argument cannot be used. The message says what is wrong and how to fix it.

        try:
            TokenCorpus("no-such-folder/")
        except InputError as error:
            print(error)

    It is a `ValueError`. The recipes and `hf-pretrain` print its message and exit with status 2.
    """


def check_ratios(**ratios: float) -> None:
    for name, value in ratios.items():
        if not 0 <= value <= 1:
            raise InputError(f"{name} is {value}, but it is a share: give a value from 0 to 1, such as 0.3 for 30%.")


def first_line(error: BaseException) -> str:
    """Of another library's error, for a message of one line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Turn an `InputError` into one line on stderr and exit status 2."""
    try:
        yield
    except InputError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
