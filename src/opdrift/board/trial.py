"""What the command and the worker tell each other about a comparison. Nothing here imports torch."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from opdrift.board.interface import Built, Exchange
from opdrift.board.output_files import Places
from opdrift.checking import Job
from opdrift.report import Report

INPUT_LIST = "input_list.txt"
INPUTS = "inputs"
PYTORCH = "pytorch"
HOST = "host"


@dataclass(frozen=True)
class Reference:
    """What PyTorch made of the samples. The tensors are in the scratch folder."""

    report: Report
    exchange: Exchange
    samples: int
    """0 if the model is in training mode."""
    method: str = "forward"
    """The model's method that was run."""


@dataclass(frozen=True)
class Trial:
    job: Job
    scratch: Path
    exchange: Exchange
    samples: int
    method: str
    program: Path
    """The method's exported program."""
    built: Built | None = None
    places: tuple[Places, ...] = ()
    """The board's outputs. Without them, those of this machine's runtime are judged."""
    ran: bool = False
    """Whether opdrift fed the board itself."""
    simulation: str | None = None
    """What gave the target's outputs in the staged bundle, if it has them."""
    on_host: bool = False
    """Whether the scratch folder has this machine's outputs of the .pte."""
    own_pte: bool = False
    """Whether the .pte is the one that the check built."""

    @property
    def prefix(self) -> str:
        """What the names of the method's files begin with, in the bundle of a check."""
        return "" if self.method == "forward" else f"{quote(self.method, safe='')}-"


def tensors_file(scratch: Path, side: str, index: int) -> Path:
    return scratch / f"{side}-{index}.pt"
