"""JAX may look for a cluster, so its tests run in a pytest of their own, with only loopback.

To run some of the cases, set `JAX_CASES` to what `-k` would take.
"""

import os
import subprocess
import sys

import pytest

from tests.conftest import compile_kernels
from tests.helpers import ROOT

# Without the usual conftest and plugins, nothing imports torch.
_PYTEST = ["-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"]
_VARIABLES = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "pytest_timeout,tests.integrations.jax.fixtures",
}


def test_the_cases_pass_without_a_network_and_without_torch(tmp_path):
    compile_kernels()
    cases = sorted(ROOT.glob("tests/integrations/jax/cases_*.py"))
    cases += "-k", os.environ.get("JAX_CASES", "")
    done = subprocess.run(
        [sys.executable, "-m", "tests.isolated", *_PYTEST, f"--basetemp={tmp_path}", *cases],
        cwd=ROOT,
        env=os.environ | _VARIABLES,
        capture_output=True,
        text=True,
    )
    if done.stdout.startswith("Skipped"):
        pytest.skip("JAX needs a network namespace, and one cannot be made here")
    assert done.returncode == 0, done.stdout + done.stderr
