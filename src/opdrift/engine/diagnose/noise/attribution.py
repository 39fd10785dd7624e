"""The noise that each scale group alone adds to the output.

Simulating each group would take a run for each. So the noise is first estimated for all groups at once: to first
order, a rounding error `e` in a tensor moves the output along a random direction by `gradient . e`, and the mean square
of that is the noise. Simulation then checks the estimate, and replaces it where it is wrong.
"""

import math
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opdrift.core.thresholds import CLEARLY_BETTER_DB
from opdrift.engine.diagnose.noise import cost
from opdrift.engine.diagnose.noise.quant_sim import FloatReference, JudgedPart, QuantSim, power, rounds_anew
from opdrift.engine.diagnose.simulation import Simulation
from opdrift.engine.graph.ir import OBSERVER, Node

# With 32 directions an estimate is good to about 1 dB. A large model gets as few as 8, and 2 dB.
_DIRECTIONS, _FEWEST_DIRECTIONS, _MACS_FOR_DIRECTIONS = 32, 8, 1e11
_MOST_RUNS, _MOST_RUNS_WITHOUT_GRADIENTS = 24, 200


@dataclass
class Attribution:
    noise: dict[int, float]
    """By group, as a share of the signal's power."""
    simulated: set[int] = field(default_factory=set)


class _Perturbed(Simulation):
    """Runs in float, and adds each group's rounding error times a zero, whose gradient is wanted."""

    def __init__(self, sim: QuantSim) -> None:
        super().__init__(sim.graph, sim.scales)
        self.zeros = {index: torch.zeros((), requires_grad=True) for index in sim.scales}
        self._rounding = {m.name for members in sim.members.values() for m in members if rounds_anew(sim.graph, m)}

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node.target == OBSERVER and node.name not in self._rounding:
            return args[0]
        if node.target == OBSERVER:
            error = (super().call(node, args, kwargs) - args[0]).nan_to_num_(0, 0, 0)
        with torch.enable_grad():
            return (
                args[0] + self.zeros[args[1]] * error if node.target == OBSERVER else super().call(node, args, kwargs)
            )


def attributed(sim: QuantSim, float_reference: FloatReference, simulate: int, negligible_db: float) -> Attribution:
    """The `simulate` worst groups are run one by one. Noise that leaves `negligible_db` is not looked into."""
    try:
        noise = {} if sim.graph.aliased else _estimated(sim, float_reference)
    except (RuntimeError, NotImplementedError):  # an operator without a derivative
        traceback.print_exc()
        noise = {}
    found = Attribution({index: noise.get(index, 0.0) for index in sim.scales})
    runs = _MOST_RUNS if any(noise.values()) else _MOST_RUNS_WITHOUT_GRADIENTS

    def measured(indices: Sequence[int]) -> float:
        return power(float_reference.score(sim.outputs(sim.only(indices))).mean_db)

    worst = sorted(filter(found.noise.get, found.noise), key=found.noise.__getitem__, reverse=True)[:simulate]
    for index in sorted(worst, reverse=True):
        found.noise[index] = measured([index])
        found.simulated.add(index)
    # A gradient misses what a mask, a step or an argmax does. Halve any set that does more harm than was estimated.
    pending = [[index for index in found.noise if index not in found.simulated]]
    while pending and (indices := pending.pop(0)):
        noise_of_all, estimate, runs = measured(indices), sum(map(found.noise.__getitem__, indices)), runs - 1
        if len(indices) == 1:
            found.noise[indices[0]] = noise_of_all
            found.simulated.add(indices[0])
        elif noise_of_all > max(estimate / power(CLEARLY_BETTER_DB), power(negligible_db)):
            if runs >= len(pending) + 2:
                pending += indices[: len(indices) // 2], indices[len(indices) // 2 :]
            else:
                found.noise |= {n: found.noise[n] + (noise_of_all - estimate) / len(indices) for n in indices}
    return found


def _estimated(sim: QuantSim, float_reference: FloatReference) -> dict[int, float]:
    macs = sum(cost.macs(node, sim.graph) for node in sim.graph.calls)
    directions = int(max(_FEWEST_DIRECTIONS, min(_DIRECTIONS, _MACS_FOR_DIRECTIONS / max(macs, 1))))
    samples = sorted({each.sample for each in float_reference.judged})[: directions // 2]
    generator, squares = torch.Generator().manual_seed(0), list[torch.Tensor]()
    for sample in samples if sim.scales else ():
        sim.on_run()
        run = _Perturbed(sim)
        outputs = run.outputs(run.run(sim.samples[sample], wanted=()))
        judged = [
            each for each in float_reference.judged if each.sample == sample and outputs[each.output].requires_grad
        ]
        for _ in range(directions // len(samples)) if judged else ():
            along = [_direction(each, outputs[each.output].detach(), generator) for each in judged]
            ends, zeros = [outputs[each.output] for each in judged], list(run.zeros.values())
            slopes = torch.autograd.grad(ends, zeros, along, retain_graph=True, materialize_grads=True)
            squares.append(torch.stack(slopes).double().square())
    means = torch.stack(squares).mean(0).tolist() if squares else []
    return {index: mean for index, mean in zip(sim.scales, means, strict=False) if math.isfinite(mean)}


def _direction(judged: JudgedPart, output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Random signs on the part, of a size that makes the noise relative to the part's signal."""
    signal = float(output[judged.part.mask].double().nan_to_num(0, 0, 0).square().sum())
    signs = torch.randint(2, output.shape, generator=generator) * 2 - 1
    return (signs * judged.part.mask * math.sqrt(power(judged.allowance_db) / signal if signal else 0)).to(output.dtype)
