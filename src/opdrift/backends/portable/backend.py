"""Lowers with no partitioner."""

from typing import Any

from executorch.exir import to_edge
from torch.export import ExportedProgram

from opdrift.backend import Backend, Script

SCRIPT = Script(
    imports="from executorch.exir import to_edge\nfrom executorch.runtime import Runtime",
    quantizer="",
    run="""\
loaded = Runtime.get().load_program(to_edge(program).to_executorch().buffer)
outputs = loaded.load_method("forward").execute(inputs)""",
)


class PortableBackend(Backend):
    runs_pte = True
    delegates = False

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        # This partitions nothing, and lets the recorder see the graph even if no .pte can be written.
        return to_edge(programs).to_backend({})

    def script(self) -> Script:
        return SCRIPT
