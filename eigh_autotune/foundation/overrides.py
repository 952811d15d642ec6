"""The calls of `configure` that are in force, as layers: the newest value of a setting wins.

A block takes away its own layer rather than putting back what it found, so blocks may end in any order. There is no
lock for a fork or a signal handler to meet: each step is one operation on a dictionary.
"""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self


@dataclass(eq=False)
class _Layer:
    values: dict[str, Any]
    handle: "weakref.ref[Handle]"  # Once this is dead, the call is known to have been a plain statement.
    block: "_Layer | None"  # The one that it ends with: itself if it was entered, or else the one around it.


_layers: dict[_Layer, None] = {}  # Oldest first.
_entered: ContextVar[tuple[_Layer, ...]] = ContextVar("entered", default=())  # By this thread or task, innermost last.


class Handle:
    """Puts `values` in force at once, and until the end of its block if it is entered. Reports each change."""

    def __init__(self, values: dict[str, Any], changed: Callable[[], None]) -> None:
        blocks = _open_blocks()
        self._layer, self._changed = _Layer(values, weakref.ref(self), blocks[-1] if blocks else None), changed
        _drop_hidden()
        _layers[self._layer] = None
        changed()

    def __enter__(self) -> Self:
        self._layer.block = self._layer
        _entered.set((*_open_blocks(), self._layer))
        return self

    def __exit__(self, *_: object) -> None:
        for layer in list(_layers):
            if self._layer in (layer, layer.block):
                _layers.pop(layer, None)
        self._changed()


def merged() -> dict[str, Any]:
    return {name: value for layer in list(_layers) for name, value in layer.values.items()}


def clear() -> None:
    _layers.clear()


def _open_blocks() -> list[_Layer]:
    return [layer for layer in _entered.get() if layer in _layers]


def _drop_hidden() -> None:
    """Statements in a loop must not pile up. One is hidden for good by a later one with the same names and end."""
    seen = set()
    for layer in reversed(list(_layers)):
        if layer.handle() is None:
            kind = layer.block, frozenset(layer.values)
            if kind in seen:
                _layers.pop(layer, None)
            seen.add(kind)
