"""Cases for each CPU second in a survey, beside `check` on the same one-operator models, in one run.

python benchmarks/survey.py --target xnnpack --precision fp32

Both sides have a warm worker, and neither writes reproducers. `check` gets every case, since a few slow ones
would decide the mean of a sample. The two take turns, so a change in the machine's load meets both.
"""

import argparse
import tempfile
from pathlib import Path

from cache import tree_seconds

from opdrift.core import targets
from opdrift.core.job import Job, Settings, Subject, Workspace
from opdrift.core.progress import quietly
from opdrift.core.worker import WorkerFailed
from opdrift.driver import pipeline
from opdrift.driver.survey import tasks
from opdrift.driver.survey.schedule import Schedule


def check_seconds(job, planned):
    with tempfile.TemporaryDirectory() as folder:
        own = job.with_subject(model=Path(folder, "case.pt2")).with_workspace(folder=Path(folder))
        try:
            pipeline.call("write_case", own, planned)
        except WorkerFailed:  # it does not export, so `check` has no model, and only the survey pays for it
            return 0
        start = tree_seconds()
        pipeline.check(own, Path(folder, "out"))
        return tree_seconds() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", required=True)
    parser.add_argument("--precision")
    parser.add_argument("--cases", type=int, default=480, help="the first of the survey")
    arguments = parser.parse_args()
    job = Job(Subject(), Settings(targets.recipe_for(arguments.target, arguments.precision)), Workspace(cache=False))
    schedule = Schedule(tasks.draw(job, False, (), 0, quietly).samples, (), None)
    tasks.try_cases(job, [], quietly)
    count = surveyed = checked = 0
    while count < arguments.cases:
        start, batch = tree_seconds(), schedule.batch()
        tried = [pair for pair in zip(batch, tasks.try_cases(job, batch, quietly), strict=True) if pair[1]]
        for planned, trial in tried:
            schedule.note(planned, trial.verdict)
        surveyed += tree_seconds() - start
        checked += sum(check_seconds(job, planned) for planned, _ in tried)
        count += len(tried)
        print(f"{count} cases: survey {surveyed / count:.2f} s a case, check {checked / count:.2f} s", flush=True)
    print(f"The survey tries {checked / surveyed:.1f}x as many in a CPU second.")


if __name__ == "__main__":
    main()
