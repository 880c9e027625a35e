"""What a folder, a bucket and a server must all do, asked for without a Checkpointer."""

from contextlib import closing
from dataclasses import replace

import pytest

from tests.helpers import files, replays, steps
from tests.repository.runs import BareWriter, Intercepted, listed, part_bytes
from wdcp.errors import BaseRequiredError, ConflictError, DamagedError, NotARunError, UsageError
from wdcp.format.catalog import Lease
from wdcp.format.names import SaveId, commit_name, lease_name
from wdcp.format.part import Index
from wdcp.format.records import Hasher, seal
from wdcp.history.changes import Pin, Rollback
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores import open_store
from wdcp.repository.url import open_repository

TOKEN = "c" * 16
BARE = {"window": 1, "keep_older": 0}


def finish_deleting(repository):
    """A server on a folder has deleted before it replies, but a bucket's garbage is batched."""
    if isinstance(repository, StoreBackedRepository):
        repository.close()


def test_of_two_writers_only_the_first_to_commit_goes_on(anywhere, repository):
    BareWriter(repository).save(1)
    first, second = BareWriter(repository), BareWriter(repository)
    late = second.upload(2)
    first.save(2)
    with pytest.raises(ConflictError, match="Another writer"):
        repository.commit(late)
    with pytest.raises(ConflictError):
        second.save(3)
    first.save(4)
    finish_deleting(repository)

    assert steps(anywhere.url) == [1, 2, 4]
    assert listed(anywhere.files, "parts") == set(repository.head().catalog.parts)


def sleeping_before_its_commit(root, awake):
    """A repository that sleeps through five saves just before it first creates a commit."""
    created = []

    def hook(name, path, proceed):
        if name != "create" or not path.startswith("commits/") or created:
            return proceed()
        for step in range(2, 7):
            awake.save(step)
        finish_deleting(awake.repository)
        proceed()
        return created.append(path)

    return StoreBackedRepository(Intercepted(open_store(root), hook)), created


def test_a_sleeping_writer_that_creates_a_freed_commit_number_has_not_saved(anywhere, repository):
    awake = BareWriter(repository)
    awake.save(1)
    sleeper, created = sleeping_before_its_commit(anywhere.files, awake)
    with pytest.raises(ConflictError):
        BareWriter(sleeper).save(100)

    assert created == [f"commits/{commit_name(2)}"]
    assert steps(anywhere.url) == [1, 2, 3, 4, 5, 6]
    assert created[0] in repository.sweep(dry_run=False)


def test_a_sleeping_pin_that_creates_a_freed_commit_number_is_made_again(anywhere, repository):
    awake = BareWriter(repository)
    awake.save(1)
    sleeper, created = sleeping_before_its_commit(anywhere.files, awake)
    sleeper.commit(Pin(1, True))

    assert created
    assert [one.pinned for one in repository.head().catalog.timeline] == [True] + [False] * 5


def test_repeating_a_commit_changes_nothing(repository):
    writer = BareWriter(repository)
    writer.save(1)
    save = writer.upload(2)
    for change in (save, Pin(1, True), Pin(1, False), Rollback(SaveId(0, TOKEN, 0), 1)):
        before, once = repository.head().catalog, repository.commit(change)
        assert once.number == before.number + 1
        assert repository.commit(change) == once == repository.head().catalog
    assert repository.commit(save) == once


def test_a_rollback_repeated_after_training_has_gone_on_abandons_nothing(anywhere, repository):
    writer = BareWriter(repository)
    writer.save(1)
    writer.save(2)
    rollback = Rollback(SaveId(0, TOKEN, 0), 1)
    repository.commit(rollback)
    restarted = BareWriter(repository)
    restarted.save(5)
    repository.commit(rollback)
    restarted.save(6)

    assert steps(anywhere.url) == [1, 5, 6]


def test_a_save_that_was_given_up_cannot_land_after_a_later_one(anywhere, repository):
    writer = BareWriter(repository)
    given_up = writer.upload(1)
    writer.save(1)
    with pytest.raises(ConflictError):
        repository.commit(given_up)


def test_the_replay_bound_holds_against_a_trainer_that_ignores_it(anywhere, repository):
    writer = BareWriter(repository, max_replay=2, keep_every=5)
    base = writer.save(1)
    deepest = writer.save(3, parent=writer.save(2, parent=base))
    with pytest.raises(BaseRequiredError, match="at most 2 deltas"):
        writer.save(4, parent=deepest)
    with pytest.raises(BaseRequiredError, match="does not follow"):
        writer.save(4, parent=base)
    fresh = writer.save(4)
    with pytest.raises(BaseRequiredError, match="at most 0 deltas"):
        writer.save(5, parent=fresh)
    with pytest.raises(BaseRequiredError, match="points into"):
        writer.save(5, sources=(base,))

    assert replays(anywhere.url) == {1: 0, 2: 1, 3: 2, 4: 0}


def test_a_commit_needs_its_own_parts_and_needs_them_whole(anywhere, repository):
    writer = BareWriter(repository)
    earlier, missing = writer.upload(1), writer.upload(1)
    open_store(anywhere.files).delete(f"parts/{missing.parts[0]}")
    # As for another rank's part, the repository that commits it is not the one that uploaded it.
    with (
        closing(open_repository(anywhere.url)) as leader,
        pytest.raises(BaseRequiredError, match="did not arrive"),
    ):
        leader.commit(missing)
    # A server sees this as the part arrives.
    with pytest.raises((BaseRequiredError, UsageError), match="did not arrive"):
        writer.save(1, body_size=7)
    with pytest.raises(UsageError, match="of its own"):
        repository.commit(replace(missing, parts=earlier.parts))
    assert steps(anywhere.url) == []


def test_a_part_never_changes_and_reads_back_by_range(anywhere, repository):
    part = BareWriter(repository).save(1, None, b"0123456789")
    with pytest.raises(UsageError, match="never change"):
        repository.upload(part, [part_bytes(part, b"other", seal(Index(None, 1, [], [])))])

    assert repository.read(part, [(1, 2), (7, 3)]) == b"12789"
    for beyond in ((5, 10_000), (10_000, 5)):
        with pytest.raises(DamagedError, match="cut short"):
            repository.read(part, [beyond])
    with pytest.raises(DamagedError, match="missing"):
        repository.read(part.replace("-a0", "-a1"), [(0, 1)])


def test_an_upload_that_breaks_off_leaves_no_part(anywhere, repository):
    def blocks():
        yield b"half"
        raise UsageError("broken off")

    name = f"0-{TOKEN}-1-r0-a0.part"
    with pytest.raises(UsageError, match="broken off"):
        repository.upload(name, blocks())
    assert name not in listed(anywhere.files, "parts")


def test_a_lease_keeps_dropped_parts_until_it_is_released(anywhere, repository):
    writer = BareWriter(repository, **BARE)
    leased = writer.save(1)
    lease = repository.lease([leased])
    writer.save(2)
    newest = writer.save(3)
    finish_deleting(repository)
    assert steps(anywhere.url) == [3]
    assert repository.sweep(dry_run=False) == []
    assert listed(anywhere.files, "parts") == {leased, newest}

    repository.release(lease)
    assert repository.sweep(dry_run=False) == [f"parts/{leased}"]


def test_the_lease_of_a_reader_that_died_expires(anywhere, repository):
    writer = BareWriter(repository, **BARE)
    lease = seal(Lease((writer.save(1),)))
    open_store(anywhere.files).create(f"leases/{lease_name(1000, TOKEN)}", lease)
    newest = writer.save(2)
    finish_deleting(repository)

    assert listed(anywhere.files, "parts") == {newest}
    assert not listed(anywhere.files, "leases")


@pytest.mark.parametrize("content", [b"", b"wdcp9" + Hasher(b"wdcp9").digest()], ids=len)
def test_a_lease_that_is_torn_or_from_a_later_release_keeps_everything(
    anywhere, repository, content
):
    writer = BareWriter(repository, **BARE)
    first = writer.save(1)
    open_store(anywhere.files).create(f"leases/{lease_name(1e11, TOKEN)}", content)
    second = writer.save(2)
    finish_deleting(repository)
    assert {first, second} == listed(anywhere.files, "parts")


def test_a_sweep_deletes_our_garbage_and_nothing_else(anywhere, repository):
    loser, writer = BareWriter(repository), BareWriter(repository)
    kept = writer.save(1)
    writer.upload(2)  # Still in flight.
    finish_deleting(repository)
    store = open_store(anywhere.files)
    for path in ("notes.txt", "parts/a.part", f"parts/{kept}.bak", "commits/1.commit", "leases/x"):
        store.create(path, b"mine")
    expected = files(anywhere.files)
    garbage = [f"parts/{loser.upload(1).parts[0]}"]
    if "://" not in anywhere.files:
        for path in (f"parts/{kept}", f"commits/{commit_name(1)}", "wdcp-run"):
            garbage.append(f"{path}.{TOKEN}.tmp")
            store.create(garbage[-1], b"torn")

    assert sorted(repository.sweep(dry_run=True)) == sorted(garbage)
    assert files(anywhere.files).keys() == {*expected, *garbage}
    assert sorted(repository.sweep(dry_run=False)) == sorted(garbage)
    assert files(anywhere.files) == expected


def test_nothing_is_swept_while_the_newest_commit_is_unreadable(anywhere, repository):
    writer = BareWriter(repository)
    writer.save(1)
    BareWriter(repository).save(2)
    open_store(anywhere.files).create(f"commits/{commit_name(3)}", b"")
    writer.upload(2)
    before = files(anywhere.files)
    with pytest.raises(DamagedError, match="Nothing was deleted"):
        repository.sweep(dry_run=False)
    assert files(anywhere.files) == before


def test_a_place_that_holds_other_things_is_not_a_new_run(anywhere, repository):
    open_store(anywhere.files).create("model.pt", b"mine")
    with pytest.raises(NotARunError, match=r"model\.pt"):
        repository.head()


def test_a_change_that_commits_nothing_leaves_a_new_run_new(repository):
    repository.commit(Pin(1, False))
    assert repository.head().catalog.number == 0
