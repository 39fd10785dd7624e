"""Cases for each CPU second in a survey, beside `check` on the same one-operator models, in one run.

python benchmarks/survey.py --target xnnpack --precision fp32

Both sides have a warm worker, and neither writes reproducers. `check` gets a random part of the survey's cases.
"""

import argparse
import random
import tempfile
from pathlib import Path

from cache import tree_seconds

from opdrift.core import targets
from opdrift.core.isolation import quietly
from opdrift.core.job import Job, Settings, Subject, Workspace
from opdrift.driver import pipeline
from opdrift.driver.survey import tasks
from opdrift.driver.survey.schedule import Schedule


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", required=True)
    parser.add_argument("--precision")
    parser.add_argument("--cases", type=int, default=480, help="the first of the survey")
    parser.add_argument("--checked", type=int, default=40)
    arguments = parser.parse_args()
    job = Job(Subject(), Settings(targets.recipe_for(arguments.target, arguments.precision)), Workspace(cache=False))
    schedule, tried = Schedule(tasks.draw(job, False, (), 0, quietly), (), None), []
    tasks.try_cases(job, [], quietly)
    start = tree_seconds()
    while len(tried) < arguments.cases:
        batch = schedule.batch()
        for planned, trial in zip(batch, tasks.try_cases(job, batch, quietly), strict=True):
            if trial:
                schedule.note(planned, trial.verdict)
                tried.append(planned)
    surveyed, checked = (tree_seconds() - start) / len(tried), 0
    print(f"survey: {surveyed:.2f} s a case", flush=True)
    for planned in random.Random(0).sample(tried, arguments.checked):
        with tempfile.TemporaryDirectory() as folder:
            own = job.with_subject(model=Path(folder, "case.pt2")).with_workspace(folder=Path(folder))
            pipeline.call("write_case", own, planned)
            start = tree_seconds()
            pipeline.check(own, Path(folder, "out"))
            checked += (tree_seconds() - start) / arguments.checked
    print(f"check: {checked:.2f} s a case. The survey tries {checked / surveyed:.1f}x as many in a CPU second.")


if __name__ == "__main__":
    main()
