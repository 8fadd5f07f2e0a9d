"""Copy ranges out of many memory-mapped arrays in one compiled loop."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from ...jit import kernel
from ..formats.arrays import DiskArray


class Gather:
    """The loop goes by the arrays' addresses. It keeps no file mapped: an address is cleared when its map is freed."""

    def __init__(self, arrays: Sequence[DiskArray]) -> None:
        self._arrays, self._addresses = arrays, np.zeros(len(arrays), np.intp)
        self._like = np.empty(0, arrays[0].dtype if arrays else np.int64)
        self._watched: dict[tuple[int, int], weakref.ref[np.ndarray]] = {}

    def __reduce__(self) -> tuple[type["Gather"], tuple[Sequence[DiskArray]]]:
        return Gather, (self._arrays,)

    def __call__(self, pieces: np.ndarray, size: int) -> np.ndarray:
        """Pieces are (array number, first item in the array, length, first item in the output)."""
        out = np.empty(size, np.int64)
        for number, first, length, at in _copy(self._addresses, self._like, pieces, out).tolist():
            values = self._arrays[number].values
            out[at : at + length] = values[first : first + length]
            if isinstance(values, np.ndarray) and values.dtype == self._like.dtype:
                self._note_address(number, values)
        return out

    def _note_address(self, number: int, values: np.ndarray) -> None:
        addresses, watched, key = self._addresses, self._watched, (number, id(values))  # Two threads may map a file.

        def forget(_: object) -> None:
            addresses[number] = 0
            watched.pop(key, None)

        watched[key] = weakref.ref(values, forget)
        addresses[number] = values.ctypes.data


@intrinsic
def _pointer(_: Any, address: numba.types.Integer) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), generate


@kernel
def _copy(addresses: np.ndarray, like: np.ndarray, pieces: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Returns the pieces that it left, since their arrays have no address. Holding the GIL keeps the others mapped."""
    is_left = np.zeros(len(pieces), np.bool_)
    for piece, (number, first, length, at) in enumerate(pieces):
        if not addresses[number]:
            is_left[piece] = True
            continue
        source = numba.carray(_pointer(addresses[number] + first * like.itemsize), length, like.dtype)
        target = out[at : at + length]
        for i in range(length):
            target[i] = source[i]
    return pieces[is_left]
