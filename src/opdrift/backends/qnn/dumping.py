"""The whole .pte compiled to dump, for a device or the emulator."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from opdrift.backend import BadInput, Device, DeviceFailed, DumpingBackend, Option, Run, TensorSpec, etdump
from opdrift.backend.cli import Adb
from opdrift.backend.hints import Recording, Sample
from opdrift.backends.qnn import internals, runner, sdk
from opdrift.backends.qnn.backend import QnnBackend
from opdrift.backends.qnn.program import DumpingPte


class QnnDumping(DumpingBackend, QnnBackend):
    dumps = True
    _program: DumpingPte | None = None

    def lower(self, programs: dict[str, ExportedProgram]) -> Any:
        with internals.stamping(self._stamp(programs["forward"])) if self.stamped else nullcontext():
            return super().lower(programs)

    @contextmanager
    def device(self) -> Iterator[Device]:
        if Option.DEVICE not in self.recipe.options:
            yield _Emulator(self)
            return
        with closing(Adb(self.recipe.options[Option.DEVICE])) as adb:
            yield _Phone(self, adb)

    def write_kit(self, recording: Recording, samples: Iterable[Sample], folder: Path) -> int:
        program = self.program(recording)
        return runner.write(folder, program.pte, recording.lowered, samples, program.buffer_size, self.arch)

    def kit_sample(self, recording: Recording, folder: Path, index: int) -> Sample:
        return runner.read_sample(folder, recording.lowered, index)

    def read(self, recording: Recording, sample: Sample, folder: Path) -> Run:
        return self.program(recording).read(sample, folder)

    def program(self, recording: Recording) -> DumpingPte:
        if self._program is None or self._program.recording is not recording:
            self._program = DumpingPte(recording)
        return self._program

    def _stamp(self, program: ExportedProgram) -> str:
        """Equal for two builds of one model, and different if a weight, a scale or the recipe differs."""
        options = sorted(self.recipe.options.items())
        digest = hashlib.sha256(f"{program.graph} {self.recipe.precision} {options} {self.recipe.overrides}".encode())
        for value in (*program.state_dict.values(), *program.constants.values()):
            if isinstance(value, torch.Tensor):
                digest.update(TensorSpec.plain(value.shape, value.dtype).encode(value))
        return digest.hexdigest()[:8]


class _Emulator(Device):
    shows_tensors = True

    def __init__(self, backend: QnnDumping) -> None:
        self.name = backend.target.executed_on
        self._backend = backend

    def load(self, recording: Recording, samples: Iterable[Sample]) -> None:
        self._program = self._backend.program(recording)

    def run(self, index: int, sample: Sample, folder: Path) -> Run:
        nodes = self._program.recording.lowered.inputs
        inputs = [node.spec.laid_out(value) if node.spec else value for node, value in zip(nodes, sample, strict=True)]
        etdump.run(self._program.pte, inputs, self._program.buffer_size, folder)
        return self._program.read(sample, folder)


class _Phone(Device):
    shows_tensors = True

    def __init__(self, backend: QnnDumping, adb: Adb) -> None:
        self._backend, self._adb = backend, adb
        named, compiled_for = adb.soc(), backend.soc.name
        # A device may add its variant, as in SM8650-AB.
        self._soc = soc = max((known for known in internals.htp_versions() if named.startswith(known)), default=named)
        if internals.htp_versions().get(soc, backend.arch) != backend.arch:
            raise BadInput(f"The {adb.name} has an {soc}, unlike the {compiled_for}. Add --soc {soc}.")
        self.name = adb.name + f" ({soc})" * bool(soc)
        libraries = _sdk_files(backend.arch, runner.ANDROID if adb.is_android() else runner.LINUX)
        self._programs = [*_build_files(backend.recipe.options.get("runner")), *libraries]

    def load(self, recording: Recording, samples: Iterable[Sample]) -> None:
        self._recording = recording
        with tempfile.TemporaryDirectory() as folder:
            self._backend.write_kit(recording, samples, Path(folder))
            self._adb.push([*self._programs, *((path, path.name) for path in sorted(Path(folder).iterdir()))])

    def run(self, index: int, sample: Sample, folder: Path) -> Run:
        remote = runner.dump_folder(index)
        ran = not self._adb.shell(f"running sample {index}", f"sh {runner.SCRIPT} {index}").returncode
        # A folder that is pulled into an existing one keeps its name.
        self._adb.pull(remote, folder)
        pulled = folder / Path(remote).name
        for path in list(pulled.iterdir()):
            path.rename(folder / path.name)
        pulled.rmdir()
        self._adb.shell("cleaning up", f"rm -rf {remote}")
        if not (ran and (folder / etdump.ETDUMP).exists()):
            soc, compiled_for = self._soc, self._backend.soc.name
            way = f"Try --soc {soc}." if soc in internals.htp_versions() else "ExecuTorch does not know that SoC."
            raise DeviceFailed(
                f"{runner.NAME} failed on sample {index} on the {self.name}. {runner.failure(folder)}",
                *[f"The model was compiled for the {compiled_for}, and the device has an {soc}. {way}"]
                * (soc not in ("", compiled_for)),
                f"The log is artifacts/{runner.LOG}.",
            )
        return self._backend.read(self._recording, sample, folder)


def _build_files(given: str | None) -> list[tuple[Path, str]]:
    """The runner, and the backend's library from beside it or from its place in the same build."""
    if given is None or not Path(given).is_file():
        problem = f"{given}: no such file" if given else "--device needs a runner"
        raise BadInput(f"{problem}. Give --runner the {runner.NAME} of your Android build of ExecuTorch.")
    path = Path(given).absolute()
    places = [path.parent, *(parent / "backends/qualcomm" for parent in path.parents[:4])]
    library = next((file for place in places if (file := place / runner.BACKEND_LIBRARY).is_file()), None)
    if library is None:
        raise BadInput(f"{given}: {runner.BACKEND_LIBRARY} is neither beside it nor in its build. Copy it beside it.")
    return [(path, runner.NAME), (library, library.name)]


def _sdk_files(arch: int, system: str) -> list[tuple[Path, str]]:
    root = sdk.own()
    # Linux has a folder for each compiler. The newest has the longest number, as gcc11.2 beside gcc9.3.
    folders = sorted((folder.name for folder in root.glob(f"lib/{system}")), key=len) if root else []
    files = [root / name for name in runner.sdk_libraries(arch, (system, *folders)[-1])] if root else []
    missing = [file for file in files if not file.is_file()]
    if missing or not files:
        lacking = f"{missing[0]} is missing" if missing else "the emulator's wheel has none"
        raise BadInput(
            f"--device needs the device's and the Hexagon libraries of Qualcomm's full SDK, and {lacking}. "
            "Point QNN_SDK_ROOT at that SDK."
        )
    return [(file, file.name) for file in files]
