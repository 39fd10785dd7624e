"""A comparison's steps inside the worker. They hand tensors on through a scratch folder, a sample at a time."""

from dataclasses import replace
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift import lowering
from opdrift.board import encoding
from opdrift.board.interface import Exchange
from opdrift.board.judging import Judgement
from opdrift.board.trial import HOST, INPUTS, PYTORCH, Reference, Trial, tensors_file
from opdrift.checking import Job
from opdrift.diagnosis import conclusion
from opdrift.diagnosis.evidence import Evidence
from opdrift.gathering import layout
from opdrift.graph import operators
from opdrift.graph.interpreter import Interpreter
from opdrift.graph.ir import Ref
from opdrift.inputs.samples import Sample
from opdrift.recording import snapshot
from opdrift.report import STAGES, Report, StageQuality
from opdrift.worker import check
from opdrift.worker.isolation import Died
from opdrift.worker.messages import Progress
from opdrift.worker.subject import Subject, loaded


def reference(task: tuple[Job, Path, str], progress: Progress) -> Reference:
    """Of the named method if the model file has one of that name, and else of `forward`."""
    job, scratch, method = task
    with loaded(job, progress) as subject:
        if not (subject.eager and method in subject.eager.others):
            return _reference(job, subject, scratch, progress)
    job = replace(job, method=method)
    with loaded(job, progress) as subject:
        return _reference(job, subject, scratch, progress)


def _reference(job: Job, subject: Subject, scratch: Path, progress: Progress) -> Reference:
    """Check the `export` stage, and keep what the exported graph gives for each sample."""
    evidence = Evidence(job.folder)
    report, export = check.exported(job, subject, evidence, progress)
    report = conclusion.stopped_at_export(report, export, evidence, job.method)
    if export.in_training:
        return Reference(report, Exchange((), ()), 0)
    graph, count = snapshot.of_program(subject.program), 0
    for index, sample in enumerate(subject.samples):
        progress("export", f"running sample {index + 1} in PyTorch")
        # A clone, since a view would be saved with all of its base.
        inputs = [value.clone() if isinstance(value, torch.Tensor) else value for value in sample]
        interpreter = Interpreter(graph)
        outputs = interpreter.outputs(interpreter.run(sample))
        torch.save((inputs, outputs), tensors_file(scratch, PYTORCH, index))
        count += 1
    specs = [graph.nodes[out.name].spec if isinstance(out, Ref) else None for out in graph.outputs]
    mutated = _mutated(subject.program, sample) if any(operators.mutates(n.target) for n in graph.calls) else 0
    exchange = Exchange(
        tuple(map(encoding.port_of, inputs, (node.spec for node in graph.inputs))),
        tuple(map(encoding.port_of, outputs, specs)),
        mutated,
        bool(graph.state),
    )
    report = replace(
        report,
        verdict="diverged" if report.findings else "clean",
        samples=count,
        not_checked=STAGES[export.sqnr_db is not None :],
        stages=() if export.sqnr_db is None else (StageQuality("export", export.sqnr_db, export.sqnr_db),),
        notes=(*report.notes, *export.notes),
    )
    return Reference(report, exchange, count, job.method)


def _mutated(program: ExportedProgram, sample: Sample) -> int:
    """How many inputs the model writes into. Before decomposition, the program's signature does not say."""
    args, kwargs = lowering.arguments(program, sample)
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    before = [tensor._version for tensor in tensors]
    with torch.no_grad():
        program.module(check_guards=False)(*args, **kwargs)
    return sum(tensor._version != version for tensor, version in zip(tensors, before, strict=True))


def write_inputs(task: tuple[Trial, Path], progress: Progress) -> list[list[str]]:
    """Write each sample's tensors as raw files into the folder, and return their names."""
    trial, folder = task
    lists = []
    for index in range(trial.samples):
        progress("runtime", f"writing sample {index + 1}")
        tensors = [
            (v, p) for v, p in zip(_fed(trial, index), trial.exchange.inputs, strict=True) if p.shape is not None
        ]
        names = [f"{INPUTS}/{name}" for name in layout.input_files(index, len(tensors))]
        for name, (value, port) in zip(names, tensors, strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(encoding.memory(value, port).numpy().data)
        lists.append(names)
    return lists


def run_on_host(trial: Trial, progress: Progress) -> tuple[int, str] | None:
    """Run the .pte on this machine. If that fails, return the sample and the reason."""
    from opdrift.board import pte_file

    assert trial.built is not None
    content = trial.built.file.read_bytes()
    for index in range(trial.samples):
        progress("runtime", f"running sample {index + 1} on this machine's runtime")
        try:
            outputs = pte_file.execute(content, trial.built.method.name, _fed(trial, index), trial.job.timeout)
        except Died as error:
            return index, str(error)
        torch.save(outputs[trial.exchange.leading :], tensors_file(trial.scratch, HOST, index))
    return None


def judge(task: tuple[Trial, Report], progress: Progress) -> Report:
    trial, report = task
    return Judgement(trial, progress).added_to(report)


def _fed(trial: Trial, index: int) -> list[torch.Tensor]:
    inputs, _ = torch.load(tensors_file(trial.scratch, PYTORCH, index))
    pairs = enumerate(zip(inputs, trial.exchange.inputs, strict=True))
    return [encoding.fed(value, port, f"Input {number} of sample {index}") for number, (value, port) in pairs]
