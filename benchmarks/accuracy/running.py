"""Runs one configuration: its healthy samples, then its faults."""

import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from opdrift.core import targets
from opdrift.core.progress import Progress
from opdrift.engine.graph.ir import Sample
from opdrift.engine.protocol import backend_for
from opdrift.engine.record.data import Recording

from . import trials
from .models import MODELS, Model
from .peers import PEERS, Peer
from .plan import Configuration
from .results import CUMULATIVE, Injected, Run
from .subject import Subject, healthy_sample, lowered, sample_of

CALIBRATION_SAMPLES = 16


def run(configuration: Configuration, seed: int, progress: Progress) -> list[Run]:
    model = MODELS[configuration.model]()
    backend = backend_for(targets.recipe_for(configuration.target, configuration.precision))
    random = _random(configuration, seed)
    calibration = [sample_of(model, backend, random) for _ in range(CALIBRATION_SAMPLES)]
    subject = lowered(model, backend, calibration)
    with tempfile.TemporaryDirectory() as folder:
        peer = None
        if configuration.peer:
            peer = PEERS[configuration.target](model.module, backend, calibration, Path(folder))
        runs = []
        for injected, recording, sample in cases(configuration, seed, model, subject):
            progress("backend", f"run {len(runs) + 1}")
            runs.append(_diagnosed(configuration, subject, peer, injected, recording, sample))
        return runs


def cases(
    configuration: Configuration, seed: int, model: Model, subject: Subject
) -> Iterator[tuple[Injected | None, Recording, Sample]]:
    for draw in range(3 * configuration.draws):
        yield None, subject.recording, healthy_sample(model, subject, _random(configuration, seed, 1, draw))
    for number, (fault, places) in enumerate(trials.places(subject).items(), 2):
        for draw in range(configuration.draws):
            random = _random(configuration, seed, number, draw)
            place, sample = places[random.integers(len(places))], healthy_sample(model, subject, random)
            injected, edited = trials.inject(subject, fault, place, sample, random)
            yield injected, subject.with_partition(edited), sample
    for draw, (injected, recording) in enumerate(trials.wrong_boundaries(subject.recording)):
        yield injected, recording, healthy_sample(model, subject, _random(configuration, seed, 0, draw))


def _diagnosed(
    configuration: Configuration,
    subject: Subject,
    peer: Peer | None,
    injected: Injected | None,
    recording: Recording,
    sample: Sample,
) -> Run:
    report = trials.diagnose(subject, recording, sample)
    tables = {CUMULATIVE: trials.cumulative_table(report)}
    tables |= {peer.name: peer.table(recording, sample)} if peer else {}
    return Run(str(configuration), injected, trials.accusations(report), tables)


def _random(configuration: Configuration, seed: int, *case: int) -> np.random.Generator:
    """Each case has a stream of its own, so that none changes when another does."""
    return np.random.default_rng([seed, zlib.crc32(str(configuration).encode()), *case])
