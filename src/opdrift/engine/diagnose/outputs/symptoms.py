"""Experiments that explain a wrong output. Each gives a cause only if that accounts for the other samples too."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opdrift.core.thresholds import FEWEST_VALUES
from opdrift.engine.diagnose.outputs.misreading import misread
from opdrift.engine.diagnose.outputs.wrong_output import Explanation, Observed, WrongOutput
from opdrift.engine.execute import encoding
from opdrift.engine.graph import metrics
from opdrift.engine.graph.ir import arranged, as_bytes

# Each is compared with every other sample.
_MOST_TRACED = 16
_POISON_WORDS = (0xDEADBEEF, 0xBAADF00D, 0xCAFEBABE, 0xFEEEFEEE, 0x7FC0DEAD)

_FRESH = "the same inputs if each call starts from the initial state"


def explain(wrong: WrongOutput) -> Explanation | None:
    experiments = (_never_written, _swapped, misread, _other_inputs, _constant, _written_in_part, _other_sample)
    return next(filter(None, (experiment(wrong) for experiment in experiments)), None)


def _never_written(wrong: WrongOutput) -> Explanation | None:
    number, buffer = wrong.number, next(wrong.each()).buffers[wrong.number]
    if not len(buffer.data):
        return Explanation("never-written", f"Output {number} is an empty file.")
    fill = _fill(buffer.data)
    # Zeros, and one byte in a tensor of bytes, can also have been computed.
    wide = len(buffer.data) > wrong.expected(next(wrong.each())).numel() and buffer.data.any()
    if fill and wide and all(_fill(seen.buffers[number].data) == fill for seen in wrong.each()):
        return Explanation("never-written", f"Output {number} holds only the fill pattern {fill}: nothing wrote to it.")
    for index, port in enumerate(wrong.exchange.inputs):

        def holds_input(seen: Observed) -> bool:
            given = encoding.memory(encoding.fed(seen.inputs[index], port, "A sample"), port)  # noqa: B023
            held = seen.buffers[number].data[: len(given)]
            return len(held) >= FEWEST_VALUES and not _fill(held) and torch.equal(held, given[: len(held)])

        if port.shape is not None and all(map(holds_input, wrong.each())):
            evidence = ("An output that is planned in an input's memory looks like this until it is computed.",)
            return Explanation("never-written", f"Output {number} holds the very bytes of input {index}.", evidence)
    return None


def _fill(data: torch.Tensor) -> str | None:
    if len(data) and (data == data[0]).all():
        return f"0x{int(data[0]):02X}"
    if len(data) and len(data) % 4 == 0 and (data.view(-1, 4) == data[:4]).all():
        word = int.from_bytes(bytes(data[:4].tolist()), "little")
        return f"0x{word:08X}" if word in _POISON_WORDS else None
    return None


def _written_in_part(wrong: WrongOutput) -> Explanation | None:
    port, seen = wrong.exchange.outputs[wrong.number], next(wrong.each())
    data, count = seen.buffers[wrong.number].data, wrong.expected(seen).numel()
    if wrong.read(seen) is None or len(port.dim_order) != wrong.expected(seen).dim():
        return None
    rows = data.view(count, -1)
    changes = (rows != rows[-1]).any(1).nonzero()
    end = int(changes[-1]) + 1 if len(changes) else 0
    rest = data[end * rows.shape[1] :]
    if min(end, count - end) < FEWEST_VALUES or not (fill := _fill(rest)):
        return None

    def heads(seen: Observed) -> tuple[Any, Any]:
        actual = wrong.read(seen)
        if actual is None or _fill(seen.buffers[wrong.number].data[end * rows.shape[1] :]) != fill:
            return None, None
        first, second = (side.permute(port.dim_order).reshape(-1)[:end] for side in (wrong.expected(seen), actual))
        return first, second

    if not (quality := wrong.confirmed(heads)):
        return None
    summary = f"Output {wrong.number} ends after {end:,} of its {count:,} values; the rest is {fill} throughout."
    return Explanation("never-written", summary, (f"The values before that, against PyTorch: {quality}.",))


def _constant(wrong: WrongOutput) -> Explanation | None:
    first = next(wrong.each())
    data, actual = first.buffers[wrong.number].data, wrong.read(first)
    if actual is None or not all(torch.equal(seen.buffers[wrong.number].data, data) for seen in wrong.each()):
        return None
    values = as_bytes(actual).view(actual.numel(), -1)
    expected = wrong.expected(first)
    if (values == values[0]).all() and (expected != expected.flatten()[0]).any():
        zeros = ("Every byte is zero, so it may also never have been written.",) * (not data.any())
        value = actual.flatten()[0].item()
        return Explanation("constant", f"Output {wrong.number} is {value:g} everywhere, unlike PyTorch's.", zeros)
    if any(metrics.sqnr(expected, wrong.expected(seen)) < wrong.limit for seen in wrong.each()):
        summary = f"Output {wrong.number} is the same for all {wrong.samples} samples, unlike PyTorch's."
        return Explanation("constant", summary, ("Check that each sample reaches the model, and that it is run anew.",))
    return None


def _swapped(wrong: WrongOutput) -> Explanation | None:
    for other in wrong.exchange.written:
        if other == wrong.number or not (quality := wrong.mended(partial(wrong.read, source=other))):
            continue
        theirs = replace(wrong, number=other)
        if theirs.mended(theirs.read):  # two outputs that are alike
            continue
        evidence = (f"Read from there, output {wrong.number} against PyTorch: {quality}.",)
        if theirs.mended(partial(theirs.read, source=wrong.number)):
            return Explanation("swapped", f"Outputs {wrong.number} and {other} are swapped.", evidence, other)
        return Explanation("swapped", f"Output {wrong.number} arrives in the place of output {other}.", evidence)
    return None


def _other_sample(wrong: WrongOutput) -> Explanation | None:
    """Files in another order, or a buffer that is read before the run has ended."""
    moved = {}
    for index in dict.fromkeys((wrong.worst, *range(min(wrong.samples, _MOST_TRACED)))):
        seen = wrong.observe(index)
        actual = wrong.read(seen)
        if actual is None or actual.numel() < FEWEST_VALUES:
            return None
        if wrong.matches(wrong.expected(seen), actual):
            continue
        nearest = sorted(range(wrong.samples), key=lambda other: abs(other - index))
        found = (other for other in nearest if wrong.matches(wrong.expected(wrong.observe(other)), actual))
        if (source := next(found, None)) is not None:
            moved[index] = source
        elif index:  # a buffer that lags has nothing to show for the first sample
            return None
    if not moved:
        return None
    pairs = ", ".join(f"{index} has that of {source}" for index, source in sorted(moved.items())[:4])
    evidence = (f"Sample {pairs}{', ...' * (len(moved) > 4)}.",)
    return Explanation("swapped", f"Output {wrong.number} holds the results of other samples.", evidence)


def _other_inputs(wrong: WrongOutput) -> Explanation | None:
    changes: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        # Each of these runs is from fresh state, so that alone must be ruled out first.
        **({_FRESH: torch.clone} if wrong.exchange.stateful else {}),
        "inputs of all ones, which executor_runner uses when it is given none": torch.ones_like,
        "inputs of all zeros": torch.zeros_like,
        "the inputs' contiguous bytes read as channels-last": _read_as_channels_last,
        "the inputs' channels-last bytes read as contiguous": _read_as_contiguous,
    }
    for name, change in changes.items():

        def pair(seen: Observed) -> tuple[Any, Any]:
            actual = wrong.read(seen)
            # A constant is told as one: many models give zeros for zeros.
            if actual is None or _fill(as_bytes(actual)):
                return None, None
            outputs = wrong.rerun([change(v) if isinstance(v, torch.Tensor) else v for v in seen.inputs])  # noqa: B023
            return outputs and outputs[wrong.number], actual

        if wrong.samples * wrong.expected(next(wrong.each())).numel() < FEWEST_VALUES:
            return None
        if quality := wrong.confirmed(pair):
            summary = f"Output {wrong.number} is what the model gives for {name}."
            return Explanation(
                "state" if name == _FRESH else "wrong-input", summary, (f"Against PyTorch on such inputs: {quality}.",)
            )
    return None


def _read_as_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return arranged(tensor.reshape(-1), tensor.shape, (0, 2, 3, 1)) if tensor.dim() == 4 else tensor


def _read_as_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(0, 2, 3, 1).reshape(tensor.shape) if tensor.dim() == 4 else tensor
