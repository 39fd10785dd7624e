"""Model bodies with a real fault of ExecuTorch 1.6, and a short way to state the finding expected."""

from importlib import metadata
from pathlib import Path

import pytest

RELEASE = ".".join(metadata.version("executorch").split(".")[:2])
TESTS = Path(__file__).parent
RELEASED = TESTS / "released/format-1"

HEALTHY = """
    x = self.mix(torch.relu(self.stem(x)))
    return x + torch.sigmoid(x)
"""

RESIZE = """
    x = self.stem(x)
    x = F.interpolate(x, scale_factor=0.8, mode="bilinear")  # FAULT
    return torch.tanh(self.mix(x))
"""

TWO_CLAMPS = """
    x = self.stem(x)  # FAULT
    x = torch.relu(F.hardtanh(x, 0.0, 0.5))  # FAULT
    return self.mix(x)
"""

JOINED_SCALES = """
    x = self.stem(x)
    pixels = torch.sigmoid(x) * 900
    odds = torch.sigmoid(self.mix(x))
    return torch.cat([pixels, odds], 1)  # FAULT
"""

RUNNING_SUM = {
    "forward": """
        self.seen.add_(self.stem(x))  # FAULT
        return self.seen * 3
    """,
    "init": 'self.register_buffer("seen", torch.full((1, 8, 9, 11), 7.0))',
}

# Its partial sums pass 65,504, which shows only on a core that adds up in fp16.
OVERFLOW = {
    "init": """
        self.lift, self.balance, self.head = nn.Linear(16, 64), nn.Linear(64, 8), nn.Linear(8, 4)
        self.lift.bias.data += 60
        self.lift.weight.data *= 20
        self.balance.weight.data[:, :32] += 50
        self.balance.weight.data[:, 32:] -= 50
    """,
    "forward": """
        x = self.lift(x).relu()
        x = self.balance(x)  # FAULT
        return self.head(x * 0.01)
    """,
    "inputs": "torch.randn(4, 16)",
}

# It is left to the CPU, and no .pte can hold an operator without an out variant.
NO_OUT_VARIANT = """
@torch.library.custom_op("library::no_out_variant", mutates_args=())
def no_out_variant(x: torch.Tensor) -> torch.Tensor:
    return x * 2
no_out_variant.register_fake(torch.empty_like)
"""


def marked(path):
    return {number for number, line in enumerate(path.read_text().splitlines(), 1) if "# FAULT" in line}


def blamed(report):
    """Each finding as its stage, lines and cause."""
    return [(finding.stage, {source.line for source in finding.source}, finding.cause) for finding in report.findings]


def extended(model, text):
    model.write_text(model.read_text() + text)
    return model


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
