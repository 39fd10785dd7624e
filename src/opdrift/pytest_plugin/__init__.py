"""The pytest plugin. Every pytest run loads it, so all but its hooks is imported when a test asks for the fixture."""

import logging
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from opdrift.pytest_plugin.index import FolderNames, Index

if TYPE_CHECKING:
    from opdrift.pytest_plugin.fixture import Opdrift

_FIXTURE = "opdrift"
_TARGET = "_opdrift_target"
_WHEN = ("failed", "always", "never")

_NAMES = pytest.StashKey[FolderNames]()
_CHECKER = pytest.StashKey["Opdrift"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opdrift")
    group.addoption(
        "--opdrift-target",
        action="append",
        default=[],
        metavar="T[:P]",
        help="run each test that uses the opdrift fixture on this target, in place of its own; repeat or use commas",
    )
    when = "which tests leave a bundle (default: failed, or always at log level DEBUG)"
    where = "where bundles go (default: .outputs)"
    group.addoption("--opdrift-gather", choices=_WHEN, help=when)
    group.addoption("--opdrift-out", metavar="DIR", help=where)
    group.addoption("--opdrift-seed", type=int, default=0, metavar="N", help="torch's seed before each such test")
    strict = {"dest": "opdrift_strict", "default": None}
    group.addoption("--opdrift-strict", action="store_true", help="fail every incomplete check", **strict)
    group.addoption("--opdrift-no-strict", action="store_false", help="let an incomplete check pass", **strict)
    parser.addini("opdrift_gather", when)
    parser.addini("opdrift_out", f"{where}, relative to the root directory")


def pytest_configure(config: pytest.Config) -> None:
    if config.getini("opdrift_gather") not in ("", *_WHEN):
        raise pytest.UsageError(f"opdrift_gather must be one of {', '.join(_WHEN)}.")
    _targets(config)
    config.stash[_NAMES] = FolderNames()
    if not hasattr(config, "workerinput"):  # under xdist, only the controller writes shared files
        config.pluginmanager.register(Index(config), "opdrift-index")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _TARGET in metafunc.fixturenames and (targets := _targets(metafunc.config)):
        metafunc.parametrize(_TARGET, targets, indirect=True)


def pytest_itemcollected(item: pytest.Item) -> None:
    if _TARGET in getattr(item, "fixturenames", ()):
        item.config.stash[_NAMES].expect(item)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    # Before any fixture, so that a test's weights do not depend on the tests before it, and its own seed wins.
    if _TARGET in getattr(item, "fixturenames", ()):
        from opdrift.core import worker
        from opdrift.engine.capture import handover

        worker.most_warm = 3  # tests take turns on their targets
        handover.seed(item.config.getoption("opdrift_seed"))


@pytest.hookimpl(hookwrapper=True)  # pluggy has `wrapper` only since 1.1
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    outcome = yield
    if checker := item.stash.get(_CHECKER, None):
        checker.settle(outcome.get_result())
        if call.when == "teardown":
            del item.stash[_CHECKER]


@pytest.fixture(name=_TARGET)
def _target(request: pytest.FixtureRequest) -> str | None:
    return getattr(request, "param", None)


@pytest.fixture(name=_FIXTURE)
def _opdrift(request: pytest.FixtureRequest, _opdrift_target: str | None) -> "Opdrift":
    """`opdrift.assert_matches(model, inputs, target=...)` fails with a diagnosis, and gathers the evidence."""
    from opdrift.pytest_plugin.fixture import Opdrift

    item, config = request.node, request.config
    item.stash[_CHECKER] = checker = Opdrift(
        item, config.stash[_NAMES].of(item), _opdrift_target, lambda: _when(config)
    )
    return checker


def _when(config: pytest.Config) -> str:
    given = (config.getoption(name, None) for name in ("log_level", "log_cli_level"))
    # The root logger also knows of levels from the ini file and from `caplog.set_level`.
    debugging = any(str(level).upper() in ("DEBUG", "10") for level in given) or logging.root.isEnabledFor(
        logging.DEBUG
    )
    return str(
        config.getoption("opdrift_gather") or ("always" if debugging else config.getini("opdrift_gather") or "failed")
    )


def _targets(config: pytest.Config) -> list[str]:
    given = [part.strip() for value in config.getoption("opdrift_target") for part in value.split(",")]
    if given:
        from opdrift.core import targets
        from opdrift.core.errors import BadInput

        try:
            for target, _, precision in (entry.partition(":") for entry in given):
                targets.recipe_for(target, precision or None)
        except BadInput as error:
            raise pytest.UsageError(f"--opdrift-target: {error}") from None
    return list(dict.fromkeys(given))
