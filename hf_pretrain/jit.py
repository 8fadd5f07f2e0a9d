"""Compile a loop with numba, and keep the machine code on disk."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Cache beside the source, or in the user's cache folder when the install is read-only.

    Never `parallel=True`: data loaders fork. numba does not notice that a kernel called from another file has
    changed, so delete the `*.nbi` files after editing one.
    """
    try:
        return cast(Function, numba.njit(cache=True, error_model="numpy")(function))
    except RuntimeError:  # Neither place is writable: compile in every process.
        return cast(Function, numba.njit(error_model="numpy")(function))
