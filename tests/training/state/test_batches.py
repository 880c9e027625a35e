"""A resumed run sees the same samples as the unbroken one."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import wdcp
from tests.training.state.trips import resume, save
from wdcp.errors import MismatchError, UsageError

TOTAL = 8  # Epochs have three batches.


class Augmented(data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, at):
        return at + torch.rand(()).item() + random.random() + np.random.rand()


class Stream(data.IterableDataset):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = data.get_worker_info()
        share = slice(worker.id, None, worker.num_workers) if worker else slice(None)
        yield from (torch.randperm(6) + 10 * self.epoch)[share]


def distributed():
    return data.DistributedSampler(range(12), num_replicas=2, rank=1)


def seeded():
    return torch.Generator().manual_seed(random.getrandbits(32))


LOADERS = {
    "shuffled": lambda: data.DataLoader(Augmented(), 2, shuffle=True),
    "workers": lambda: data.DataLoader(Augmented(), 2, shuffle=True, num_workers=2),
    "persistent": lambda: data.DataLoader(
        range(6), 2, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "own_generator": lambda: data.DataLoader(Augmented(), 2, shuffle=True, generator=seeded()),
    "own_generator_persistent": lambda: data.DataLoader(
        range(6), 2, shuffle=True, generator=seeded(), num_workers=1, persistent_workers=True
    ),
    "weighted": lambda: data.DataLoader(
        range(6), 2, sampler=data.WeightedRandomSampler([1.0] * 6, 6)
    ),
    "distributed": lambda: data.DataLoader(range(12), 2, sampler=distributed()),
    "iterable": lambda: data.DataLoader(Stream(), 2),
    "iterable_workers": lambda: data.DataLoader(Stream(), 2, num_workers=2),
}


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def use(batch):
    return batch.tolist(), torch.nn.functional.dropout(torch.ones(16)).tolist()


def epochs(loader):
    for epoch in itertools.count():
        for part in (loader.sampler, loader.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        yield from loader


def plain_loop(make):
    seed(0)
    return [use(batch) for batch in itertools.islice(epochs(make()), TOTAL)]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_batches_resumed_inside_and_after_epochs_equal_a_plain_loop(folder, make):
    seen = []
    for attempt, stop in enumerate([2, 3, 4, 6, TOTAL]):
        seed(attempt)
        batches = wdcp.Batches(make())
        with wdcp.Checkpointer(folder, {"batches": batches}) as checkpoints:
            seen += [use(next(batches)) for _ in checkpoints.steps(stop)]

    assert seen == plain_loop(make)


@pytest.mark.extra
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_resumes_with_the_same_samples_and_dropout(folder, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        return StatefulDataLoader(range(6), 2, shuffle=True, num_workers=workers)

    seen = []
    for attempt, stop in enumerate([0, 2, 3, 4, TOTAL]):
        seed(attempt)
        batches = epochs(loader := make())
        with wdcp.Checkpointer(folder, {"loader": loader}) as checkpoints:
            seen += [use(next(batches)) for _ in checkpoints.steps(stop)]
            checkpoints.save(stop)

    assert seen == plain_loop(make)


def test_a_save_before_the_first_batch_or_right_after_resuming_keeps_the_position(folder):
    make, seen = LOADERS["own_generator"], []
    for attempt, stop in enumerate([0, 4, 4, TOTAL]):
        seed(attempt)
        batches = wdcp.Batches(make())
        with wdcp.Checkpointer(folder, {"batches": batches}) as checkpoints:
            seen += [use(next(batches)) for _ in checkpoints.steps(stop)]
            checkpoints.save(stop)

    assert seen == plain_loop(make)


def test_the_epoch_is_that_of_the_latest_batch():
    batches = wdcp.Batches("ab")
    assert [(next(batches), batches.epoch) for _ in range(3)] == [("a", 0), ("b", 0), ("a", 1)]


def test_a_loader_that_has_shrunk_is_an_error(folder):
    batches = wdcp.Batches(range(5))
    list(itertools.islice(batches, 4))
    save(folder, {"batches": batches})

    with pytest.raises(MismatchError, match=r"4 batches into an epoch.*only 2"):
        next(resume(folder, {"batches": wdcp.Batches(range(2))})["batches"])


def test_a_loader_that_cannot_repeat_or_is_empty_is_an_error():
    with pytest.raises(UsageError, match="iterate again"):
        wdcp.Batches(iter([1]))
    with pytest.raises(UsageError, match="no batch"):
        next(wdcp.Batches([]))
