"""All that opdrift needs from the private parts of ExecuTorch's Arm backend."""

import inspect
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from torch import fx

from opdrift.backend import BadInput, Interior, hooked
from opdrift.backend.hints import OnCompiled
from opdrift.backends.arm import flatbuffer, interior, vela
from opdrift.backends.arm.interior import TosaDetail
from opdrift.backends.arm.layouts import Waypoint

TOSA = "executorch.backends.arm.tosa.backend:TOSABackend.preprocess"
ETHOS_U = "executorch.backends.arm.ethosu.backend:EthosUBackend.preprocess"
VGF = "executorch.backends.arm.vgf.backend:VgfBackend.preprocess"
TO_TOSA = "executorch.backends.arm.tosa.backend:TOSABackend._preprocess"
PIPELINE = "executorch.backends.arm._passes:ArmPassManager.transform_to_backend_pipeline"
FIRST_MOVE = "executorch.backends.arm._passes:PropagateViewCopyPermuteDownPass.call"
TO_VELA = "executorch.backends.arm.ethosu.backend:vela_compile"
VELA = "ethosu.vela.vela:main"

FIRST_TAG = "executorch.backends.arm.tosa.backend:arm_get_first_delegation_tag"
NAME_SUFFIX = "executorch.backends.arm.tosa.mapping:TOSA_TENSOR_NAME_META"
ATEN_INFO = "executorch.backends.arm.debug.schema:ATenDebugSchema.from_node"
TORCH_INFO = "executorch.backends.arm.debug.schema:TorchDebugSchema.from_node"
CONVERT_TO_VGF = "executorch.backends.arm.vgf.backend:vgf_compile"
COMPILE_TOSA = "executorch.backends.arm.ethosu.backend:EthosUBackend._compile_tosa_flatbuffer"
CORTEX_M_PASS = "executorch.backends.cortex_m.passes.replace_quant_nodes_pass:ReplaceQuantNodesPass"
EXAMPLE_MODEL = "executorch.backends.arm.scripts.aot_arm_compiler:get_model_and_inputs_from_name"

_VELA_FILES = {
    ".vela.npz": "*_vela.npz",
    vela.DATABASE: "*_debug.xml",
    ".vela-layers.csv": "*_per-layer.csv",
    vela.SUMMARY: "*_summary_*.csv",
}
_INTERMEDIATES = ("debug_artifact_path", "dump_debug_info")
_TRACING = {"--enable-debug-db": vela.DATABASE, "--verbose-performance": ".vela-layers.csv"}


@dataclass
class _Build:
    """One partition on its way through the backend."""

    waypoint: Waypoint | None = None
    modules: list[tuple[fx.GraphModule, fx.GraphModule]] = field(default_factory=list)
    """Before and after the passes: the top graph, then the bodies of control flow."""
    tosa: bytes = b""
    tag: str = ""
    specification: str = ""
    vela_files: dict[str, bytes] = field(default_factory=dict)


@contextmanager
def watch(on_compiled: OnCompiled, entry: str) -> Iterator[None]:
    """Report the partitions that pass through one of `TOSA`, `ETHOS_U` and `VGF`."""
    builds: list[_Build] = []  # empty while another of the three is at work

    def first_move(original: Any, move: Any, module: fx.GraphModule) -> Any:
        for build in builds:
            if build.waypoint is None and not build.modules:
                build.waypoint = Waypoint(module.graph)
        return original(move, module)

    def pipeline(original: Any, manager: Any, exported_program: Any, graph_module: fx.GraphModule) -> Any:
        module = original(manager, exported_program, graph_module)
        for build in builds:
            build.modules.append((graph_module, module))
        return module

    def to_tosa(original: Any, program: Any, spec: Any) -> Any:
        result = original(program, spec)
        for build in builds:
            build.tosa, build.specification = result.processed_bytes, str(spec.tosa_spec)
            build.tag = resolve_name(FIRST_TAG)(program.graph_module)
        return result

    def to_vela(original: Any, tosa: bytes, flags: list[str], *args: Any, **kwargs: Any) -> Any:
        with _vela_traced(whole := _rejoined(flags)) as files:
            result = original(tosa, whole, *args, **kwargs)
        for build in builds:
            build.vela_files = files
        return result

    def preprocess(original: Any, *args: Any, **kwargs: Any) -> Any:
        builds.append(build := _Build())
        try:
            result = original(*args, **kwargs)
        finally:
            builds.clear()
        bare = TosaDetail(build.tosa, build.tag, build.specification, vela_files=build.vela_files)
        on_compiled(result.processed_bytes, lambda: _interior(build, bare))
        # Should that fail, the TOSA is still needed to run the partition. The first call for a blob counts.
        on_compiled(result.processed_bytes, lambda: Interior(detail=bare))
        return result

    wrappers = {FIRST_MOVE: first_move, PIPELINE: pipeline, TO_TOSA: to_tosa, entry: preprocess}
    with ExitStack() as hooks:
        for path, wrapper in (wrappers | ({TO_VELA: to_vela} if entry == ETHOS_U else {})).items():
            hooks.enter_context(hooked(path, wrapper))  # type: ignore[arg-type]
        yield


def _interior(build: _Build, bare: TosaDetail) -> Interior:
    suffix, aten_info, torch_info = resolve_name(NAME_SUFFIX), resolve_name(ATEN_INFO), resolve_name(TORCH_INFO)
    final = build.modules[0][1].graph
    return interior.describe(
        bare,
        build.modules,
        (build.waypoint or Waypoint(final)).taps(final),
        tensor_name=lambda node: node.name + node.meta.get(suffix, ""),
        debug_info=lambda node: (vars(aten_info(node)), vars(torch_info(node))),
    )


def _rejoined(flags: list[str]) -> list[str]:
    """Vela's flags, with the path that a compile spec has split at its spaces in one piece again."""
    whole: list[str] = []
    for flag in flags:
        if whole and whole[-1].startswith("--config=") and not whole[-1].endswith(".ini"):
            whole[-1] += f" {flag}"
        else:
            whole.append(flag)
    return whole


@contextmanager
def _vela_traced(flags: list[str]) -> Iterator[dict[str, bytes]]:
    """Make Vela write its debug database, and collect its files before their folder is removed.

    ExecuTorch appends its paths to `flags`, and then calls Vela with that list split at spaces.
    """
    files: dict[str, bytes] = {}

    def main(original: Any, _: list[str]) -> Any:
        status = original([*flags, *_TRACING])
        folder = Path(next(flag for flag in reversed(flags) if flag.startswith("--output-dir=")).partition("=")[2])
        for suffix, pattern in _VELA_FILES.items():
            for path in folder.glob(pattern):
                files[suffix] = path.read_bytes()
        # The folder may be the user's own.
        for flag, suffix in _TRACING.items():
            for path in () if flag in flags else folder.glob(_VELA_FILES[suffix]):
                path.unlink()
        return status

    with hooked(VELA, main):
        yield files


def write_no_intermediates(partitioner: Any) -> None:
    specs = partitioner.delegation_spec.compile_specs
    specs[:] = (spec for spec in specs if spec.key not in _INTERMEDIATES)
    partitioner.intermediate_path = None


def scratch_limit(spec_class: Any, size: int | None) -> dict[str, int | None]:
    """As the spec's argument. Before 1.6 it has none, and Arm's compiler sets no limit."""
    return {"max_scratch_size": size} if "max_scratch_size" in inspect.signature(spec_class).parameters else {}


def to_command_stream(tosa: bytes, compile_specs: Sequence[tuple[str, bytes]]) -> bytes:
    """Vela's blob for a graph with further outputs, which the runtime binds by position."""
    from executorch.backends.arm.ethosu import EthosUCompileSpec
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    own = [CompileSpec(key, value) for key, value in compile_specs if key not in _INTERMEDIATES]
    spec = EthosUCompileSpec._from_list(own)
    spec.compiler_flags = _rejoined(spec.compiler_flags)
    with _vela_traced(spec.compiler_flags) as files:
        result = resolve_name(COMPILE_TOSA)(tosa, spec)
    known = flatbuffer.tensors(tosa)
    sizes = [math.prod(known[name][0]) for name in flatbuffer.output_names(tosa)]
    with np.load(io.BytesIO(files[".vela.npz"])) as made:
        if list(map(math.prod, made["output_shape"].tolist())) != sizes or getattr(result, "external_blocks", None):
            raise BadInput("Vela does not keep these probes as outputs in their order. Try a lower --probe-bytes.")
    return bytes(getattr(result, "processed_bytes", result))


def to_vgf(tosa: bytes) -> bytes:
    return bytes(resolve_name(CONVERT_TO_VGF)(tosa, []))


def with_cortex_m_conversions(manager: Any) -> Any:
    """The program with Cortex-M kernels for what it quantizes and dequantizes on the CPU."""
    return manager.transform([resolve_name(CORTEX_M_PASS)()])


def example_model(name: str) -> tuple[Any, Any]:
    """One of the models that Arm's compiler knows by name, and its inputs."""
    module, inputs = resolve_name(EXAMPLE_MODEL)(name, None)
    return module, inputs
