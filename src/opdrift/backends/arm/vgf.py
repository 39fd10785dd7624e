"""VGF: Arm's scenario runner executes each partition through the Vulkan emulation layers, on lavapipe."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner

from opdrift.backend import BackendFailed, Dump, children
from opdrift.backend.hints import Partition, Runner, Site
from opdrift.backends.arm import flatbuffer, internals, vulkan
from opdrift.backends.arm.backend import HARDWARE, TosaBackend
from opdrift.backends.arm.interior import compiled
from opdrift.backends.arm.reference_model import from_memory_order, in_memory_order


class VgfBackend(TosaBackend):
    transparent = False
    deliverables = ()
    on_cortex_m = False
    entry = internals.VGF
    partitioner_class = VgfPartitioner
    quantizer_class = "VgfQuantizer"
    arithmetic = HARDWARE

    def compile_spec(self) -> Any:
        return VgfCompileSpec(self.specification)

    def compiled_further(self, tosa: bytes, partition: Partition) -> bytes:
        return internals.to_vgf(tosa)

    def partitioner_lines(self) -> str:
        imports = "from executorch.backends.arm.vgf import VgfCompileSpec, VgfPartitioner"
        return f"{imports}\npartitioner = VgfPartitioner(VgfCompileSpec({self.specification!r}))"

    def open(self, partition: Partition, watched: bool) -> Runner:
        taps = partition.interior.taps if watched and partition.interior else ()
        return _Emulation(partition, [tap.tensor for tap in taps]).run

    def artifacts(self, partition: Partition, sites: Mapping[str, Site] | None = None) -> Mapping[str, bytes]:
        return {**(super().artifacts(partition, sites) if partition.interior else {}), ".vgf": partition.blob}


class _Emulation:
    """Watched tensors become further outputs. Too many at once crash the layers, so a group that fails is halved."""

    def __init__(self, partition: Partition, tensors: Sequence[str]) -> None:
        self._partition = partition
        self._tosa = compiled(partition).tosa if tensors else b""
        self._own = flatbuffer.output_names(self._tosa) if tensors else list(map(str, range(len(partition.outputs))))
        self._groups = [tuple(name for name in dict.fromkeys(tensors) if name not in self._own)]
        self._graphs: dict[tuple[str, ...], bytes] = {(): partition.blob}

    def run(self, inputs: Sequence[Any]) -> Dump:
        specs = self._partition.inputs
        arrays = [in_memory_order(value, spec).numpy() for value, spec in zip(inputs, specs, strict=True)]
        tensors: dict[str, torch.Tensor] = {}
        pending, self._groups = self._groups, []
        while pending:
            group = pending.pop()
            try:
                tensors |= self._execute(group, arrays)
                self._groups.append(group)
            except RuntimeError as error:
                if not group:
                    raise
                print(f"Watching {len(group)} tensor(s) of partition {self._partition.index} failed: {error}")
                self._graphs.pop(group, None)
                # If the partition itself fails, that is the error, and halving would not end it.
                tensors = tensors or self._execute((), arrays)
                pending += [group[: len(group) // 2], group[len(group) // 2 :]] if len(group) > 1 else []
        self._groups = self._groups or [()]
        outputs = zip(self._own, self._partition.outputs, strict=True)
        return Dump([from_memory_order(tensors[name], spec) for name, spec in outputs], tensors)

    def _execute(self, group: tuple[str, ...], arrays: Sequence[Any]) -> dict[str, torch.Tensor]:
        names = [*self._own, *group]
        if group not in self._graphs:
            self._graphs[group] = internals.to_vgf(flatbuffer.with_outputs(self._tosa, names))
        return dict(zip(names, execute(self._graphs[group], arrays), strict=True))


def execute(graph: bytes, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Run a VGF once."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "graph.vgf").write_bytes(graph)
        _call("vgf_lib", "vgf_dump", ["-i", "graph.vgf", "-o", "scenario.json", "--scenario-template"], folder)
        scenario = json.loads((folder / "scenario.json").read_text())
        tensors = {entry["tensor"]["uid"]: entry["tensor"] for entry in scenario["resources"] if "tensor" in entry}
        for index, array in enumerate(inputs):
            tensor = tensors[f"input_{index}_ref"]
            tensor["src"] = f"input_{index}.npy"
            np.save(folder / tensor["src"], array.reshape(tensor["dims"]))
        outputs = [tensors[f"output_{index}_ref"] for index in range(sum("dst" in t for t in tensors.values()))]
        for index, tensor in enumerate(outputs):
            tensor["dst"] = f"output_{index}.npy"
        (folder / "scenario.json").write_text(json.dumps(scenario))
        flags = ["--scenario", str(folder / "scenario.json"), "--output", name, "--log-level", "error"]
        _call("scenario_runner", "scenario-runner", flags, folder)
        return [torch.from_numpy(np.load(folder / tensor["dst"])) for tensor in outputs]


def _call(package: str, program: str, flags: Sequence[str], folder: Path) -> None:
    command = [str(vulkan.program(package, program)), *flags]
    done = children.run(command, cwd=folder, env=vulkan.environment())
    if done.returncode:
        print(said := (done.stdout + done.stderr).strip())
        raise BackendFailed(
            f"{program}: {children.cause_of_death(done.returncode)}. {said.rpartition(chr(10))[2]}".strip()
        )
