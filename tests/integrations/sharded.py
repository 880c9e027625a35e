"""Jobs of the Trainer and of Accelerate on two ranks, with a stack that shards the model."""

from abc import ABC, abstractmethod
from functools import partial

import pytest
import torch
from accelerate.state import AcceleratorState
from peft import PeftModel
from transformers import GPT2LMHeadModel

import wdcp
from tests.helpers import assert_same, cli, no_warnings, saved_form, steps
from tests.integrations import test_accelerate as loops
from tests.integrations import test_transformers as trainers
from tests.integrations.hugging_face import Crash, assert_same_results, die_once_saved, write_result
from tests.training.distributed.launch import assert_passed

# An epoch has three steps, so the kill comes within an epoch, and the crash after an evaluation.
KILLED_AT, CRASHED_AT, LAST_STEPS = 4, 6, [7, 8, 9]
# With these arguments, the best weights are those of the first epoch, from before the kill.
BEST_STEP = 3
LOAD_BEST = {"save_strategy": "epoch", "load_best_model_at_end": True, "learning_rate": 0.1}


class Stack(ABC):
    """How a job turns a stack on, and how it reads the state without wdcp's help."""

    @abstractmethod
    def fork_ranks(self, ranks, folder, functions, **arguments): ...

    @abstractmethod
    def training_arguments(self): ...

    @abstractmethod
    def accelerator_options(self): ...

    @abstractmethod
    def tensors(self, model, optimizer):
        """Assert that the model is sharded. Return its whole weights, and this rank's moments."""


class Job(ABC):
    def __init__(self, stack, folder, **settings):
        self.stack, self.folder, self.settings, self.url = stack, folder, settings, folder / "run"

    @abstractmethod
    def run(self, url, *interruption):
        """Return the steps that were trained, and all that the job ended with."""

    def check(self, ranks, *functions):
        output, _ = self.stack.fork_ranks(ranks, self.folder, functions, job=self)
        for function in functions:
            assert_passed(ranks, self.folder, function, output)

    def check_resume(self):
        """Kill and resume the job, and compare it with one without wdcp. Return how that ended."""
        output, status = self.stack.fork_ranks(2, self.folder, [unbroken, killed], job=self)
        assert_passed(2, self.folder, unbroken, output)
        assert status
        assert not list(self.folder.glob("killed.*")), output  # The ranks raised nothing.
        assert steps(self.url)[-1] == KILLED_AT

        self.check(2, resumed)
        assert_same_results(self.folder, 2)
        return torch.load(self.folder / "unbroken-0.pt")


class AccelerateJob(Job):
    def run(self, url, *interruption):
        AcceleratorState._reset_state(reset_partial_state=True)
        job = loops.Job(accelerator=self.stack.accelerator_options(), **self.settings)
        job.evaluate()  # This leaves some stacks holding whole weights when the resume begins.
        trained = job.run(url, *interruption)
        others = saved_form({"scheduler": job.scheduler, "tally": job.tally})
        return trained, self.stack.tensors(job.model, job.optimizer) | others


class TrainerJob(Job):
    def make(self, name, watch, **settings):
        arguments = self.stack.training_arguments() | self.settings | settings
        return trainers.make(self.folder / name, watch, **arguments)

    def run(self, url, *interruption):
        trainer = self.make("ours" if url else "theirs", watch := trainers.Watch(*interruption))
        if url:
            trainers.train(trainer, url, keep_best=("eval_loss", "min", 1))
        else:
            trainer.train()
        if trainer.is_world_process_zero():
            adapters = getattr(trainer.model, "peft_config", {})
            adapters.get("default", trainer.model.config).save_pretrained(self.folder / "config")
        if getattr(self.stack, "stage", None) == 3:
            # The Trainer counts only the weights that happen to be gathered at each step.
            trainer.state.total_flos = 0
        others = saved_form({"scheduler": trainer.lr_scheduler}) | trainers.progress(trainer)
        return watch.trained, self.stack.tensors(trainer.model_wrapped, trainer.optimizer) | others

    def check_export(self, weights, *flags):
        """Restore the run to a folder, where `from_pretrained` must find these weights."""
        output, config = self.folder / "export", self.folder / "config"
        cli("restore", self.url, "-o", output, "--config", config, *flags, check=True)
        if self.settings.get("lora"):
            model = PeftModel.from_pretrained(trainers.gpt(), output, is_trainable=True)
        else:
            model = GPT2LMHeadModel.from_pretrained(output, dtype=torch.float32)
        found = {name: one for name, one in model.named_parameters() if one.requires_grad}
        assert found
        assert_same(found, {name: weights[name] for name in found})

    def check_adapter(self):
        """Resume and export a job with LoRA, and then run it on three ranks."""
        self.check_export(self.check_resume()["weights"])
        cli("import", self.folder / "export", self.folder / "imported", check=True)
        self.check(3, goes_on_with_more_ranks, refuses_an_imported_adapter)


def unbroken(_, job):
    write_result(job.folder, "unbroken", job.run(None)[1])


def killed(_, job):
    job.run(job.url, KILLED_AT, partial(die_once_saved, job.url, KILLED_AT))


@no_warnings()
def resumed(_, job):
    with pytest.raises(Crash):
        job.run(job.url, CRASHED_AT)
    trained, result = job.run(job.url)
    assert trained == LAST_STEPS
    write_result(job.folder, "resumed", result)


def goes_on_with_more_ranks(_, job):
    with pytest.raises(wdcp.MismatchError, match=r"skip=\['data', 'log'\]"):
        trainers.train(job.make("ours", trainers.Watch(), max_steps=10), job.url)
    trainer = job.make("ours", watch := trainers.Watch(), max_steps=10)
    trainers.train(trainer, job.url, skip=["data", "log"])
    assert watch.trained == [10]


def refuses_an_imported_adapter(_, job):
    with pytest.raises(wdcp.MismatchError, match=r"PeftModel\.from_pretrained"):
        trainers.train(job.make("ours", trainers.Watch()), job.folder / "imported")
