"""Which warm worker a call gets."""

import pytest

from opdrift.core import worker


@pytest.mark.parametrize(("most", "started"), [(1, 3), (2, 2)])
def test_taking_turns_on_two_environments_starts_no_worker_twice_if_both_may_stay(tmp_path, monkeypatch, most, started):
    monkeypatch.setattr(worker, "_warm", [])
    monkeypatch.setattr(worker, "most_warm", most)
    (tmp_path / "own.py").write_text("import os\ndef pid(progress): return os.getpid()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    try:
        pids = [worker.call("own:pid", log=tmp_path / "log", environment={"SDK": sdk}, timeout=60) for sdk in "aba"]
    finally:
        worker.stop()
    assert len(set(pids)) == started
