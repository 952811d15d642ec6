"""The calls of `configure` or `patch` that are in force, as layers: the newest value of a setting wins.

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


class Overrides:
    """One stack of layers. It reports each change."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._layers: dict[_Layer, None] = {}  # Oldest first.
        # By this thread or task, innermost last.
        self._entered: ContextVar[tuple[_Layer, ...]] = ContextVar("entered", default=())

    def add(self, values: dict[str, Any]) -> "Handle":
        """Puts `values` in force at once, and until the end of the handle's block if that is entered."""
        blocks, handle = self._open_blocks(), Handle(self)
        handle.layer = _Layer(values, weakref.ref(handle), blocks[-1] if blocks else None)
        self._drop_hidden()
        self._layers[handle.layer] = None
        self._changed()
        return handle

    def enter(self, layer: _Layer) -> None:
        layer.block = layer
        self._entered.set((*self._open_blocks(), layer))

    def leave(self, ended: _Layer) -> None:
        for layer in list(self._layers):
            if ended in (layer, layer.block):
                self._layers.pop(layer, None)
        self._changed()

    def merged(self) -> dict[str, Any]:
        return {name: value for layer in list(self._layers) for name, value in layer.values.items()}

    def clear(self) -> None:
        self._layers.clear()
        self._changed()

    def _open_blocks(self) -> list[_Layer]:
        return [layer for layer in self._entered.get() if layer in self._layers]

    def _drop_hidden(self) -> None:
        """Statements in a loop must not pile up. One is hidden for good by a later one with the same names and end."""
        seen = set()
        for layer in reversed(list(self._layers)):
            if layer.handle() is None:
                kind = layer.block, frozenset(layer.values)
                if kind in seen:
                    self._layers.pop(layer, None)
                seen.add(kind)


class Handle:
    """What a call returns, for a `with` statement."""

    layer: _Layer

    def __init__(self, overrides: Overrides) -> None:
        self._overrides = overrides

    def __enter__(self) -> Self:
        self._overrides.enter(self.layer)
        return self

    def __exit__(self, *_: object) -> None:
        self._overrides.leave(self.layer)
