"""A property test over histories and settings, through the public interface."""

import tempfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wdcp
from tests.helpers import assert_same, files, replays, saved_form
from wdcp.reader.parts import PartReader

EVENTS = st.sampled_from(["nudge"] * 5 + ["skip steps", "nothing", "scramble", "resize", "restart"])


def apply(event, state, rng):
    if event in ("nudge", "skip steps"):
        state["weights"] += rng.standard_normal(state["weights"].size, np.float32) * 1e-4
    elif event == "scramble":
        state["weights"][:] = rng.standard_normal(state["weights"].size)
    elif event == "resize":
        state["extra"] = rng.integers(0, 9, rng.integers(0, 500))
    state["events"] += 1


def load_counting_deltas(url, step):
    """The state, and how many parts beyond the base had their index read."""
    with mock.patch.object(
        PartReader, "open", autospec=True, side_effect=PartReader.open
    ) as opened:
        restored = wdcp.load(url, step)
    return restored, len({call.args[1] for call in opened.call_args_list}) - 1


@pytest.mark.slow
@settings(max_examples=25)
@given(
    events=st.lists(EVENTS, min_size=8, max_size=40),
    window=st.integers(1, 6),
    max_replay=st.integers(0, 5),
    keep_older=st.integers(0, 3),
)
def test_kept_steps_restore_exactly_within_bounds(events, window, max_replay, keep_older):
    rng = np.random.default_rng(0)
    state = {
        "weights": rng.standard_normal(70_000, np.float32),
        "frozen": rng.standard_normal(70_000, np.float32),
        "extra": np.zeros(0, np.int64),
        "events": 0,
    }
    saved, step = {}, 0
    # The window, the chain behind its oldest step, the older bases, and the frozen array.
    most_bytes = (window + max_replay + keep_older + 2) * (state["weights"].nbytes + 16_000)
    with tempfile.TemporaryDirectory() as url:
        options = {"window": window, "max_replay": max_replay, "keep_older": keep_older}
        checkpoints = wdcp.Checkpointer(url, state, **options)
        for event in events:
            if event == "restart" and saved:
                checkpoints.close()
                checkpoints = wdcp.Checkpointer(url, state)
                assert checkpoints.resume() == step
            apply(event, state, rng)
            step += 7 if event == "skip steps" else 1
            checkpoints.save(step).result()
            saved[step] = saved_form(state)
            assert sum(map(len, files(url).values())) <= most_bytes
        checkpoints.close()

        kept = replays(url)
        assert list(kept)[-window:] == list(saved)[-window:]
        assert len(kept) <= window + keep_older
        for step, replay in kept.items():
            restored, deltas_read = load_counting_deltas(url, step)
            assert_same(restored, saved[step])
            assert 0 <= deltas_read <= replay <= max_replay
