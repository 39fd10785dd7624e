"""What was found outlasts a new check and Ctrl-C. No process and no draft outlasts a killed command."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest
from stories import HEALTHY, RESIZE, extended

import opdrift
from opdrift.bundle import staging

HANGING = """
import os, time
def hang(*_):
    open("draft", "w").write(str(os.getpid()))
    os.rename("draft", "pid")
    time.sleep(600)
"""
# The search for a fix is the first to lower the model with an operator kept off the backend.
HANGS_IN_FIX = f"{HANGING}from opdrift.backends.xnnpack import internals\ninternals.withhold = hang"
HANGS_LATE_IN_CHECK = f"{HANGING}from opdrift.engine.diagnose import sizes\nsizes.exercised = hang"
SLEEPER = "sleep 600 & echo $! > draft; mv draft pid; wait"


@contextmanager
def until_it_hangs(*arguments, **environment):
    """The command's process, and the process whose number the file `pid` then has."""
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [sys.executable, "-m", "opdrift", *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=interruptible,
    ) as process:
        while not Path("pid").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.1)
        yield process, psutil.Process(int(Path("pid").read_text()))


def has_ended(process):
    return all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs([process], 5)[1])


@pytest.mark.fault_of("1.6")
def test_a_new_check_keeps_the_earlier_reproducers_and_fix(cli, model_file):
    model = model_file(RESIZE)
    assert cli("check", model, "--target", "xnnpack", "--reduce", "--fix").status == 1
    before = opdrift.load("opdrift-out/model")
    result = cli("check", model, "--recipe", "opdrift-out/model/recipe.json")
    assert (result.status, result.err.split()[-1]) == (0, "opdrift-out/model.earlier-1")
    assert opdrift.load("opdrift-out/model.earlier-1") == before
    assert Path("opdrift-out/model.earlier-1", before.findings[0].reproducer).is_file()
    assert cli("check", model, "--recipe", "opdrift-out/model/recipe.json").err == ""
    assert len(list(Path("opdrift-out").iterdir())) == 2


@pytest.mark.fault_of("1.6")
def test_ctrl_c_in_a_search_keeps_the_finding_its_reproducer_and_the_earlier_bundle(check, cli, model_file):
    earlier = check(model_file(HEALTHY), "xnnpack", "fp32")
    flags = "--target", "xnnpack", "--reduce", "--fix", "--out", "out"
    with until_it_hangs("check", extended(model_file(RESIZE), HANGS_IN_FIX), *flags) as (process, trial):
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, has_ended(trial), opdrift.load("out")) == (130, True, earlier)
    assert "upsample_bilinear2d" in out and "Interrupted" in out and "out.interrupted-1" in err
    kept = opdrift.load("out.interrupted-1")
    assert kept.interrupted and Path("out.interrupted-1", kept.findings[0].reproducer).is_file()
    assert cli("fix", "out.interrupted-1").status == 0
    assert not opdrift.load("out.interrupted-1").interrupted


@pytest.mark.fault_of("1.6")
def test_ctrl_c_in_a_check_keeps_a_confirmed_finding(cli, model_file):
    model = extended(model_file(RESIZE), HANGS_LATE_IN_CHECK)
    with until_it_hangs("check", model, "--target", "xnnpack", "--out", "out") as (process, _):
        process.send_signal(signal.SIGINT)
        assert "upsample_bilinear2d" in process.communicate()[0]
    kept = opdrift.load("out")
    assert (kept.interrupted, kept.complete, kept.findings[0].cause) == (True, False, "argument-ignored")


@pytest.mark.parametrize("child", ["script", "runner"])
def test_nothing_outlasts_a_killed_command(cli, model_file, tmp_path, child):
    Path("export.py").write_text(f"import subprocess\nsubprocess.run(['sh', '-c', {SLEEPER!r}])")
    runner = "compare", model_file(HEALTHY), "--runner", f"sh -c '{SLEEPER}' {{output_dir}}"
    (scratch := tmp_path / "scratch").mkdir()
    with until_it_hangs(*(runner if child == "runner" else ("run", "export.py")), TMPDIR=str(scratch)) as hanging:
        below = psutil.Process(hanging[0].pid).children(recursive=True)
        hanging[0].kill()
    assert hanging[1] in below and all(map(has_ended, below))
    assert bool(list(tmp_path.glob("opdrift-out/.opdrift-*"))) == (child == "runner")
    assert child == "runner" or not list(scratch.glob("opdrift-*"))
    assert cli("check", model_file(HEALTHY), "--target", "xnnpack").status == 0
    assert [path.name for path in Path("opdrift-out").iterdir()] == ["model"]


def test_the_draft_of_a_run_that_goes_on_is_left_alone(tmp_path):
    with staging.staged(tmp_path / "one") as draft, staging.staged(tmp_path / "other"):
        assert draft.is_dir()


COUNTING_THREADS = """
from executorch.extension.pybindings import portable_lib
from opdrift.core import machine
counts = machine.lowerings_at_once(), torch.get_num_threads(), portable_lib._threadpool_get_thread_count()
print(*counts, file=open("counts", "w"), flush=True)
"""


def test_a_limit_on_cores_counts_for_processes_and_threads(cli, model_file):
    # A test cannot set a container's quota. The library takes this variable for one more limit of that kind.
    model, limited = extended(model_file(HEALTHY), COUNTING_THREADS), os.environ | {"LOKY_MAX_CPU_COUNT": "1"}
    subprocess.run([sys.executable, "-m", "opdrift", "check", model, "--target", "xnnpack"], env=limited, check=True)
    assert Path("counts").read_text().split() == ["1", "1", "1"]
