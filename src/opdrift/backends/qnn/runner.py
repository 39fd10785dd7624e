"""The files and command lines of ExecuTorch's `qnn_executor_runner`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from opdrift.backend import BadInput, Graph, Sample, TensorSpec
from opdrift.backends.qnn import etdump, sdk

NAME = "qnn_executor_runner"
SCRIPT = "run.sh"
LOG = "runner.log"
DUMPS = "dumps"
BACKEND_LIBRARY = "libqnn_executorch_backend.so"
# The runner's --debug_buffer_size is a 32-bit integer.
_LARGEST_BUFFER = 2**31 - 1
_MISMATCH = ("mismatch", "not supported", "incompatible", "newer")

_SCRIPT = """\
#!/bin/sh
# Dumps the tensors of each sample into {dumps}/. `sh {script} N` runs sample N alone.
# Copy model.pte, inputs/ and this script into one folder on the device, and beside them:
#   from your Android build of ExecuTorch: {name}, {library}
#   from the QNN SDK, version {version} or newer:
{libraries}
cd "$(dirname "$0")" || exit 1
export LD_LIBRARY_PATH="$PWD${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" ADSP_LIBRARY_PATH="$PWD"
[ -x {name} ] || chmod +x {name} || exit 1
failed=0
for sample in ${{1:-$(seq 0 {last})}}; do
  out={dumps}/sample-$sample
  rm -rf "$out" && mkdir -p "$out/outputs" || exit 1
  ./{name} --model_path model.pte --input_list_path "inputs/list_$sample.txt" \\
    --output_folder_path "$out/outputs" --etdump_path "$out/{etdump}" \\
    --dump_intermediate_outputs --debug_output_path "$out/{buffer}" --debug_buffer_size {size} \\
    >"$out/{log}" 2>&1 || {{ echo "Sample $sample failed. See $out/{log}." >&2; failed=1; }}
done
exit $failed
"""


def sdk_libraries(arch: int) -> list[str]:
    """What a device with this version of the HTP needs, by path in the SDK."""
    android = ["libQnnHtp.so", "libQnnSystem.so", "libQnnHtpPrepare.so", f"libQnnHtpV{arch}Stub.so"]
    skeleton = f"lib/hexagon-v{arch}/unsigned/libQnnHtpV{arch}Skel.so"
    return [*(f"lib/aarch64-android/{name}" for name in android), skeleton]


def write(folder: Path, pte: bytes, graph: Graph, samples: Iterable[Sample], buffer_size: int, arch: int) -> int:
    if buffer_size > _LARGEST_BUFFER:
        raise BadInput(
            f"One run of this model dumps {buffer_size:,} bytes, and {NAME} takes at most {_LARGEST_BUFFER:,}. "
            "Use smaller inputs, or a part of the model."
        )
    (folder / "model.pte").write_bytes(pte)
    (folder / "inputs").mkdir()
    count = 0
    for index, sample in enumerate(samples):
        names = [_input_file(index, number) for number in range(len(sample))]
        for name, spec, value in zip(names, _specs(graph), sample, strict=True):
            if tuple(value.shape) != spec.shape:
                raise BadInput(
                    f"Sample {index} has the shape {list(value.shape)}, and {NAME} is run with the model's "
                    f"largest, {list(spec.shape)}. Give samples of that shape."
                )
            (folder / name).write_bytes(spec.encode(value))
        (folder / f"inputs/list_{index}.txt").write_text(" ".join(names) + "\n")
        count += 1
    script = _SCRIPT.format(
        name=NAME,
        script=SCRIPT,
        library=BACKEND_LIBRARY,
        version=sdk.version() or "of the compilation",
        libraries="\n".join(f"#     {path}" for path in sdk_libraries(arch)),
        last=count - 1,
        dumps=DUMPS,
        etdump=etdump.ETDUMP,
        buffer=etdump.BUFFER,
        size=buffer_size,
        log=LOG,
    )
    (folder / SCRIPT).write_text(script)
    (folder / SCRIPT).chmod(0o755)
    return count


def read_sample(folder: Path, graph: Graph, index: int) -> Sample:
    return tuple(_input(folder / _input_file(index, number), spec) for number, spec in enumerate(_specs(graph)))


def dump_folder(index: int) -> str:
    return f"{DUMPS}/sample-{index}"


def require_dump(folder: Path) -> None:
    if not (folder / etdump.ETDUMP).exists():
        raise BadInput(f"{folder}: has no {etdump.ETDUMP}. {failure(folder)}")


def failure(folder: Path) -> str:
    """What the runner's log says of a run that left no dump."""
    if not (folder / LOG).is_file():
        return f"Run the kit's {SCRIPT}, and pull the whole folder `{DUMPS}`."
    lines = [line.strip() for line in (folder / LOG).read_text(errors="replace").splitlines() if line.strip()]
    if any("debug buffer" in line.lower() for line in lines[-5:]):
        return (
            "The runner had no room for the tensors. "
            f"Run with --dump_intermediate_outputs and the --debug_buffer_size that {SCRIPT} has."
        )
    about_versions = [line for line in lines if "version" in line.lower() and any(w in line.lower() for w in _MISMATCH)]
    if about_versions:
        return (
            f"The device's QNN libraries are of another version: {about_versions[0][:300]!r}. "
            f"Push those of the SDK that compiled the model, which {SCRIPT} names."
        )
    return f"The runner's log ends: {' | '.join(lines[-3:])[-600:]!r}." if lines else "The runner's log is empty."


def _input_file(index: int, number: int) -> str:
    return f"inputs/input_{index}_{number}.raw"


def _specs(graph: Graph) -> Iterator[TensorSpec]:
    for node in graph.inputs:
        if node.spec is None:
            raise BadInput(f"The input {node.name} is no tensor, and {NAME} takes only tensors. Make it a constant.")
        yield node.spec


def _input(file: Path, spec: TensorSpec) -> torch.Tensor:
    try:
        return spec.decode(file.read_bytes())
    except (OSError, ValueError):
        raise BadInput(
            f"{file}: is missing, or has not the {spec.nbytes:,} bytes of its input. Copy the whole kit."
        ) from None
