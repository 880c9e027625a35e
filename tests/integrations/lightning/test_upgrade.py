"""A Lightning whose private names have changed. The names are renamed in the real library."""

import ast
import gc
import signal
import sys
from contextlib import contextmanager
from types import CodeType, FunctionType

import lightning
import pytest
import torch

import wdcp
from tests.forks import launch
from tests.helpers import ROOT, assert_same, catalog, steps
from tests.integrations.lightning.jobs import STEPS, Crash, Fault, fit, fit_in_process, unbroken
from wdcp.integrations.lightning import _private_names

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::UserWarning")

WARNING = "has changed private names"


@contextmanager
def renamed(name):
    """Rename an attribute throughout Lightning's loaded code, so that Lightning still works."""
    new = f"{name}_renamed"

    def rewrite(code):
        names = tuple(new if one == name else one for one in code.co_names)
        inner = tuple(rewrite(one) if type(one) is CodeType else one for one in code.co_consts)
        return code.replace(co_names=names, co_consts=inner)

    modules = [one for path, one in sys.modules.items() if path.startswith("lightning.")]
    members = {id(one): one for module in modules for one in vars(module).values()}.values()
    classes = [
        one for one in members if isinstance(one, type) and one.__module__.startswith("lightning.")
    ]
    with pytest.MonkeyPatch.context() as patch:
        for one in gc.get_objects():
            if type(one) is FunctionType and one.__code__.co_filename.startswith(
                *lightning.__path__
            ):
                patch.setattr(one, "__code__", rewrite(one.__code__))
        for owner in modules + classes:
            if name in vars(owner):
                patch.setattr(owner, new, vars(owner)[name], raising=False)
                patch.delattr(owner, name)
        yield


def fit_after_upgrade(*arguments, **settings):
    with renamed("on_advance_end"):
        fit_in_process(*arguments, **settings)


class Witness(Fault):
    """Records the epoch, the step and the trained state as the first batch begins."""

    seen = None

    def on_train_batch_start(self, trainer, module, *_):
        super().on_train_batch_start(trainer)
        self.seen = self.seen or {
            "position": (trainer.current_epoch, trainer.global_step),
            "model": {name: one.clone() for name, one in module.state_dict().items()},
            "moments": [one["exp_avg"].clone() for one in trainer.optimizers[0].state.values()],
            "scheduler": trainer.lr_scheduler_configs[0].scheduler.state_dict(),
        }


@pytest.mark.parametrize(
    "name",
    [
        "on_advance_end",  # Wrapped.
        "_first_loop_iter",  # Assigned, which would succeed silently.
        "_start_profiler",  # On an object that exists only during training.
        "_results",  # Needed by the check itself.
        "RestartStage",  # A class.
    ],
)
def test_a_renamed_name_gives_one_warning_and_a_run_that_resumes(folder, caplog, name):
    expected, resumed = unbroken(max_steps=4), Witness()
    with renamed(name):
        with pytest.raises(Crash):
            fit(folder, Fault("batch", 4))
        (warning,) = [line for line in caplog.messages if WARNING in line]
        assert name in warning
        assert steps(folder) == [1, 2, 3, 4]
        fit(folder, resumed)
    moments = [one["exp_avg"] for one in expected["optimizers"][0]["state"].values()]
    assert resumed.seen["position"] == (1, 4)
    assert_same(resumed.seen["model"], expected["model"])
    assert_same(resumed.seen["moments"], moments)
    assert_same(resumed.seen["scheduler"], expected["schedulers"][0])
    assert steps(folder)[-1] == STEPS + 1  # The second epoch started again after one step.


def test_killed_and_preempted_after_an_upgrade(tmp_path, folder):
    def run(*fault):
        return launch(fit_after_upgrade, folder, tmp_path / "out", fault)

    assert run("validation", 6, signal.SIGKILL) == [-signal.SIGKILL]
    assert (killed_at := steps(folder)[-1]) in (4, 5)  # The last save may have been under way.
    assert run("batch", killed_at + 2, signal.SIGTERM) == [143]
    assert steps(folder)[-1] == killed_at + 3
    assert run() == [0]
    result = torch.load(tmp_path / "out0")
    assert result["schedulers"][0]["last_epoch"] == steps(folder)[-1] == killed_at + 6
    assert [epoch for event, epoch, *_ in result["diary"] if event == "end"] == [0, 1, 2]
    assert wdcp.load(folder, only="data")["data"] == {}


@pytest.mark.parametrize("step", [3, 4], ids=["between epochs", "within an epoch"])
def test_a_run_resumes_across_an_upgrade_and_back(folder, caplog, step):
    with pytest.raises(Crash):
        fit(folder, Fault("batch", step))
    assert WARNING not in caplog.text
    upgraded, back = Witness("batch", 2 * step), Witness()
    with renamed("on_advance_end"), pytest.raises(Crash):
        fit(folder, upgraded)
    assert upgraded.seen["position"] == (1, step)
    assert_same(upgraded.seen["model"], unbroken(max_steps=step)["model"])

    saved = dict(wdcp.load(folder, only="model")["model"])
    result = fit(folder, back)
    assert "saved without a data position" in caplog.text
    assert (back.seen["position"], back.batches) == ((2, 2 * step), 7)
    assert_same(back.seen["model"], saved)
    assert set(result["progress"]["epoch_progress"]["total"].values()) == {3}


def test_the_fallback_saves_scores_and_the_end_and_a_finished_script_trains_nothing(folder):
    counter = Fault()
    with renamed("on_advance_end"):
        finished = fit(folder, max_steps=7, options={"every": 4})
        again = fit(folder, counter, max_steps=7)
    assert_same(finished, unbroken(max_steps=7))
    assert (steps(folder), counter.batches) == ([3, 4, 6, 7], 0)
    assert [one.step for one in catalog(folder).timeline if "val_loss" in one.metrics] == [3, 6]
    assert_same(again["model"], finished["model"])


def test_a_lightning_whose_counters_cannot_be_set_is_refused_before_training(folder):
    counter = Fault()
    with renamed("on_iteration_done"), pytest.raises(wdcp.UsageError, match="on_iteration_done"):
        fit(folder, counter)
    assert counter.batches == 0


def test_every_underscored_name_that_the_package_uses_is_checked():
    used = {
        node.attr
        for path in (ROOT / "wdcp/integrations/lightning").glob("*.py")
        if path.name != "_private_names.py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()")
    }
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    checked = " ".join(_private_names.FOR_EXACT_RESUME.values()).replace(".", " ").split()
    assert "_data_fetcher" in private
    assert private <= set(checked)
