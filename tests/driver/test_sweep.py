"""Many models on many targets: the table, resuming, and workers that die."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from stories import RELEASED, RESIZE, marked

import opdrift
from opdrift.bundle import sweep_folder
from opdrift.core import machine
from opdrift.driver import packing
from opdrift.driver.sweep import cells
from opdrift.driver.sweep.cluster import Cluster, receive

SMALL = "return self.stem(x)"
# While the file `hold` exists, the first check that loads the model says who it is, and waits to be killed.
HELD = """
import os, time
if os.path.exists({hold!r}):
    os.remove({hold!r})
    with open({hold!r} + ".draft", "w") as file:
        file.write(str(os.getpid()))
    os.rename({hold!r} + ".draft", {hold!r} + ".pid")
    time.sleep(600)
"""


@pytest.fixture
def sweep(cli):
    """Gives the rows by model, target and precision. One job at a time uses the tests' warm worker."""

    def run(*arguments, jobs=("--jobs", 1)):
        result = cli("sweep", *arguments, *jobs, "--out", "out", "--json")
        assert result.out, result.err
        rows = json.loads(result.out)["opdrift_sweep"]
        assert result.status == max({"diverged": 1, "refused": 2, "error": 3}.get(r["verdict"], 0) for r in rows)
        return {(row["model"], row["target"], row["precision"]): row for row in rows}

    return run


@pytest.fixture
def held(model_file, tmp_path):
    """Writes a model whose first check hangs, and gives a function that waits for the process it hangs in."""
    hold = tmp_path / "signals/hold"
    hold.parent.mkdir()
    hold.touch()
    model_file(SMALL, init=HELD.format(hold=str(hold)), name="held")
    return lambda: psutil.Process(int(eventually(hold.with_suffix(".pid")).read_text()))


def eventually(file):
    deadline = time.monotonic() + 300
    while not (file.exists() and file.stat().st_size):
        assert time.monotonic() < deadline, f"{file} did not appear"
        time.sleep(0.05)
    return file


def meanwhile(action):
    return ThreadPoolExecutor(1).submit(action)


def verdicts(rows):
    return [row["verdict"] for row in rows.values()]


def test_one_table_and_one_index_for_all_models_targets_and_precisions(cli, model_file):
    model_file(SMALL, name="<b>fine #1")
    faulty = model_file(RESIZE, name="resize")
    Path("broken.py").write_text("raise ValueError('<script>')")
    flags = ("--target", "xnnpack,neutron-ir", "--precision", "fp32", "--jobs", 1)
    result = cli("sweep", "<b>fine #1.py", "broken.py", "resize.py", *flags)
    assert result.status == 2
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert lines[1].startswith("<b>fine #1 xnnpack fp32 clean") and lines[2] == "<b>fine #1 neutron-ir fp32 unsupported"
    assert lines[5].endswith(f"4 of 4 backend aten.upsample_bilinear2d.vec resize.py:{marked(faulty).pop()}")
    assert "1 clean, 1 diverged, 1 refused." in lines
    page = Path("opdrift-out/sweep/index.html").read_text()
    assert 'href="%3Cb%3Efine%20%231/xnnpack-fp32/report.html"' in page
    assert "<b>fine" not in page and page.count("<script>") == 1 and "&lt;script&gt;" in page
    assert opdrift.load("opdrift-out/sweep/resize/xnnpack-fp32").verdict == "diverged"


def test_a_result_is_kept_only_while_all_that_made_it_is_unchanged(sweep, model_file, monkeypatch, tmp_path_factory):
    places = [tmp_path_factory.mktemp("library"), tmp_path_factory.mktemp("venv") / "site-packages"]
    library, installed = places[0] / "shared_layers.py", places[1] / "installed/layers.py"
    installed.parent.mkdir(parents=True)
    for file in (library, installed):
        file.write_text("")
    init = f"import sys\nsys.path += {list(map(str, places))}\nimport shared_layers, installed.layers\n"
    init += "from parts import gain\nself.gain = gain.GAIN * float(open('fac' + 'tor.txt').read())"
    model = model_file("return x * self.gain", init=init)
    Path("parts").mkdir()
    Path("parts/gain.py").write_text("GAIN = 2")
    Path("factor.txt").write_text("3")
    Path("data").mkdir()
    np.save("data/0.npy", np.ones((1, 4, 9, 11), np.float32))
    flags = [model, "--target", "xnnpack", "--inputs", "data"]

    def reused():
        (row,) = sweep(*flags).values()
        assert row["verdict"] == "clean"
        return row["reused"]

    assert not reused()
    Path("notes.txt").write_text("no part of the model")
    assert reused()
    changes = {
        "model": lambda: model.write_text(model.read_text() + "# changed"),
        "neighbour": lambda: Path("parts/gain.py").write_text("GAIN = 2.5"),
        "a library elsewhere": lambda: library.write_text("# changed"),
        "an installed package": lambda: installed.write_text("# changed"),
        "a file whose name is computed": lambda: Path("factor.txt").write_text("4"),
        "data": lambda: np.save("data/1.npy", np.ones((1, 4, 9, 11), np.float32)),
        "flag": lambda: flags.extend(["--min-sqnr", "30"]),
        "versions": lambda: monkeypatch.setattr(cells, "installation", lambda: "upgraded"),
        "bundle": lambda: Path("out/model/xnnpack-fp32/report.html").unlink(),
    }
    for what, change in changes.items():
        change()
        assert not reused(), what
        assert reused(), what
    assert opdrift.load("out/model/xnnpack-fp32").tensors["sample-1"]["output.0.target"].max() == 10


def test_a_toml_file_as_windows_saves_it_with_settings_for_one_model(sweep, model_file):
    Path("project/nets").mkdir(parents=True)
    for name in ("project/nets/a", "project/b"):
        model_file(SMALL, name=name)
    np.save("project/two.npy", np.ones((2, 4, 9, 11), np.float32))
    text = """
        models = ["nets/*.py"]
        targets = ["xnnpack"]
        min-sqnr = 35
        rtol = 0.5

        [[model]]
        path = "b.py"
        name = "second"
        inputs = "two.npy"
        precision = "fp16"
    """
    Path("project/sweep.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    rows = sweep("project/sweep.toml", "--min-sqnr", "20")
    assert list(rows) == [("a", "xnnpack", "fp32"), ("second", "xnnpack", "fp16")]
    report = opdrift.load("out/second/xnnpack-fp16")
    assert (report.samples, report.tolerances.min_sqnr, report.tolerances.rtol) == (2, 20, 0.5)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('targets = ["xnnpack"]', "There is no model"),
        ('models = ["model.py"]', "No target is given"),
        ('models = ["absent*.py"]', "absent*.py: no such model file"),
        ('models = ["model.py"]\ntargets = xnnpack', "not TOML: Invalid value (at line 2"),
        ('models = ["model.py"]\ntargest = ["tosa"]', "Did you mean target"),
        ('models = ["model.py"]\ntargets = ["tossa"]', "Did you mean tosa"),
        ('models = ["model.py"]\ntargets = "tosa"\nprecisions = ["fp16"]', "No chosen target (tosa) has"),
        ('models = ["model.py"]\ntargets = "tosa"\nsoc = "SM8650"', "No chosen target takes --soc"),
        ('models = ["model.py", "model.py"]\ntargets = "tosa"', "2 models would be called"),
        ('min-sqnr = "2,5"', "min-sqnr cannot be '2,5'"),
        ("verify = 'no'", "true or false"),
        ('[[model]]\npath = "model.py"\nout = "x"', "model 1: out holds for the whole sweep"),
        ('[[model]]\npath = "model.py"\nname = "../x"', "cannot be a folder's name"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_check(cli, model_file, text, words):
    model_file(SMALL)
    Path("sweep.toml").write_text(text)
    result = cli("sweep", "sweep.toml")
    assert result.status == 2 and words in result.err and not Path("opdrift-out").exists()


def test_a_folder_that_is_not_a_sweeps_or_is_in_use_is_left_alone(cli, model_file):
    flags = ("sweep", model_file(SMALL), "--target", "xnnpack", "--out")
    Path("site").mkdir()
    Path("site/index.html").write_text("mine")
    assert "holds index.html, and no earlier sweep" in cli(*flags, "site").err
    assert Path("site/index.html").read_text() == "mine"
    with sweep_folder.claimed(Path("busy")):
        assert "another sweep is writing there" in cli(*flags, "busy").err


@pytest.mark.slow
def test_a_killed_worker_costs_one_retry(sweep, held):
    killing = meanwhile(lambda: held().kill())
    (row,) = sweep("held.py", "--target", "xnnpack").values()
    killing.result()
    assert (row["verdict"], row["attempts"], row["coverage"]["compared"]) == ("clean", 2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_on_two_processes_resumes(sweep, held, model_file, ending):
    flags = (model_file(SMALL), "held.py", "--target", "xnnpack")
    command = [sys.executable, "-m", "opdrift", "sweep", *flags, "--jobs", "2", "--out", "out"]
    # A test run in the background ignores Ctrl-C, and would hand that on.
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as process:
        hanging = held()
        assert process.stderr.readline() == "[1/2] model on xnnpack, fp32: clean\n"
        process.send_signal(ending)
        assert process.wait() == (130 if ending == signal.SIGINT else -ending)
        assert "Traceback" not in process.stderr.read()
    assert not [alive for alive in psutil.wait_procs([hanging], 5)[1] if alive.status() != psutil.STATUS_ZOMBIE]
    assert "not yet run" in Path("out/index.html").read_text()
    rows = sweep(*flags)
    assert verdicts(rows) == ["clean", "clean"] and [row["reused"] for row in rows.values()] == [True, False]
    assert not list(Path("out").rglob(".opdrift-*"))


@pytest.mark.slow
def test_a_killed_local_process_costs_one_retry(sweep, held, model_file):
    killing = meanwhile(lambda: held().parent().kill())
    rows = sweep(model_file(SMALL), "held.py", "--target", "xnnpack", jobs=("--jobs", 2))
    killing.result()
    assert verdicts(rows) == ["clean", "clean"] and [row["attempts"] for row in rows.values()] == [1, 2]


@pytest.fixture
def cluster(tmp_path_factory):
    """A real scheduler and two workers on loopback, each in a folder of its own. Gives the address and the workers."""
    import distributed

    started = []

    def start(*arguments):
        home = tmp_path_factory.mktemp("machine")
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0"]
        with (home / "log").open("w") as log:
            started.append(subprocess.Popen(command, cwd=home, env=os.environ | {"TMPDIR": str(home)}, stderr=log))
        return home

    try:
        contact = eventually(start("scheduler", "--port", "0", "--scheduler-file", "contact.json") / "contact.json")
        address = json.loads(contact.read_text())["address"]
        for _ in range(2):
            start("worker", address, "--nthreads", "1", "--no-nanny")
        with distributed.Client(address) as client:
            client.wait_for_workers(2, timeout=300)
        yield address, started[1:]
    finally:
        for process in started:
            process.kill()
            process.wait()


def test_a_cluster_gets_all_files_and_survives_a_killed_worker(sweep, held, model_file, cluster, tmp_path):
    address, workers = cluster
    init = f"""
        import os, pathlib
        from parts import gain
        assert not any(path.startswith({str(tmp_path)!r}) for path in (__file__, gain.__file__, os.getcwd()))
        self.gain = gain.GAIN * float((pathlib.Path(__file__).parent / "factor.txt").read_text())
    """
    model = model_file("x = x * self.gain\n" + RESIZE.replace("\n    ", "\n"), init=init)
    Path("parts").mkdir()
    Path("parts/gain.py").write_text("from .base import GAIN")
    Path("parts/base.py").write_text("GAIN = 2")
    Path("factor.txt").write_text("3")
    Path("raw").mkdir()
    for name in ("a", "b"):
        np.random.default_rng(0).normal(size=4 * 9 * 11).astype(np.float32).tofile(f"raw/{name}.raw")
    Path("input_list.txt").write_text("raw/a.raw\nraw/b.raw\n")

    def kill_its_worker():
        above = {process.pid for process in held().parents()}
        next(worker for worker in workers if worker.pid in above).kill()

    killing = meanwhile(kill_its_worker)
    flags = ("held.py", "model.py", "--target", "xnnpack", "--scheduler", address)
    flags += ("--inputs", "input_list.txt", "--layout", "nchw")
    rows = sweep(*flags, jobs=())
    killing.result()
    assert verdicts(rows) == ["clean", "diverged"]
    assert sorted(worker.poll() or 0 for worker in workers) == [-signal.SIGKILL, 0]
    report = opdrift.load("out/model/xnnpack-fp32")
    assert [(line.file, line.line) for line in report.findings[0].source] == [(str(model), marked(model).pop())]
    assert report.samples == 2 and report.tensors["finding-1"]["actual"].any()
    assert all(row["reused"] for row in sweep(*flags[1:], jobs=()).values())


def test_a_bundle_that_comes_back_cannot_write_outside_its_folder(tmp_path):
    packing.pack(RELEASED / "bundle", tmp_path / "whole.zip")
    report = json.loads(zipfile.ZipFile(tmp_path / "whole.zip").read("report.json"))
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr("report.json", json.dumps(report | {"files": ["../outside"]}))
    with pytest.raises(opdrift.BadInput, match="points outside"):
        receive((tmp_path / "bad.zip").read_bytes(), tmp_path / "cell")
    assert not (tmp_path / "outside").exists()


@pytest.mark.parametrize(
    ("group", "file"), [("0::/pod/job", "pod/memory.max"), ("4:memory:/docker/1a", "memory/memory.limit_in_bytes")]
)
def test_a_containers_memory_limit_counts(tmp_path, group, file):
    files = {
        "proc/self/cgroup": group,
        f"sys/fs/cgroup/{file}": "1000000\n",
        "sys/fs/cgroup/pod/job/memory.max": "max\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert machine.memory_bytes(tmp_path) == 1_000_000 < machine.memory_bytes(tmp_path / "elsewhere")


def test_an_adaptive_cluster_is_given_work_so_that_it_starts_a_worker():
    import distributed

    with distributed.LocalCluster(n_workers=0, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as own:
        own.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        with closing(Cluster(own.scheduler_address, None, 120)) as cluster:
            assert (len(cluster.installations), cluster.slots > 1) == (1, True)
