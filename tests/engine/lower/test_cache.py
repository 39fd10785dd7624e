"""The cache of lowerings: what reuses one, what must not, and what happens to a damaged or full cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from stories import HEALTHY, RESIZE, blamed, marked

import opdrift
from opdrift.core import reads
from opdrift.engine.lower.cache import LoweringCache, is_patched


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDRIFT_CACHE", str(folder := tmp_path / "cache"))
    for number in range(2):
        torch.save(torch.randn(1, 4, 9, 11, generator=torch.Generator().manual_seed(number)), tmp_path / f"{number}.pt")
    return folder


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_new_samples_and_tolerances_skip_the_lowering_and_change_nothing(cache, model_file, check, target):
    model, data = model_file(RESIZE), ("--calibration", "0.pt", "--inputs")
    assert not check(model, target, "int8", *data, "0.pt").cached
    reused = check(model, target, "int8", *data, "1.pt", "--min-sqnr", "10")
    fresh = check(model, target, "int8", *data, "1.pt", "--min-sqnr", "10", "--no-cache")
    assert (reused.cached, fresh.cached) == (True, False)
    assert blamed(reused) == [("backend", marked(model), "argument-ignored")]
    assert replace(reused, cached=False) == fresh


def test_whatever_a_lowering_depends_on_makes_it_anew(cache):
    def cached(weight=1.0, slope=0.1, scale=1.0, precision="int8"):
        torch.manual_seed(0)
        model, rows = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LeakyReLU(slope)).eval(), torch.ones(1, 4)
        model[0].weight.data[3, 3] = weight
        return opdrift.check(model, rows, target="xnnpack", precision=precision, calibration=[rows * scale]).cached

    changes = [{}, {"weight": 1.0001}, {"slope": 0.1 + 1e-9}, {"scale": 2.0}, {"precision": "fp32"}, {}]
    assert [cached(**change) for change in changes] == [False] * 5 + [True]


def test_an_axis_without_a_bound_is_planned_for_its_own_example(cache):
    model, shapes = torch.nn.Linear(8, 8).eval(), ({0: torch.export.Dim.AUTO},)
    reports = [opdrift.check(model, torch.ones(rows, 8), target="xnnpack", dynamic_shapes=shapes) for rows in (4, 32)]
    assert [(report.cached, report.verdict) for report in reports] == [(False, "clean")] * 2
    assert "for at most the example's 32" in reports[1].notes[-1]


def test_a_line_that_moved_is_named_where_it_now_is(cache, model_file, check):
    check(model_file(RESIZE), "xnnpack", "fp32")
    moved = model_file("\n    pass" + RESIZE)
    assert blamed(check(moved, "xnnpack", "fp32"))[0][1] == marked(moved)


def test_an_edited_package_and_a_patched_backend_are_noticed(tmp_path, monkeypatch):
    (tmp_path / "vendor").mkdir()
    (source := tmp_path / "vendor/__init__.py").write_text("steps = 1")
    before = reads.mark(source.parent)
    source.write_text("steps = 22")
    assert reads.mark(source.parent) != before

    from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend

    assert not is_patched()
    monkeypatch.setattr(XnnpackBackend, "preprocess", staticmethod(lambda program, specs: None))
    assert is_patched()


def test_a_damaged_entry_is_made_again(cache, model_file, check):
    check(model := model_file(HEALTHY), "xnnpack", "fp32")
    (entry,) = cache.iterdir()
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)
    reports = [check(model, "xnnpack", "fp32") for _ in range(2)]
    assert [(report.verdict, report.cached) for report in reports] == [("clean", False), ("clean", True)]


@pytest.mark.parametrize("place", ["off", "0.pt/below-a-file"])
def test_without_a_usable_cache_a_check_goes_on(cache, model_file, check, monkeypatch, tmp_path, place):
    monkeypatch.setenv("OPDRIFT_CACHE", place)
    assert [check(model_file(HEALTHY), "xnnpack", "fp32").cached for _ in range(2)] == [False, False]
    assert not (tmp_path / "off").exists()


def test_the_entries_that_were_used_longest_ago_give_way(tmp_path):
    store, entry = LoweringCache(tmp_path, most_bytes=250_000), torch.zeros(25_000)
    (tmp_path / "notes.txt").write_text("not the cache's")
    for name in "ab":
        store.put(name, entry)
        os.utime(next(tmp_path.glob(f"{name}-*")), (0, 0))
    assert store.get("a") is not None
    store.put("c", entry)
    store.put("too-large", torch.zeros(70_000))
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "c", "n"]


def test_runs_at_the_same_time_get_a_whole_entry_or_none(tmp_path):
    store = LoweringCache(tmp_path, most_bytes=250_000)

    def use(number):
        store.put(str(number % 4), torch.full((25_000,), float(number % 4)))
        found = store.get(str((number + 1) % 4)), store.get(str(number % 4))
        return [set(entry.tolist()) == {(number + 1 - n) % 4} for n, entry in enumerate(found) if entry is not None]

    with ThreadPoolExecutor(4) as pool:
        reads = [right for each in pool.map(use, range(80)) for right in each]
    assert reads and all(reads)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= store.most_bytes
