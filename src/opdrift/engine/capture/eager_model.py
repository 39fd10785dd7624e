"""The user's eager module. It is called only after their code has ended, in a fork, where that changes nothing."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from opdrift.core.capture_folder import Captured
from opdrift.core.errors import BadInput
from opdrift.core.job import Job, Settings
from opdrift.core.report import Gap
from opdrift.core.thresholds import NEVER_ROUNDING_DB, SAME_GRAPH_DB
from opdrift.core.words import decibels
from opdrift.engine.capture import change_impact
from opdrift.engine.capture.calls import MethodCalls, ScriptCalls
from opdrift.engine.capture.change_impact import ModelChange
from opdrift.engine.capture.changes import Change
from opdrift.engine.diagnose import goal
from opdrift.engine.diagnose.case import FLOAT_WEIGHTS, Original
from opdrift.engine.diagnose.stages.export import ExportResult, check_graph
from opdrift.engine.graph import metrics
from opdrift.engine.graph.interpreter import Interpreter
from opdrift.engine.graph.ir import Graph, Sample, initial_state
from opdrift.engine.load import copies, decoding, order
from opdrift.engine.load.language import LanguageModel
from opdrift.engine.load.model import Eager, arguments
from opdrift.engine.load.samples import Signature
from opdrift.engine.record import snapshot
from opdrift.engine.record.data import Recording
from opdrift.engine.record.programs import AtenProgram

_AS_GIVEN = "Have the script export a model that still runs as it did, once the script has ended."
_IN_LAYERS = "Build the model that you export first, and quantize that."
_CAME_SO = "The script loaded or trained other weights after {}, so the model with those weights counts as yours."


class EagerModel:
    """A module as it was when it was exported, with the changes that had led to it."""

    def __init__(self, module: nn.Module, changes: Sequence[Change]) -> None:
        self.module, self.steps, self.notes = copies.copy_of(module), list[ModelChange](), list[str]()
        after = copies.in_eval(self.module)
        for change in reversed(changes):
            if undone := change.undone(after):
                self.steps.insert(0, ModelChange(change, before := copies.in_eval(undone[0]), after, undone[1]))
                after = before
            elif any(child is change.result() for child in module.modules()):
                self.notes.append(_CAME_SO.format(change.name))
                break
        self.gaps = tuple(
            Gap(f"a weight that {change.name} made is outside its layer, so the float model is not known", _IN_LAYERS)
            for change in changes
            if change.bits and not self.notes and change.shows_in(after)
        )


@dataclass
class Caller:
    """Calls the versions of one method's model."""

    known: EagerModel | None
    """None for a program that the script loaded, or did not export while it was recorded."""
    root: AtenProgram
    recording: Recording

    @property
    def model(self) -> EagerModel:
        self.known = self.known or EagerModel(self.root.source.module(check_guards=False), ())
        return self.known

    def eager(self, module: nn.Module) -> Eager:
        return Eager(
            type(module).__name__, module, *arguments(self.root.source, Signature.of(self.root.source).example)
        )

    def exported(self, calls: MethodCalls, decoded: int, sequence: bool | None) -> ExportResult:
        """The `export` stage, on all calls but the last `decoded`."""
        graph, sites, eager = self.recording.exported, self.recording.sites, self.eager(self.model.module)
        _take_weights(eager.module, graph)
        samples, nested = itertools.islice(calls, calls.count - decoded), partial(arguments, self.root.source)
        fresh = {number for number, turn in enumerate(calls.turns) if turn.fresh}
        with suppress(BadInput):
            found = check_graph(eager, graph, sites, nested, samples, sequence, fresh)
            in_training = any(child.training for child in eager.module.modules())
            if not found.faults or in_training or self._exports_alike(eager):
                return replace(found, notes=(*found.notes, *self.model.notes), gaps=found.gaps + self.model.gaps)
        return ExportResult(sites, gaps=(Gap("the script changed the model after exporting it", _AS_GIVEN),))

    def _exports_alike(self, eager: Eager) -> bool:
        """A change can leave no sign on the module, as one of its configuration. Exporting it again shows that."""
        again = snapshot.of_program(eager.export())
        initial = initial_state(self.root.graph)
        again = replace(
            again, constants={**again.constants, **{n: initial[p] for n, p in again.stored if p in initial}}
        )
        runs, example = (Interpreter(self.root.graph), Interpreter(again)), Signature.of(self.root.source).example
        then, now = (run.outputs(run.run(example, wanted=())) for run in runs)
        return metrics.worst_sqnr(then, now) >= SAME_GRAPH_DB

    def call(self, module: nn.Module, sample: Sample, held: dict[int, torch.Tensor]) -> list[Any]:
        """`held` has what the calls before have left in each buffer, by the tensor's id, which methods may share."""
        buffers = dict(module.named_buffers())
        state = initial_state(self.recording.exported) | {
            n: held[id(own)] for n, own in buffers.items() if id(own) in held
        }
        result = self.eager(module).call(*arguments(self.root.source, sample), "a call of the script", state)
        held |= {id(buffers[name]): value for name, value in state.items() if name in buffers}
        return list(pytree.tree_leaves(result))

    @property
    def first(self) -> nn.Module:
        return self.model.steps[0].before if self.model.steps else self.last

    @property
    def last(self) -> nn.Module:
        return self.model.steps[-1].after if self.model.steps else copies.in_eval(self.model.module)


Calls = Callable[[], Iterator[tuple[int, int, Sample, bool]]]
"""The program's calls, as `order.merged` gives them."""


def compared(job: Job, captured: Captured, callers: Sequence[Caller], calls: ScriptCalls) -> list[ExportResult]:
    """Each method's `export` stage, and its model's own outputs if the script changed that before the export."""
    first, decoded, had = callers[0], list[Sample](), [caller.known is not None for caller in callers]

    def continuation(prompt: Iterable[Sample]) -> Sequence[Sample]:
        if had[0] and first.model.steps:  # otherwise the worker decodes, on the graph
            model = partial(first.call, first.first, held={})
            decoded.extend(
                decoding.continuation(str(job.subject), first.recording.exported, prompt, job.settings.decode, model)
            )
        return decoded

    methods = list(calls.planned(continuation).methods.values())
    results = []
    for number, (caller, own) in enumerate(zip(callers, methods, strict=True)):
        if not had[number]:
            results.append(ExportResult(caller.recording.sites))
            continue
        result = caller.exported(own, len(decoded) if caller is first else 0, job.settings.sequence)
        if caller.model.steps and not result.gaps:
            try:
                in_order = partial(order.merged, [(each, each.turns) for each in methods])
                before = _before_changes(callers, number, in_order, captured.model_outputs(number), job.settings)
                result = replace(result, original=replace(before, decoded=tuple(decoded) if decoded else None))
            except BadInput as error:
                reason = f"the model as it was before {caller.model.steps[0].change.name} cannot be run"
                result = replace(result, gaps=(Gap(reason, f"Make that model take the same inputs. It says: {error}"),))
        results.append(result)
    return results


def _before_changes(callers: Sequence[Caller], number: int, calls: Calls, folder: Path, settings: Settings) -> Original:
    """Run one method's model as it was before the script changed it. Raises `BadInput` if that cannot be done."""
    caller, steps = callers[number], callers[number].model.steps
    folder.mkdir(exist_ok=True)

    def outputs(module: nn.Module, span: range) -> Iterator[tuple[int, int, int, list[Any]]]:
        """Of the method's calls in this span, each with the position of its load, its own, and its number."""
        held, load = dict[int, torch.Tensor](), 0
        for position, (method, index, sample, fresh) in enumerate(calls()):
            held, load = ({}, position) if fresh else (held, load)
            if position in span and method == number:
                yield load, position, index, caller.call(module, sample, held)
            elif position in span and callers[method].recording.keys:
                callers[method].call(
                    callers[method].first if module is caller.first else callers[method].last, sample, held
                )

    worst, everything = None, range(1 << 62)
    for (load, position, index, model), (*_, final) in zip(
        outputs(caller.first, everything), outputs(caller.last, everything), strict=True
    ):
        if len(model) != len(final):
            raise BadInput(f"it has {len(model)} outputs, and the exported one {len(final)}")
        torch.save(model, folder / f"{index}.pt")
        if worst is None or change_impact.quality(model, final) < change_impact.quality(*worst[2:]):
            worst = range(load, position + 1), index, model, final
    assert worst is not None
    span, index, model, final = worst
    faults, kept = [], change_impact.quality(model, final)
    if kept < NEVER_ROUNDING_DB:
        sites = caller.recording.sites
        faults = change_impact.faults(
            steps, lambda module: list(outputs(module, span))[-1][-1], model, final, index, sites
        )
    names = " and ".join(dict.fromkeys(step.change.name for step in steps if step.change.bits))
    if names and LanguageModel.of(caller.recording.exported):
        layers = (each for step in reversed(steps) for each in change_impact.layers(step))
        torch.save({path: layer.weight.data for path, layer, _ in layers}, folder / FLOAT_WEIGHTS)
        settings = goal.with_default(settings, caller.recording, None, has_original=True)
    cost = (
        f"Before the export, {names} leaves {decibels(kept)} of the float model's output. No layer loses more than its "
        "bits explain, so that is no finding. --min-sqnr or another goal sets a limit."
    )
    said = names and kept < settings.tolerances.min_sqnr and not (faults or settings.tolerances.min_sqnr_given)
    return Original(
        folder, "quantize" if names else "export", tuple(faults), (cost,) if said and not settings.goal else ()
    )


def _take_weights(module: nn.Module, graph: Graph) -> None:
    """Training may have gone on in a copy of the graph."""
    own: Mapping[str, torch.Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    for name, path in graph.stored:
        mine, trained = own.get(path), graph.constants[name]
        if type(trained) is torch.Tensor and type(mine) in (torch.Tensor, nn.Parameter) and name not in graph.state:
            mine.data = trained  # type: ignore[union-attr]
