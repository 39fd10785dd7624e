"""Runs a .pte on NXP's simulator, through `nxp_executor_runner`."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from opdrift.backend import Device, DeviceFailed, Run, TensorSpec, children
from opdrift.backend.hints import Graph, Recording, Sample
from opdrift.backends.neutron import sdk

# One run is one step of the worker's time limit.
_SAMPLES_A_RUN = 8


class Nsys(Device):
    name = "NSYS"
    simulation = "the IR"
    between = "NXP's compiler, the simulated NPU, or the runner's CPU kernels"

    def load(self, recording: Recording, samples: Iterable[Sample]) -> None:
        self._recording, self._pending = recording, iter(samples)
        self._results: list[list[Any]] = []

    def run(self, index: int, sample: Sample, folder: Path) -> Run:
        """Starting the simulator is slow, so the next samples run with this one."""
        graph, pte = self._recording.lowered, self._recording.pte or b""
        if not self._results:
            # The runner carries state over from one sample to the next.
            batch = list(itertools.islice(self._pending, 1 if graph.state else _SAMPLES_A_RUN))
            try:
                self._results = _run(folder, pte, graph, batch)
            except (ValueError, OSError) as error:
                raise DeviceFailed(
                    f"Failed while running on NSYS: {error}", "The log is artifacts/worker.log."
                ) from None
        return Run(self._results.pop(0))


def _run(folder: Path, pte: bytes, graph: Graph, samples: Sequence[Sample]) -> list[list[Any]]:
    inputs, outputs = [_static(node.spec) for node in graph.inputs], list(map(_static, graph.output_specs))
    (folder / "model.pte").write_bytes(pte)
    # With --dataset in place of --inputs, the runner fails on a lone output of booleans or half floats.
    names, tools = [f"{index:04}" for index in range(len(samples))], sdk.tools()
    for name, sample in zip(names, samples, strict=True):
        (folder / "dataset" / name).mkdir(parents=True)
        for number, (value, spec) in enumerate(zip(sample, inputs, strict=True)):
            (folder / f"dataset/{name}/{number:02}.bin").write_bytes(spec.encode(value))
    data = ["--inputs", ",".join(f"dataset/{name}" for name in names)]
    command: list[str | Path] = [tools.runner, "--model", "model.pte", *data, "--output", "results"]
    command += ["--firmware", tools.firmware, "--nsys", tools.nsys, "--nsys_config", tools.config]
    if status := children.run(command, cwd=folder, stdout=None, stderr=None).returncode:
        raise ValueError(f"nxp_executor_runner failed: {children.cause_of_death(status)}")
    return [_results(folder / "results" / name, outputs) for name in names]


def _results(folder: Path, specs: Sequence[TensorSpec]) -> list[Any]:
    files = sorted(folder.glob("*.bin"))
    if len(files) < len(specs):
        raise ValueError(f"nxp_executor_runner wrote {len(files)} of the {len(specs)} outputs for {folder.name}")
    pairs = zip(files[len(files) - len(specs) :], specs, strict=True)  # mutated inputs come first
    try:
        return [spec.decode(file.read_bytes()) for file, spec in pairs]
    except ValueError as error:
        raise ValueError(f"nxp_executor_runner wrote an output of another size: {error}") from None


def _static(spec: TensorSpec | None) -> TensorSpec:
    if spec is None or spec.dynamic:
        raise ValueError("nxp_executor_runner takes and gives only tensors of fixed shapes; use neutron-ir")
    return spec
