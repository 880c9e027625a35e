"""Times a training job to its end under seeded kills, with its bucket behind a slow link."""

import argparse
import importlib.util
import os
import socket
import sys
from pathlib import Path

from benchmarks.finish import lives, plan, report, tools
from benchmarks.finish.lives import Job, Setup
from benchmarks.finish.processes import preload
from benchmarks.finish.tools import Intervals, Tool
from benchmarks.servers import loopback_bucket
from benchmarks.slow_link import SlowLink

_TOOLS = {
    "wdcp-staging": tools.StagedWdcp,
    "wdcp": tools.Wdcp,
    "torch.save": tools.TorchSave,
    "async_save": tools.AsyncSave,
}
_DLROVER = "dlrover"
_UNBROKEN = "no saves, no kills"


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finish", description=__doc__)
    names = [*_TOOLS, _DLROVER]
    parser.add_argument("--tools", nargs="+", choices=names, default=names)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=156, help="the model's width")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--machines", type=int, default=2, help="kills that lose the machine too")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rate", type=float, default=10, help="the link's rate, in MB/s")
    parser.add_argument("--round-trip", type=float, default=30, help="in ms")
    parser.add_argument("--plot", type=Path, help="where to draw the plot")
    options = parser.parse_args()
    if not 0 <= options.machines <= options.kills <= options.steps // 4:
        parser.error("--machines may be at most --kills, and that at most a quarter of --steps.")
    for module, needed in ((_DLROVER, _DLROVER in options.tools), ("matplotlib", options.plot)):
        if needed and not importlib.util.find_spec(module):
            parser.error(f"{module} is missing. Install benchmarks/requirements.txt.")
    return options


def _isolate() -> None:
    """Start again in a network namespace that has only loopback, unless this is one."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        unshare = ["unshare", "--map-root-user", "--net"]
        with_loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        os.execvp("unshare", [*unshare, *with_loopback, sys.executable, *sys.orig_argv[1:]])


def _find_tool(name: str) -> type[Tool]:
    if name != _DLROVER:
        return _TOOLS[name]
    from benchmarks.finish.flash import Flash

    return Flash


def _choose_intervals(
    name: str, job: Job, url: str, step_seconds: float, kills: list[plan.Kill]
) -> Intervals:
    """Measure the tool's saves, and return the intervals at which it should waste least."""

    def measure(every: int) -> plan.SaveCost:
        cost = lives.save_cost(job, Setup(_find_tool(name), f"{url}-{every}", Intervals(every)))
        print(f"{name}, every {every}: {cost}", file=sys.stderr)
        return cost

    if name == "wdcp-staging":
        return Intervals(1)
    # Only wdcp's saves are cheaper when they are consecutive.
    costs = [measure(1), measure(2)] if name == "wdcp" else [measure(1)]
    upload = None
    if name == _DLROVER:
        stall, latency = costs[0]
        upload = plan.best_upload_interval(latency / step_seconds, kills)
        costs = [plan.SaveCost(stall, latency=stall)]  # A save to memory is done when it returns.
    return Intervals(plan.best_interval(costs, job.steps, step_seconds, len(kills)), upload)


def _compare(options: argparse.Namespace, bucket: str) -> dict[str, lives.Outcome]:
    job = Job(options.steps, options.width, options.layers)
    unsaved = Setup(lives.Unsaved, "", Intervals(job.steps))
    lives.finish(job._replace(steps=1), unsaved, [])  # This waits for the imports.
    unbroken = lives.finish(job, unsaved, [])
    step_seconds = unbroken.seconds[lives.USEFUL] / job.steps
    kills = plan.draw_kills(job.steps, options.kills, options.machines, step_seconds, options.seed)
    print(*kills, sep="\n", file=sys.stderr)
    print(report.HEADER, report.table_row(_UNBROKEN, None, unbroken), sep="\n", flush=True)

    outcomes = {_UNBROKEN: unbroken}
    for name in options.tools:
        intervals = _choose_intervals(name, job, f"{bucket}/trial-{name}", step_seconds, kills)
        setup = Setup(_find_tool(name), f"{bucket}/{name}", intervals)
        outcomes[name] = lives.finish(job, setup, kills)
        if outcomes[name].digest != unbroken.digest:
            sys.exit(f"{name} did not end with the state of the unbroken run.")
        print(report.table_row(name, intervals, outcomes[name]), flush=True)
    return outcomes


def main() -> None:
    options = _parse()
    if _DLROVER in options.tools:
        _isolate()  # DLRover has clients for cluster services.
    preload(lives.__name__, *(_find_tool(name).__module__ for name in options.tools))
    with loopback_bucket() as bucket:
        server = os.environ["AWS_ENDPOINT_URL"]
        with SlowLink(server, options.rate * 1e6, options.round_trip / 1e3) as link:
            os.environ["AWS_ENDPOINT_URL"] = f"http://{link.address}"
            outcomes = _compare(options, bucket)
    if options.plot:
        title = (
            f"{options.steps} steps, {options.kills} kills ({options.machines} with the machine "
            f"lost), S3 at {options.rate:g} MB/s and {options.round_trip:g} ms"
        )
        report.plot(outcomes, title, options.plot)


if __name__ == "__main__":
    main()
