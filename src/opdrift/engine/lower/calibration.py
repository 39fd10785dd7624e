"""The calibration data as edits of a prepared graph read it: again and again, each time from the first state."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from opdrift.engine.load.model import state_keeper

Arguments = tuple[Any, Any]
"""Those of one call of a module: the positional ones, and those by keyword."""


@dataclass(frozen=True)
class Calibration:
    calls: Iterable[Arguments]
    reset: Callable[[], None]
    """Gives the model's buffers the values that they had before any call."""
    sequence: bool
    """Whether each call starts from the buffers that the one before has left."""
    memo: dict[object, Any] = field(default_factory=dict)
    """What an edit has worked out from this data, for the next recipe of a search."""

    @staticmethod
    def of(prepared: fx.GraphModule, own: Collection[str], calls: Iterable[Arguments], sequence: bool) -> "Calibration":
        """`own` names the model's buffers. The others are the observers'."""
        buffers = {name: buffer for name, buffer in prepared.named_buffers() if name in own}
        return Calibration(calls, state_keeper(buffers), sequence)

    def __iter__(self) -> Iterator[Arguments]:
        for index, call in enumerate(self.calls):
            if not (index and self.sequence):
                self.reset()
            # A model may write into its inputs.
            yield torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, call)
