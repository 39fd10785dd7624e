"""How a backend's tensor is rearranged into PyTorch's layout."""

from dataclasses import dataclass
from typing import Literal

import torch

Step = tuple[Literal["reshape", "permute"], tuple[int, ...]]


@dataclass(frozen=True)
class Layout:
    """Reshapes and permutations, applied in turn to a tensor of the given shape."""

    shape: tuple[int, ...]
    steps: tuple[Step, ...] = ()

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        for action, dims in self.steps:
            tensor = tensor.reshape(dims) if action == "reshape" else tensor.permute(dims)
        return tensor

    @property
    def result(self) -> tuple[int, ...]:
        shape = self.shape
        for action, dims in self.steps:
            shape = dims if action == "reshape" else tuple(shape[axis] for axis in dims)
        return shape

    def reshape(self, shape: tuple[int, ...]) -> "Layout":
        base = Layout(self.shape, self.steps[:-1]) if self.steps and self.steps[-1][0] == "reshape" else self
        return base if base.result == shape else Layout(self.shape, (*base.steps, ("reshape", shape)))

    def permute(self, dims: tuple[int, ...]) -> "Layout":
        steps, dims = self.steps, tuple(axis % len(dims) for axis in dims)
        if steps and steps[-1][0] == "permute":
            steps, dims = steps[:-1], tuple(steps[-1][1][axis] for axis in dims)
        return Layout(self.shape, steps if dims == tuple(range(len(dims))) else (*steps, ("permute", dims)))

    def then(self, other: "Layout") -> "Layout":
        layout = self
        for action, dims in other.steps:
            layout = layout.reshape(dims) if action == "reshape" else layout.permute(dims)
        return layout

    def inverse(self) -> "Layout":
        layout = Layout(self.result)
        for count in reversed(range(len(self.steps))):
            action, dims = self.steps[count]
            if action == "reshape":
                layout = layout.reshape(Layout(self.shape, self.steps[:count]).result)
            else:
                layout = layout.permute(tuple(dims.index(axis) for axis in range(len(dims))))
        return layout

    def keeps_order(self) -> bool:
        """Whether this is no more than a reshape."""
        if all(action == "reshape" for action, _ in self.steps):
            return True
        positions = torch.arange(torch.Size(self.shape).numel(), dtype=torch.int32)
        return torch.equal(self.apply(positions.reshape(self.shape)).flatten(), positions)
