"""What installing opdrift asks of an environment."""

import os
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from stories import TESTS


def test_no_requirement_could_replace_a_users_build():
    asked = [each for each in map(Requirement, metadata.requires("opdrift")) if each.name in ("torch", "executorch")]
    assert asked and not any(each.specifier for each in asked)


@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "aarch64-unknown-linux-gnu"])
def test_all_extras_resolve_on_arm_hosts_without_an_old_executorch(platform):
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--extra", "all", "--python-version", "3.12"]
    command += ["--python-platform", platform, "--constraint", "constraints.txt", "pyproject.toml"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}  # the least that ExecuTorch's wheel takes
    done = subprocess.run(command, cwd=TESTS.parent, env=environment, capture_output=True, text=True, timeout=300)
    assert "\nexecutorch==" in done.stdout, done.stderr
    assert ("\ntosa-tools==" in done.stdout, "onnxruntime-qnn" in done.stdout) == ("linux" in platform, False)
