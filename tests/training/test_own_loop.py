"""The calls for code that owns its loop, and the manual's examples of them and of the options."""

import inspect
import re
import signal

import pytest
import torch

import wdcp
from tests.helpers import (
    ROOT,
    assert_same,
    catalog,
    no_warnings,
    replays,
    saved_form,
    snippets,
    steps,
    tiny,
)
from wdcp.integrations import toolkit

FRAMEWORK, INTEGRATION, SCRIPT = snippets("docs/integrating.md", "python")


class InjectedFailure(Exception):
    pass


def counter():
    return {"weights": torch.zeros(4), "count": 0}


def advance(state):
    state["weights"] += 1
    state["count"] += 1


def save_steps(url, total):
    state = counter()
    with wdcp.Checkpointer(url, state) as checkpoints:
        for _ in checkpoints.steps(total):
            advance(state)


def metrics(url):
    return {one.step: dict(one.metrics) for one in catalog(url).timeline}


def run_example(url, seed, *, fail_at=None, width=16, **options):
    """Return the example's last state, and how many steps it has trained."""
    names, logs = {}, []
    exec(FRAMEWORK + INTEGRATION, names)

    class Failing(names["Checkpoints"]):
        def after_step(self, step_logs):
            logs.append(step_logs)
            if len(logs) == fail_at:
                raise InjectedFailure
            super().after_step(step_logs)

    torch.manual_seed(seed)
    hooks = Failing(url, **options)
    with hooks.checkpointer:
        names["Trainer"](width).fit(3, hooks)
    return saved_form(hooks.state), len(logs)


@no_warnings()
def test_the_examples_script_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(FRAMEWORK + INTEGRATION + SCRIPT, {})

    assert steps("runs/integrated") == [1, *range(5, 13)]
    assert metrics("runs/integrated")[12].keys() == {"loss"}


@pytest.mark.parametrize(
    ("fail_at", "every", "resumed"),
    [(7, 1, 6), (5, 1, 4), (8, 5, 5)],
    ids=["within_an_epoch", "between_epochs", "between_saves"],
)
def test_the_example_resumes_to_an_equal_end(tmp_path, folder, fail_at, every, resumed):
    expected, total = run_example(tmp_path / "unbroken", seed=0)
    with pytest.raises(InjectedFailure):
        run_example(folder, seed=0, fail_at=fail_at, every=every)

    # The width differs, so the model fits only if `peek` has found the saved one.
    assert_same(run_example(folder, seed=1, width=4, every=every), (expected, total - resumed))
    assert_same(run_example(folder, seed=2, every=every), (expected, 0))


def test_start_loop_resumes_and_step_done_is_false_at_the_total(folder):
    save_steps(folder, 2)
    state = counter()
    with wdcp.Checkpointer(folder, state) as checkpoints:
        assert checkpoints.start_loop(7, every=3) == state["count"] == 2
        assert [checkpoints.step_done() for _ in range(5)] == [True] * 4 + [False]
        assert checkpoints.durable_step == 7

    assert steps(folder) == [1, 2, 3, 6, 7]


def test_start_loop_keeps_what_an_earlier_resume_skipped(folder):
    save_steps(folder, 2)
    state = counter()
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.resume(skip="count")
        assert checkpoints.start_loop() == 2

    assert_same(state, {"weights": torch.full((4,), 2.0), "count": 0})


def test_metrics_alone_do_not_force_a_save_but_save_report_and_stop_do(folder):
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        assert checkpoints.start_loop(every=100) == 0
        assert checkpoints.step_done({"loss": 1})
        assert checkpoints.step_done({"loss": 2}, save=True)
        checkpoints.report(score=30)
        assert checkpoints.step_done({"loss": 3})
        checkpoints.stop()
        assert not checkpoints.step_done()

    assert metrics(folder) == {2: {"loss": 2}, 3: {"loss": 3, "score": 30}, 4: {}}


def test_end_loop_saves_a_step_that_was_not_due(folder):
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        checkpoints.start_loop(every=100)
        checkpoints.step_done({"loss": 1})
        checkpoints.end_loop({"score": 2})
        assert checkpoints.durable_step == 1

    assert metrics(folder) == {1: {"loss": 1, "score": 2}}


@pytest.mark.parametrize("changed", [False, True])
def test_end_loop_saves_a_stored_step_again_only_if_it_changed(folder, changed):
    state = counter()
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.start_loop()
        checkpoints.step_done({"loss": 1})
        advance(state)
        checkpoints.end_loop({"score": 2}, changed=changed)

    assert wdcp.load(folder)["count"] == int(changed)
    assert metrics(folder) == {1: {"loss": 1, "score": 2} if changed else {"loss": 1}}


def test_end_loop_saves_what_was_reported_after_the_last_step(folder):
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        checkpoints.start_loop()
        checkpoints.step_done({"loss": 1})
        checkpoints.report(score=2)
        checkpoints.end_loop()

    assert metrics(folder) == {1: {"loss": 1, "score": 2}}


def test_end_loop_saves_nothing_if_no_step_was_done(folder):
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        checkpoints.start_loop()
        checkpoints.end_loop()

    assert steps(folder) == []


def test_end_loop_makes_an_approximate_step_exact(folder):
    training = tiny()
    with wdcp.Checkpointer(folder, training.state, tolerance=0.25) as checkpoints:
        checkpoints.start_loop()
        for _ in range(3):
            training.step()
            checkpoints.step_done()
        checkpoints.wait()
        assert [one.exact for one in catalog(folder).timeline] == [True, False, False]
        checkpoints.end_loop()

    assert [one.exact for one in catalog(folder).timeline] == [True, False, True]
    assert_same(wdcp.load(folder), saved_form(training.state))


@pytest.mark.parametrize("call", ["step_done", "end_loop", "stop"])
def test_a_call_before_start_loop_is_refused(folder, call):
    with (
        wdcp.Checkpointer(folder, counter()) as checkpoints,
        pytest.raises(wdcp.UsageError, match=r"start_loop\(\)"),
    ):
        getattr(checkpoints, call)()


@pytest.mark.parametrize("ending", ["step_done", "end_loop", "resume", "close"])
def test_step_done_is_refused_once_the_loop_is_over(folder, ending):
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        checkpoints.start_loop(2)
        checkpoints.step_done()
        getattr(checkpoints, ending)()
        with pytest.raises(wdcp.UsageError, match=r"start_loop\(\)|leave the loop|is closed"):
            checkpoints.step_done()

    assert steps(folder) == ([1, 2] if ending == "step_done" else [1])


def test_a_run_that_has_reached_its_total_takes_no_step(folder):
    save_steps(folder, 2)
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        assert checkpoints.start_loop(2) == 2
        with pytest.raises(wdcp.UsageError):
            checkpoints.step_done()


@pytest.mark.parametrize(("call", "saved"), [("step_done", 2), ("end_loop", 1)])
def test_a_signal_makes_the_step_durable_and_exits(folder, call, saved):
    before = signal.getsignal(signal.SIGUSR1)
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        checkpoints.start_loop(every=100, signals=[signal.SIGUSR1])
        checkpoints.step_done()
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(SystemExit) as caught:
            getattr(checkpoints, call)()

        assert caught.value.code == 128 + signal.SIGUSR1
        assert steps(folder) == [saved]
        assert signal.getsignal(signal.SIGUSR1) == before


def test_peek_at_a_new_run_is_none(folder):
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        assert checkpoints.peek("count") is None


def test_peek_reads_the_named_entries_that_exist_and_loads_nothing(folder):
    save_steps(folder, 3)
    state = counter()
    torch.rand(1)
    random = torch.get_rng_state()
    with wdcp.Checkpointer(folder, state) as checkpoints:
        entries = ("weights", "count")
        assert checkpoints.peek() == wdcp.Preview(3, entries, {})
        assert checkpoints.peek(["count", "missing"]) == wdcp.Preview(3, entries, {"count": 3})
        assert_same(checkpoints.peek("weights").state, {"weights": torch.full((4,), 3.0)})
        with pytest.raises(wdcp.ConflictError, match=r"resume\(\)"):
            checkpoints.save(4)

    assert_same((state, torch.get_rng_state()), (counter(), random))


def test_peek_falls_back_from_a_missing_part_as_resume_does(folder):
    save_steps(folder, 3)
    (folder / "parts" / catalog(folder).timeline[-1].parts[0]).unlink()
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        assert checkpoints.peek().step == checkpoints.resume() == 2


def test_peek_finds_damage_only_in_the_tensors_that_it_reads(folder):
    save_steps(folder, 3)
    part = folder / "parts" / catalog(folder).timeline[-1].parts[0]
    data = part.read_bytes()
    part.write_bytes(bytes(byte ^ 0xFF for byte in data[:8]) + data[8:])
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        assert checkpoints.peek("count").step == 3
        assert checkpoints.peek("weights").step == checkpoints.resume() == 2


def test_peek_does_not_disturb_saving(folder):
    training = tiny()
    with wdcp.Checkpointer(folder, training.state) as checkpoints:
        checkpoints.start_loop()
        for step in range(1, 6):
            training.step()
            checkpoints.step_done()
            preview = checkpoints.peek("model")
            # The save of this step may still be in flight.
            assert (preview.step if preview else 0) in (step - 1, step)
        checkpoints.end_loop()

    assert replays(folder) == {1: 0, 2: 1, 3: 2, 4: 3, 5: 4}
    assert_same(wdcp.load(folder), saved_form(training.state))


def test_the_toolkit_splits_options_filters_logs_and_unwraps():
    options = {"every": 2, "window": 3, "signals": []}
    assert toolkit.split_options(options) == ({"window": 3}, {"every": 2, "signals": []})
    logs = {"loss": torch.tensor(0.5), "phase": "train", "norms": torch.ones(2), 7: 1.0}
    assert toolkit.numeric_metrics(logs) == {"loss": 0.5}
    model = torch.nn.Linear(1, 1)
    assert toolkit.unwrap(torch.nn.DataParallel(model)) is model


def option_examples(heading, function, **names):
    """Evaluate the examples under a heading of the API page, and check that none is missing."""
    section = (ROOT / "docs/api.md").read_text().partition(f"# {heading}")[2].partition("\n#")[0]
    cells = re.findall(r"^\| `(\w+=.*?)` \|", section, re.MULTILINE)
    examples = [eval(f"dict({cell})", {"signal": signal, **names}) for cell in cells]
    parameters = inspect.signature(function).parameters.values()
    optional = {one.name for one in parameters if one.default is not one.empty}
    assert {name for example in examples for name in example} == optional
    return examples


def test_each_option_of_a_checkpointer_has_an_example_that_works(tmp_path):
    for number, example in enumerate(option_examples("Options", wdcp.Checkpointer)):
        with wdcp.Checkpointer(tmp_path / str(number), counter(), **example) as checkpoints:
            assert checkpoints.save(1).result() == 1


def test_each_option_of_a_loop_has_an_example_that_works(folder):
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        for example in option_examples("Loop options", wdcp.Checkpointer.steps):
            assert checkpoints.start_loop(**example) == 0


def test_each_option_of_load_has_an_example_that_works(folder):
    model = torch.nn.ModuleDict({"body": torch.nn.Linear(1, 1)})
    with wdcp.Checkpointer(folder, {"model": model}) as checkpoints:
        checkpoints.save(95)

    for example in option_examples("`load(", wdcp.load, model=model):
        assert "model" in wdcp.load(folder, **example)


def test_the_picture_of_the_window_shows_what_a_run_keeps(folder):
    (options,) = re.findall(r"18 saves, with `(.*?)`", (ROOT / "docs/concepts.md").read_text())
    training = tiny()
    with wdcp.Checkpointer(folder, training.state, **eval(f"dict({options})")) as checkpoints:
        for _ in checkpoints.steps(18):
            training.step()

    assert replays(folder) == {6: 0, 11: 0, 13: 2, 14: 3, 15: 4, 16: 0, 17: 1, 18: 2}
    assert len(list((folder / "parts").iterdir())) == 9  # Step 12's file stays too.


def test_a_loop_that_was_stopped_is_not_marked_as_finished(folder):
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        checkpoints.start_loop(100)
        checkpoints.stop()
        checkpoints.step_done()
        checkpoints.end_loop(changed=True)

    assert not catalog(folder).finished


def test_steps_catches_no_signal_until_it_is_iterated(folder):
    with wdcp.Checkpointer(folder, counter()) as checkpoints:
        checkpoints.steps(3, signals=[signal.SIGUSR2])

        assert signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL
