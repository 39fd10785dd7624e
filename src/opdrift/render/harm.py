"""Where a language model's divergence comes from, as the terminal and the page show it."""

import re
from collections.abc import Sequence

from opdrift.core import words
from opdrift.core.report import Harm, HarmedBy

HEADINGS = ("KL divergence", "part", "stored as")
_MOST_COLUMNS = 16


def key(found: Harm) -> str:
    return (
        "Each figure is the KL divergence from the float model with only that part quantized, simulated on "
        f"{words.counted(found.predictions, 'prediction')}. A ~ marks an estimate. "
        f"All parts together give {found.kl:.3g}."
    )


def stored(part: HarmedBy) -> str:
    groups = f" in groups of {part.group}" if part.group else ""
    return f"{part.bits} bits{groups}" + (f", {words.size(part.bytes)}" if part.bytes else "")


def rows(parts: Sequence[HarmedBy]) -> list[tuple[str, ...]]:
    ranked = sorted(parts, key=lambda part: -part.kl)
    return [(words.divergence(part), part.module or part.kind, stored(part)) for part in ranked]


def share(part: HarmedBy, among: Sequence[HarmedBy]) -> float:
    """Of the worst one's divergence."""
    return round(part.kl / (max(each.kl for each in among) or 1), 3)


def grid(found: Harm) -> tuple[list[str], dict[str, dict[str, tuple[HarmedBy, float]]]]:
    """The layers by numbered block, and by their name inside it. Each has a heat between 0 and 1."""
    layers, blocks = [part for part in found.parts if part.module], dict[str, dict[str, tuple[HarmedBy, float]]]()
    for part in layers:
        match = re.fullmatch(r"((?:.*?\.)??\d+)\.(.+)", part.module)
        block, name = (match[1], match[2]) if match else (part.module, "layer")
        blocks.setdefault(block, {})[name] = part, round(share(part, layers) ** 0.5, 2)
    return list(dict.fromkeys(name for cells in blocks.values() for name in cells))[:_MOST_COLUMNS], blocks
