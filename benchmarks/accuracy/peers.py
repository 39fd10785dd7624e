"""ExecuTorch's own debuggers, on the same faulty programs. Each needs a lowering of its own, for the ETRecord."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import torch
from executorch.devtools import Inspector
from executorch.devtools.etrecord import parse_etrecord
from executorch.devtools.inspector.numerical_comparator import comparator_class_for_metric
from executorch.runtime import Runtime

from opdrift.engine.graph.ir import Sample
from opdrift.engine.hooks import hooked
from opdrift.engine.lower import lowering
from opdrift.engine.protocol import Backend
from opdrift.engine.record import provenance
from opdrift.engine.record.data import Recording

from .results import Row
from .subject import relinked

_TO_EXECUTORCH = "executorch.exir:EdgeProgramManager.to_executorch"
_BUFFER_BYTES = 16 << 20


class Peer(ABC):
    name: ClassVar[str]
    entry: ClassVar[str]
    """The function that has to be asked for an ETRecord."""

    def __init__(self, module: torch.nn.Module, backend: Backend, calibration: Sequence[Sample], folder: Path) -> None:
        managers = []

        def emit(original: Any, *args: Any, **kwargs: Any) -> Any:
            managers.append(original(*args, **kwargs))
            return managers[-1]

        with (
            hooked(self.entry, lambda original, *args, **kwargs: original(*args, **kwargs, generate_etrecord=True)),
            hooked(_TO_EXECUTORCH, emit),
        ):
            program = torch.export.export(module, calibration[0])
            self._healthy = lowering.lower({"forward": (program, calibration)}, backend)["forward"]
        record = managers[-1].get_etrecord()
        self._edge = (record.graph_map or {}).get("edge_after_transform/forward", record.edge_dialect_program)
        self._origins: dict[int, set[str]] = {}
        for node in self._edge.graph.nodes:
            self._origins.setdefault(node.meta.get("debug_handle"), set()).update(provenance.origin(node))
        record.save(path := str(folder / "etrecord.bin"))
        self._record = parse_etrecord(path)
        self._files = str(folder / "etdump.etdp"), str(folder / "buffer.bin")

    def table(self, recording: Recording, sample: Sample) -> tuple[Row, ...]:
        program = self._program(recording)
        loaded = Runtime.get().load_program(program, enable_etdump=True, debug_buffer_size=_BUFFER_BYTES)
        loaded.load_method("forward").execute([tensor.clone() for tensor in sample])
        loaded.write_etdump_result_to_file(*self._files)
        self._record.update_representative_inputs(sample)
        errors: dict[tuple[int, ...], dict[str, float]] = {}
        for measure, sign, gaps in self._gaps(sample):
            for handles, gap in zip(gaps["runtime_debug_handle"], gaps["gap"], strict=True):
                errors.setdefault(handles, {})[measure] = max(_finite(sign * float(value)) for value in gap)
        rows = [Row(self._computing(handles), measured) for handles, measured in errors.items()]
        order = list(self._healthy.sites)
        return tuple(sorted((row for row in rows if row.operators), key=lambda row: order.index(row.operators[-1])))

    def _computing(self, handles: Sequence[int]) -> tuple[str, ...]:
        ids = set().union(*(self._origins.get(handle, ()) for handle in handles))
        return tuple(name for name, site in self._healthy.sites.items() if name in ids and site.computing)

    @abstractmethod
    def _program(self, recording: Recording) -> bytes:
        """The .pte that this debugger runs, with the recording's fault."""

    @abstractmethod
    def _gaps(self, sample: Sample) -> Iterator[tuple[str, int, Any]]:
        """Each of its measures, the sign that makes larger worse, and its table."""


class NumericGap(Peer):
    name = "`calculate_numeric_gap`"
    entry = "opdrift.backends.xnnpack.backend:to_edge_transform_and_lower"

    def _program(self, recording: Recording) -> bytes:
        return recording.pte

    def _gaps(self, sample: Sample) -> Iterator[tuple[str, int, Any]]:
        inspector = Inspector(etdump_path=self._files[0], debug_buffer_path=self._files[1], etrecord=self._record)
        for measure, sign in (("MSE", 1), ("SNR", -1)):
            yield measure, sign, inspector.calculate_numeric_gap(_lenient(measure))


def _lenient(measure: str) -> Any:
    """For a delegate with several outputs, the Inspector pairs tensors of different shapes, and would raise."""

    class Lenient(comparator_class_for_metric(measure)):
        def element_compare(self, a: Any, b: Any) -> float:
            return super().element_compare(a, b) if a.shape == b.shape else math.nan

    return Lenient()


class QnnDebugger(Peer):
    name = "`QNNIntermediateDebugger`"
    entry = "executorch.backends.qualcomm.utils.utils:to_edge_transform_and_lower_to_qnn"

    def __init__(self, module: torch.nn.Module, backend: Backend, calibration: Sequence[Sample], folder: Path) -> None:
        if "pydot" not in sys.modules and find_spec("pydot") is None:
            sys.modules["pydot"] = ModuleType("pydot")  # imported to draw a picture, which is not asked for
        dumping = type("Dumping", (type(backend),), {"dumps": True})
        super().__init__(module, dumping(backend.recipe), calibration, folder)

    def _program(self, recording: Recording) -> bytes:
        (own,), (edited,) = self._healthy.partitions, recording.partitions
        return relinked(self._healthy.pte, own.blob, edited.interior.detail.blob, None)

    def _gaps(self, sample: Sample) -> Iterator[tuple[str, int, Any]]:
        from executorch.backends.qualcomm.debugger import qcom_numerical_comparator_sample as comparators
        from executorch.backends.qualcomm.debugger.qnn_intermediate_debugger import QNNIntermediateDebugger

        debugger = QNNIntermediateDebugger(sample)
        debugger.set_edge_ep(self._edge)
        debugger.set_etrecord_file_path(self._record)
        debugger.setup_inspector(*self._files)
        for measure, sign in (("MSE", 1), ("CosineSimilarity", -1), ("SQNR", -1)):
            # This is the table that `generate_results` draws.
            comparator = debugger.create_comparator(getattr(comparators, f"Qcom{measure}Comparator"))
            gaps = debugger.inspector.calculate_numeric_gap(comparator, reference_graph=debugger.reference_graph_name)
            yield measure, sign, gaps


def _finite(value: float) -> float:
    """Equal tensors have an infinite SNR. What has no figure counts as equal."""
    return -300.0 if math.isnan(value) else min(max(value, -300.0), 1e30)


PEERS: dict[str, type[Peer]] = {"xnnpack": NumericGap, "qnn": QnnDebugger}
