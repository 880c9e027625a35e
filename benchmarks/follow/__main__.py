"""Measures following distilgpt2's fine-tuning in bfloat16, through a real server.

python -m benchmarks.follow
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import mean, median

from benchmarks.compare.jobs import FineTune, Job
from benchmarks.follow import crowd, sizes
from benchmarks.follow.crowd import Crowd
from benchmarks.servers import Server
from benchmarks.workloads import Training

MB = 1_000_000
RATES = 1e-6, 2e-5, 6e-4
# Adam's first steps are larger than its later ones.
WARM_UP_STEPS = 6


def make_job(tiny: bool, rate: float) -> Job:
    job: Job = (
        Training("fp32", width=32, layers=1)
        if tiny
        else FineTune(lora=False, batch=(2, 64), fused=True)
    )
    job.state["optimizer"].param_groups[0]["lr"] = rate
    if scheduler := job.state.get("scheduler"):
        scheduler.base_lrs = [rate]
    return job


@contextmanager
def new_server(folder: str | None) -> Iterator[Server]:
    with (
        tempfile.TemporaryDirectory(prefix="wdcp-follow-", dir=folder) as store,
        Server(store, "--metrics", "127.0.0.1:0", "--memory", "6GB") as server,
    ):
        yield server


def show_sizes(tiny: bool, steps: int, folder: str | None) -> None:
    print(f"MB for each step in bfloat16: the mean of {steps}, after {WARM_UP_STEPS + 1} others")
    headings = "Rate", "Weights", "Changed", "Pushed", "Pairs", "XOR+zstd", "Pairs/us", "XOR/us"
    print(*(f"{heading:>9}" for heading in headings))
    for rate in RATES:
        job = make_job(tiny, rate)
        for _ in range(WARM_UP_STEPS):
            job.step()
        with new_server(folder) as server:
            measured = list(sizes.measure(server, "sizes", job, steps))
        weights, changed, pushed, pairs, xor = map(mean, zip(*measured, strict=True))
        print(
            f"{rate:9g} {2 * weights / MB:9.1f} {changed / weights:9.2%}",
            *(f"{size / MB:9.3f}" for size in (pushed, pairs, xor)),
            *(f"{size / pushed:8.2f}x" for size in (pairs, xor)),
            flush=True,
        )


def show_crowds(tiny: bool, followers: int, saves: int, folder: str | None) -> None:
    crowds = {
        "1 follower": Crowd(1),
        f"{followers}, one frozen": Crowd(followers, frozen=True),
        "1 that only receives": Crowd(1, decode=False),
        f"{followers} that only receive, one frozen": Crowd(followers, frozen=True, decode=False),
        "no follower": Crowd(0),
    }
    print(f"Seconds until a save is durable: the median of {saves}. The target is 1.2x.")
    with new_server(folder) as server:
        outcomes = crowd.measure(server, make_job(tiny, RATES[1]), [*crowds.values()], saves)
        with_one = 0.0
        for name, (seconds, held, followed) in zip(crowds, outcomes, strict=True):
            with_one = median(seconds) if crowds[name].followers == 1 else with_one
            print(
                f"  {name}: {median(seconds):.3f} (from {min(seconds):.3f} to {max(seconds):.3f}), "
                f"{median(seconds) / with_one:.2f}x that with one follower"
            )
            if followed:
                print(f"    each live follower got {min(followed)} to {max(followed)} of the steps")
            print("    the server's MB after each save:", *(n // MB for n in held), flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--part", choices=["sizes", "crowds"], help="by default, both")
    parser.add_argument("--tiny", action="store_true", help="use a tiny model, to try this out")
    parser.add_argument("--steps", type=int, default=2, help="to measure at each rate")
    parser.add_argument("--saves", type=int, default=7, help="to time with each crowd")
    parser.add_argument("--followers", type=int, default=16)
    parser.add_argument("--folder", help="on the disk to use; by default a temporary one")
    given = parser.parse_args(arguments)
    if min(given.steps, given.saves, given.followers - 1) < 1:
        parser.error("It takes at least one step, one save and two followers.")
    if given.part != "crowds":
        show_sizes(given.tiny, given.steps, given.folder)
    if given.part != "sizes":
        show_crowds(given.tiny, given.followers, given.saves, given.folder)


if __name__ == "__main__":
    main()
