"""A trial of a fix leaves the script's files alone, and still sees what it has written itself."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from shutil import rmtree

import pytest
import torch
from safetensors.torch import save_file

from opdrift.core.isolation import isolated
from opdrift.engine.capture.sparing import spare_files


def add_row():
    with closing(sqlite3.connect("runs.db")) as database, database:
        database.execute("create table if not exists runs (n)")
        database.execute("insert into runs values (1)")
        return database.execute("select count(*) from runs").fetchone()[0]


def test_a_trial_changes_no_file(tmp_path, monkeypatch):
    (trial := tmp_path / "root/lowering-1/trial-1").mkdir(parents=True)
    (tmp_path / "user/out").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "user")
    for name in ("out/model.pte", "log.txt", "old.txt"):
        Path(name).write_text("own")
    add_row()
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def script():
        spare_files(trial)
        shutil.rmtree("out")
        Path("out").mkdir()
        Path("old.txt").unlink()
        Path("model.tmp").write_text("trial")
        Path("model.tmp").replace("out/model.pte")
        torch.save(torch.ones(1), "weights.pt")
        save_file({"weight": torch.ones(1)}, "weights.safetensors")
        with Path("log.txt").open("a") as log:
            log.write(" and trial")
        with pytest.raises(PermissionError):
            rmtree("out")
        return Path("out/model.pte").read_text(), Path("log.txt").read_text(), add_row()

    assert isolated(script, 60) == ("trial", "own and trial", 2)
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before
