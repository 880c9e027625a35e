"""The `wdcp demo` command, which trains through a real server, is killed, and resumes."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from wdcp import flags
from wdcp.cli.options import Json
from wdcp.cli.output import print_json, print_table, progress_bar, say, size
from wdcp.errors import UsageError, WdcpError
from wdcp.history import plan
from wdcp.repository.client import Run

_SERVER_FLAGS = ("--listen", "127.0.0.1:0", "--log-level", "warning")


@dataclass
class _Outcome:
    losses: dict[int, float] = field(default_factory=dict)
    digest: str = ""
    full_bytes: int = 0


def demo(
    steps: Annotated[
        int, typer.Option(metavar="N", parser=flags.count(10, 10_000), help="How long to train.")
    ] = 120,
    as_json: Json = False,
) -> None:
    """Kill a trainer that saves every step, resume it, and compare it with an unbroken run."""
    if not find_spec("torch"):
        raise UsageError("The demo trains a model. Install wdcp with its `torch` extra.")
    with (
        tempfile.TemporaryDirectory(prefix="wdcp-demo-") as store,
        _process("wdcp_server", "--store", store, *_SERVER_FLAGS) as (_, lines),
    ):
        if not (ready := next(lines, "")):
            raise WdcpError("The demo's server did not start; its error is above.")
        with Run.open(f"wdcp://{ready.split()[-1]}/demo") as run:
            results = _experiment(run, steps, (lambda _: None) if as_json else say)
    (print_json if as_json else _print_results)(results)
    if not results["equal"]:
        raise typer.Exit(1)


def _experiment(run: Run, steps: int, announce: Callable[[str], None]) -> dict[str, Any]:
    stored: dict[int, int] = {}

    def note_saves() -> None:
        # Retention deletes steps as the run goes on, so record each one while it is listed.
        catalog = run.head().catalog
        stored.update({ckpt.step: plan.stored_bytes(catalog, ckpt) for ckpt in catalog.checkpoints})

    announce(f"1/3 Training a small GPT for {steps} steps, with no checkpoints.")
    unbroken = _train(steps)
    announce(f"2/3 Training it again, saving every step to {run.name}, until SIGKILL.")
    killed = _train(steps, run.name, on_line=note_saves, kill_at=steps * 5 // 8)
    catalog = run.head().catalog
    announce(f"3/3 Killed after step {max(killed.losses)}. Running the same script again.")
    resumed = _train(steps, run.name, on_line=note_saves)
    resumed_at = min(resumed.losses) - 1
    same_losses = killed.losses | resumed.losses == unbroken.losses
    return {
        "equal": same_losses and resumed.digest == unbroken.digest,
        "killed_after_step": max(killed.losses),
        "resumed_at_step": resumed_at,
        "steps_lost": max(killed.losses) - resumed_at,
        "deltas_replayed": plan.replay(catalog, plan.find(catalog, resumed_at)),
        "saves": len(stored),
        "stored_bytes": sum(stored.values()),
        "torch_save_bytes": len(stored) * unbroken.full_bytes,
        "first_loss": unbroken.losses[1],
        "last_loss": resumed.losses[steps],
    }


def _train(
    steps: int, *url: str, on_line: Callable[[], None] = lambda: None, kill_at: int | None = None
) -> _Outcome:
    outcome = _Outcome()
    with (
        _process("wdcp.cli.demo.trainer", str(steps), *url) as (process, lines),
        progress_bar("Training") as progress,
    ):
        for event in map(json.loads, lines):
            if "digest" in event:
                outcome.digest, outcome.full_bytes = event["digest"], event["full_bytes"]
            else:
                progress(event["step"] - max(outcome.losses, default=0), steps)
                outcome.losses[event["step"]] = event["loss"]
                if event["step"] == kill_at:
                    process.kill()
            on_line()
    if not (outcome.digest or kill_at in outcome.losses):
        raise WdcpError("The demo's trainer failed; its error is above.")
    return outcome


@contextmanager
def _process(module: str, *arguments: str) -> Iterator[tuple[subprocess.Popen[str], Iterator[str]]]:
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, iter(process.stdout or ())
        finally:
            process.kill()


def _print_results(results: dict[str, Any]) -> None:
    ratio = results["torch_save_bytes"] / results["stored_bytes"]
    rows = {
        "Weights, moments and every loss": "equal, bit for bit" if results["equal"] else "DIFFER",
        "Loss": f"{results['first_loss']:.3f} to {results['last_loss']:.3f}",
        "Steps lost": f"{results['steps_lost']} (resumed at step {results['resumed_at_step']})",
        "Deltas replayed": results["deltas_replayed"],
        f"Written by {results['saves']} saves": f"{size(results['stored_bytes'])}, bases included",
        "As many full checkpoints": f"{size(results['torch_save_bytes'])}, {ratio:.1f} times that",
    }
    print()
    print_table(["Against the unbroken run", "Measured"], rows.items())
