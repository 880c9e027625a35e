"""What the check for NaN and infinity adds to encoding: `python -m benchmarks.guard [RECIPE ...]`.

Each delta is encoded on one thread with the check and without it, in alternating order. The
figure is the median, over all pairs, of the extra time.
"""

import statistics
import sys
from dataclasses import replace

from benchmarks.codec import encoder_for, time_encoding
from benchmarks.workloads import Training
from wdcp.codec.encoder import Parent
from wdcp.codec.workers import Workers
from wdcp.training.save.flatten import Flattener
from wdcp.training.save.snapshots import SnapshotPool


def extra_time(recipe: str, steps: int = 5, pairs: int = 20) -> float:
    run, snapshots, ratios = Training(recipe, width=512, layers=2), SnapshotPool(), []
    with Workers(1) as workers:
        for step in range(-10, steps):
            run.step()
            checked, parent, _ = snapshots.take(Flattener(run.state))
            bundles = {key: replace(each, checked=0) for key, each in checked.bundles.items()}
            both = [checked, replace(checked, bundles=bundles)]
            for pair in range(pairs if step >= 0 else 0):
                seconds = {
                    side: time_encoding(encoder_for(1, both[side], parent, workers))
                    for side in (pair % 2, 1 - pair % 2)
                }
                ratios.append(seconds[0] / seconds[1])
            time_encoding(part := encoder_for(step + 10, checked, parent, workers))
            snapshots.set_parent(Parent(part.chunks, {}, part.name, checked.bundles))
    return statistics.median(ratios) - 1


if __name__ == "__main__":
    for name in sys.argv[1:] or ("fp32", "amp-clip", "bf16"):
        print(f"{name:10}{extra_time(name):+.1%}", flush=True)
