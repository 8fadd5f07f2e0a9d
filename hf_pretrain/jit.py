"""Compile a loop with numba, and keep the machine code on disk."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def leaf(function: Function) -> Function:
    """A kernel that allocates nothing. It skips reference counting, which costs more than a short loop's work."""
    return kernel(function, _nrt=False)


def kernel(function: Function, **options: Any) -> Function:
    """Cache beside the source, or in the user's cache folder when the install is read-only.

    Never `parallel=True`: data loaders fork. numba does not notice that a kernel called from another file has
    changed, so delete the `*.nbi` files after editing one.
    """
    try:
        return cast(Function, numba.njit(cache=True, error_model="numpy", **options)(function))
    except RuntimeError:  # Neither place is writable: compile in every process.
        return cast(Function, numba.njit(error_model="numpy", **options)(function))
