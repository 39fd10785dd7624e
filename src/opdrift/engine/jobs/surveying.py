"""What the worker does for `opdrift survey`."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import torch

from opdrift.core.job import Job, Route
from opdrift.core.progress import Progress
from opdrift.core.survey import Catalogue, Planned, Trial
from opdrift.engine.graph.ir import copied
from opdrift.engine.jobs import remedies
from opdrift.engine.load import archive
from opdrift.engine.record import snapshot
from opdrift.engine.survey import drawing, trials


def draw(job: Job, like: bool, operators: Sequence[str], seed: int, progress: Progress) -> Catalogue:
    """With `like`, from the job's model."""
    if not like:
        warnings.simplefilter("ignore")
        return drawing.from_opinfo(operators, seed, progress)
    with closing(remedies.exported(job, Route(), progress)) as methods:
        method = next(methods)
        return drawing.from_model(method.graph, next(iter(method.samples)), operators, progress)


def try_cases(job: Job, batch: Sequence[Planned], progress: Progress) -> list[Trial | None]:
    return trials.Trials(job, progress).of(batch)


def write_case(job: Job, planned: Planned, progress: Progress) -> None:
    """As the job's model, a .pt2."""
    subgraph = trials.subgraph_of(planned, job.recipe)
    assert subgraph is not None
    graph = replace(subgraph.graph, nodes={n: replace(node, origin=()) for n, node in subgraph.graph.nodes.items()})
    with torch.no_grad():
        archive.save(torch.export.export(snapshot.to_module(graph), copied(subgraph.sample)), job.subject.model)
