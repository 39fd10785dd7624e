"""Runs a .pte on NXP's simulator, through `nxp_executor_runner`."""

import itertools
import math
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from opdrift.backends.neutron import sdk
from opdrift.gathering import layout
from opdrift.graph.ir import Graph, Ref, TensorSpec
from opdrift.inputs.samples import Sample
from opdrift.recording.data import Recording
from opdrift.worker.isolation import cause_of_death

# One run is one step of the worker's time limit.
_SAMPLES_A_RUN = 8


def run(recording: Recording, samples: Iterable[Sample]) -> Iterator[list[Any]]:
    assert recording.pte is not None
    graph, pending = recording.lowered, iter(samples)
    # The runner carries state over from one sample to the next.
    while batch := list(itertools.islice(pending, 1 if graph.state else _SAMPLES_A_RUN)):
        with tempfile.TemporaryDirectory() as temporary:
            results = _run(Path(temporary), recording.pte, graph, batch)
        yield from results


def _run(folder: Path, pte: bytes, graph: Graph, samples: Sequence[Sample]) -> list[list[Any]]:
    inputs = [_static(node.spec) for node in graph.inputs]
    outputs = [_static(graph.nodes[out.name].spec if isinstance(out, Ref) else None) for out in graph.outputs]
    (folder / "model.pte").write_bytes(pte)
    for index, sample in enumerate(samples):
        for name, value, spec in zip(layout.input_files(index, len(inputs)), sample, inputs, strict=True):
            (folder / "dataset" / name).parent.mkdir(parents=True, exist_ok=True)
            value.permute(spec.dim_order).contiguous().numpy().tofile(folder / "dataset" / name)
    names, tools = [layout.sample_name(index, len(inputs)) for index in range(len(samples))], sdk.tools()
    data = ["--dataset", "dataset"] if len(inputs) == 1 else ["--inputs", ",".join(f"dataset/{n}" for n in names)]
    command: list[str | Path] = [tools.runner, "--model", "model.pte", *data, "--output", "results"]
    command += ["--firmware", tools.firmware, "--nsys", tools.nsys, "--nsys_config", tools.config]
    if status := subprocess.run(command, cwd=folder, check=False).returncode:
        raise RuntimeError(f"nxp_executor_runner failed: {cause_of_death(status)}")
    return [_results(folder / "results" / name, outputs) for name in names]


def _results(folder: Path, specs: Sequence[TensorSpec]) -> list[Any]:
    files = sorted(folder.glob("*.bin"))
    if len(files) < len(specs):
        raise RuntimeError(f"nxp_executor_runner wrote {len(files)} of the {len(specs)} outputs for {folder.name}")
    tensors = []
    for file, spec in zip(files[len(files) - len(specs) :], specs, strict=True):  # mutated inputs come first
        raw, size = bytearray(file.read_bytes()), math.prod(spec.shape) * spec.dtype.itemsize
        if len(raw) != size:
            raise RuntimeError(f"nxp_executor_runner wrote {len(raw)} bytes for an output of {size}")
        flat = torch.frombuffer(raw, dtype=spec.dtype) if raw else torch.empty(0, dtype=spec.dtype)
        stored = flat.reshape([spec.shape[axis] for axis in spec.dim_order])
        tensors.append(stored.permute([spec.dim_order.index(axis) for axis in range(len(spec.shape))]))
    return tensors


def _static(spec: TensorSpec | None) -> TensorSpec:
    if spec is None or spec.dynamic:
        raise RuntimeError("nxp_executor_runner takes and gives only tensors of fixed shapes; use neutron-ir")
    return spec
