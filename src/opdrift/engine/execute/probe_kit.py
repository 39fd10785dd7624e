"""A kit of probing programs for a device without a connection, and what comes back from it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opdrift.bundle.data import output_files
from opdrift.bundle.manifests import INPUT_LIST, sample_folder
from opdrift.core.errors import BadInput
from opdrift.core.thresholds import ROUNDING_DB
from opdrift.engine.execute import remote
from opdrift.engine.execute.probes import Probed, Prober, ProbingProgram
from opdrift.engine.execute.probing import Group, ProbedDevice, too_large_notes
from opdrift.engine.execute.trace import to_target
from opdrift.engine.graph import metrics, operators
from opdrift.engine.graph.ir import Sample
from opdrift.engine.protocol import Backend
from opdrift.engine.record.data import Recording

PLAIN = "model"
MARKED = "marked"
"""The plain program with only a stamp and its inputs as further outputs. It vouches for those of the plain one."""

_SCRIPT = """\
#!/bin/sh
# Runs each program on each sample, and leaves the outputs in dumps/sample-N/PROGRAM/.
# Copy the .pte files, inputs/, {input_list} and this script into one folder on the device, and beside them
# ExecuTorch's executor_runner, built with the model's backend. RUNNER can name another with the same flags.
{bundles}cd "$(dirname "$0")" || exit 1
failed=0
sample=0
while read -r files; do
  for program in {programs}; do
    out=dumps/sample-$sample/$program
    rm -rf "$out" && mkdir -p "$out" || exit 1
    ${{RUNNER:-./executor_runner}} --model_path "$program.pte" --inputs "$(echo "$files" | tr ' ' ,)" \\
      --output_file "$out/out" </dev/null >"$out/runner.log" 2>&1 ||
      {{ echo "$program.pte failed on sample $sample. See $out/runner.log." >&2; failed=1; }}
  done
  sample=$((sample + 1))
done <{input_list}
exit $failed
"""
_BUNDLES = """\
#
# Arm's runner has no files, so do not run this script. Build the runner with each bundled/sample-N/PROGRAM.bpte, and
# save its serial log as dumps/sample-N/PROGRAM.log. Its own test of the outputs will say FAIL, which means nothing.
"""


@dataclass(frozen=True)
class ProbeKit:
    programs: Mapping[str, ProbingProgram]
    """By the stem of the file."""
    samples: Sequence[Sample]
    notes: Sequence[str]


def write(
    recording: Recording, backend: Backend, samples: Iterable[Sample], folder: Path, most_bytes: int | None
) -> ProbeKit:
    prober, programs, kept = Prober(recording, lambda _: backend), dict[str, ProbingProgram](), list(samples)
    (groups, too_large), given = prober.groups(most_bytes), {node.name for node in recording.lowered.inputs}
    inputs_only = tuple(p for group in groups for p in group if p.partition is None and p.name in given)
    marked = {MARKED: inputs_only} if inputs_only else {}
    for name, group in {PLAIN: (), **marked, **{f"probes-{n}": group for n, group in enumerate(groups)}}.items():
        programs[name], content = prober.built(group)
        (folder / f"{name}.pte").write_bytes(content)
    lines, exchange = [], programs[PLAIN].exchange
    for index, sample in enumerate(to_target(recording, each) for each in kept):
        remote.require_full_size(index, sample, exchange)
        lines.append(" ".join(remote.write_sample(folder, index, sample, exchange)) + "\n")
        if backend.takes_bundles:
            inputs, place = remote.fed(index, sample, exchange), folder / "bundled" / sample_folder(index)
            for name in programs:
                remote.write_bundled(place / f"{name}.bpte", folder / f"{name}.pte", recording.method, inputs)
    (folder / INPUT_LIST).write_text("".join(lines))
    script = _SCRIPT.format(
        programs=" ".join(programs), input_list=INPUT_LIST, bundles=_BUNDLES * backend.takes_bundles
    )
    (folder / "run.sh").write_text(script)
    (folder / "run.sh").chmod(0o755)
    return ProbeKit(programs, kept, too_large_notes(too_large))


class ReturnedProbes(ProbedDevice):
    name = "device that made the dumps"

    def __init__(self, kit: ProbeKit, dumps: Sequence[Path]) -> None:
        super().__init__()
        self._kit, self._dumps = kit, dumps
        self._names = {program.probes: name for name, program in kit.programs.items() if name != MARKED}
        self.groups = [group for group in self._names if group]

    def probed(self, group: Group, index: int, sample: Sample) -> Probed:
        return self._read(self._names[group], index)

    def _read(self, name: str, index: int) -> Probed:
        if (place := self._place(index, name)) is None:
            raise BadInput(
                f"{self._dumps[index]}: has no outputs of {name}.pte, as a folder {name} or a log {name}.log. "
                "Run the kit's run.sh to its end, and pull the whole folder `dumps`."
            )
        program = self._kit.programs[name]
        if output_files.too_few(files := output_files.listed(place), program.exchange):
            raise BadInput(
                f"{place}: has {len(files)} of the {len(program.exchange.written)} outputs of {name}.pte. "
                "If the runner failed for lack of room or drops outputs, compile the kit with a lower --probe-bytes."
            )
        return program.read(
            remote.read(output_files.locate(place, program.exchange, 1)[0], program.exchange), str(place)
        )

    def plain(self, index: int, sample: Sample) -> Sequence[Any] | None:
        """The outputs of model.pte bear no mark, so they count only if a run that does bear one gave the same."""
        if (place := self._place(index, PLAIN)) is None:
            return None
        plain, random = self.outputs(self._read(PLAIN, index)), operators.random_outputs(self.recording.lowered)
        plain_part = [None if number in random else each for number, each in enumerate(plain)]
        if MARKED in self._kit.programs and self._place(index, MARKED):
            self.require_inputs(marked := self._read(MARKED, index), index, sample)
            fits = metrics.agreement(self.outputs(marked), plain_part) >= ROUNDING_DB
        else:
            watched = [self.outputs(self._read(name, index)) for name in self._names.values() if name != PLAIN]
            fits = not all(
                self.closer(sample, each, plain_part) or self.closer(sample, plain_part, each) for each in watched
            )
        if not fits:
            raise BadInput(
                f"{place}: these outputs of {PLAIN}.pte are not those of the kit's other programs. They come from "
                "another build or other inputs, or the device does not repeat its results. Run all programs of a "
                "newly compiled kit in one go, or use `opdrift compare --runner`."
            )
        return plain

    def _place(self, index: int, name: str) -> Path | None:
        return next(
            filter(Path.exists, (self._dumps[index] / f"{name}{suffix}" for suffix in ("", ".log", ".txt"))), None
        )
