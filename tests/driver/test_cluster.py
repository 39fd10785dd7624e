"""A sweep on a real Dask cluster whose workers come and go."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import distributed
import pytest

from opdrift.driver.sweep.cells import Lost
from opdrift.driver.sweep.cluster import Cluster

# The job is a fork of opdrift's worker, which a lane started, which the Dask worker started.
KILLS_ITS_WORKER = """
import psutil
with open({deaths!r}, "a") as log:
    log.write("x")
psutil.Process().parents()[2].kill()
"""
SLOW = "import time\ntime.sleep(8)\nraise SystemExit('no model')"


@pytest.fixture
def local():
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as own:
        yield own


def rows(cli, local, *models):
    result = cli("sweep", *models, "--target", "xnnpack", "--scheduler", local.scheduler_address, "--json")
    return json.loads(result.out)["opdrift_sweep"]


def test_a_model_that_kills_its_worker_costs_three(cli, local, model_file, tmp_path):
    Path("killer.py").write_text(KILLS_ITS_WORKER.format(deaths=str(tmp_path / "deaths")))
    found = rows(cli, local, "killer.py", model_file("return self.stem(x)"))
    assert ([row["verdict"] for row in found], Path("deaths").read_text()) == (["error", "clean"], "xxx")
    assert "3 workers died" in found[0]["message"]


def test_work_goes_on_when_a_worker_comes_back_after_all_had_left(local):
    with closing(Cluster(local.scheduler_address, None, 4)) as cluster, ThreadPoolExecutor(1) as thread:
        local.scale(0)
        while local.scheduler.workers:
            time.sleep(0.1)
        with pytest.raises(Lost, match="no worker left"):
            cluster.call(callable)
        local.scale(1)
        local.wait_for_workers(1)
        try:
            assert thread.submit(cluster.call, callable).result(120) is True
        finally:
            cluster.close()


@pytest.mark.slow
def test_an_adaptive_cluster_grows_with_the_checks_that_wait(cli, local):
    local.adapt(minimum=1, maximum=3, interval="200ms")
    models = [Path(f"slow{number}.py") for number in range(4)]
    for model in models:
        model.write_text(SLOW)
    sizes, ended = {1}, threading.Event()

    def watch():
        while not ended.wait(0.2):
            sizes.add(len(local.scheduler.workers))

    threading.Thread(target=watch, daemon=True).start()
    verdicts = [row["verdict"] for row in rows(cli, local, *models)]
    ended.set()
    assert (verdicts, max(sizes) > 1) == (["refused"] * 4, True)
