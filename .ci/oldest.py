"""Prints the lowest versions that pyproject.toml allows, for `make test-oldest` to install.

With `conda`, it prints the packages that come from conda-forge. With `pip EXTRA...`, it prints
constraints for the core, those extras and the test tools.
"""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def lower_bounds(extras: list[str]) -> dict[str, str]:
    """Return the lower bound of each package that the core or one of these extras requires."""
    optional = [one for extra in extras for one in PROJECT["optional-dependencies"][extra]]
    bounds: dict[str, str] = {}
    for requirement in PROJECT["dependencies"] + optional:
        if not (match := re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement)):
            sys.exit(f"Give {requirement} a lower bound in pyproject.toml, as in name>=1.2.")
        name, version = match.groups()
        if bounds.setdefault(name, version) != version:
            sys.exit(f"These extras have different lower bounds for {name}. Test them apart.")
    return bounds


def conda_packages() -> list[str]:
    """Return Python and torch. An old torch from PyPI would bring gigabytes of CUDA with it."""
    python = PROJECT["requires-python"].removeprefix(">=")
    torch = lower_bounds(["torch"])["torch"]
    return [f"python={python}", "pip", f"pytorch=={torch}=cpu_generic*"]


def pip_constraints(extras: list[str]) -> list[str]:
    """Return the pins of constraints.txt, with the lower bounds added or taking their place."""
    pins = re.findall(r"^([\w.-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    return [f"{name}=={version}" for name, version in (dict(pins) | lower_bounds(extras)).items()]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["conda"]:
            print(*conda_packages(), sep="\n")
        case ["pip", *extras]:
            print(*pip_constraints(extras), sep="\n")
        case _:
            sys.exit(__doc__)
