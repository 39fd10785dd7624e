"""The files and command lines of ExecuTorch's `qnn_executor_runner`."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from opdrift.backend import BadInput, TensorSpec, etdump
from opdrift.backend.hints import Graph, Sample
from opdrift.backends.qnn import sdk

NAME = "qnn_executor_runner"
SCRIPT = "run.sh"
LOG = "runner.log"
DUMPS = "dumps"
BACKEND_LIBRARY = "libqnn_executorch_backend.so"
# The runner's --debug_buffer_size is a 32-bit integer.
_LARGEST_BUFFER = 2**31 - 1
ANDROID, LINUX = "aarch64-android", "aarch64-oe-linux-*"
_MOST_QUOTED = 3
# The first that fits an error of the log counts.
_WAYS_OUT = {
    r"debug buffer": "The runner had no room for the tensors. "
    f"Run with --dump_intermediate_outputs and the --debug_buffer_size that {SCRIPT} has.",
    r"skel": f"The Hexagon library did not load. Push the one that {SCRIPT} names, which must fit the device's SoC.",
    r"vtcm|soc.?model|dsp.?arch": "The model was compiled for another SoC. Compile it with the device's as --soc.",
    r"version|newer": "The device's QNN libraries are of another version. "
    f"Push those of the SDK that compiled the model, which {SCRIPT} names.",
}
_SUCCEEDED = "inference took"

_SCRIPT = """\
#!/bin/sh
# Dumps the tensors of each sample into {dumps}/. `sh {script} N` runs sample N alone.
# Copy model.pte, inputs/ and this script into one folder on the device, and beside them:
#   from your Android build of ExecuTorch: {name}, {library}
#   from the QNN SDK, version {version} or newer:
{libraries}
#   (for a Linux board, those of lib/{linux} in place of the Android ones)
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


def sdk_libraries(arch: int, system: str = ANDROID) -> list[str]:
    """What a device with this version of the HTP needs, by path in the SDK."""
    on_cpu = ["libQnnHtp.so", "libQnnSystem.so", "libQnnHtpPrepare.so", f"libQnnHtpV{arch}Stub.so"]
    skeleton = f"lib/hexagon-v{arch}/unsigned/libQnnHtpV{arch}Skel.so"
    return [*(f"lib/{system}/{name}" for name in on_cpu), skeleton]


def write(folder: Path, pte: bytes, graph: Graph, samples: Iterable[Sample], buffer_size: int, arch: int) -> int:
    if buffer_size > _LARGEST_BUFFER:
        raise BadInput(
            f"One run of this model dumps {buffer_size:,} bytes, and {NAME} takes at most {_LARGEST_BUFFER:,}. "
            "Use smaller inputs, or a part of the model."
        )
    if None in graph.output_specs:
        raise BadInput(f"The model returns a value that is no tensor, on which {NAME} aborts. Return only tensors.")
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
        linux=LINUX,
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
    # The last lines are the same for every failure. A warning, as about versions, is no cause.
    errors = [line for line in lines if re.search(r"\[ERROR\]|^[EF] |debug buffer", line, re.IGNORECASE)]
    if not errors and any(_SUCCEEDED in line for line in lines):
        return (
            "The runner ran the model and wrote no dump, so it lacks the event tracer. "
            "Build it with -DEXECUTORCH_BUILD_DEVTOOLS=ON -DEXECUTORCH_ENABLE_EVENT_TRACER=ON."
        )
    if not errors:
        return f"The runner's log ends: {_quoted(lines[-_MOST_QUOTED:])}." if lines else "The runner's log is empty."
    for error in errors:
        for sign, way_out in _WAYS_OUT.items():
            if re.search(sign, error, re.IGNORECASE):
                return f"The runner's log says {_quoted([error])}. {way_out}"
    return f"The runner's log says {_quoted(errors[:_MOST_QUOTED])}."


def _quoted(lines: list[str]) -> str:
    return repr(" | ".join(line[:300] for line in lines))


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
