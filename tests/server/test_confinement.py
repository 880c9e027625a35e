"""No name in a request, and no reference in a part, reaches outside its own run."""

from functools import partial
from pathlib import Path

import pytest
from msgspec import structs

from tests.helpers import catalog, files
from tests.repository.runs import train
from tests.server.calls import PART, SAVE, Watched, part, refusal, upload
from wdcp.format.part import read_index, read_summary
from wdcp.format.records import seal
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb

LEASE = "99999999999-0123456789abcdef.lease"


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    top = tmp_path_factory.mktemp("top")
    train(top / "outside", [1])
    with Watched(top / "store") as server:
        train(server.url("theirs"), [1])
        (top / "store/theirs/leases").mkdir()
        (top / "store/theirs/leases" / LEASE).touch()
        yield server


@pytest.fixture
def confined(_server):
    def all_but_mine():
        found = files(Path(_server.store).parent)
        return {path: data for path, data in found.items() if not path.startswith("store/mine")}

    before = all_but_mine()
    yield _server
    assert all_but_mine() == before


def their_part(server):
    [name] = server.parts("theirs")
    return name


def commit(client, run, name):
    save = pb.Save(id=SAVE, step=1, parts=[name])
    return client.Commit(pb.CommitRequest(run=run, save=save))


@pytest.mark.slow
def test_every_call_refuses_a_run_name_that_leads_elsewhere(confined):
    client, outside = confined.client(), str(Path(confined.store).parent / "outside")
    names = ["", ".", "..", "../outside", "mine/../theirs", "mine//x", "mine/", outside]
    names += [f"file://{outside}", "a::b", "..\\outside", "%2e%2e/outside", "a\0b", "a\nb"]
    names += ["theirs/parts", "theirs/COMMITS", "theirs/leases/x", "theirs/wdcp-run"]
    names += ["x" * 256, "x/" * 2000 + "x"]
    for method in pb.DESCRIPTOR.services_by_name["Checkpoints"].methods:
        for name in names[method.name == "Search" :]:
            if method.name == "Upload":
                requests = upload(part(), name)
            else:
                requests = [getattr(pb, method.input_type.name)(run=name)]
            sent = iter(requests) if method.client_streaming else requests[0]
            said = refusal(partial(getattr(client, method.name), sent))
            assert said.startswith("UsageError"), (method.name, name)
            assert "cannot name a run" in said or "Shorten it" in said, (method.name, name)


def test_a_part_or_lease_cannot_be_named_by_a_path(confined):
    client, theirs = confined.client(), their_part(confined)
    for prefix in ("../../theirs", f"{confined.store}/theirs", f"{PART}/../../../theirs"):
        name, lease = f"{prefix}/parts/{theirs}", f"{prefix}/leases/{LEASE}"
        reading = pb.ReadRequest(run="mine", part=name, ranges=[pb.Range(size=10)])
        releasing = pb.ReleaseRequest(run="mine", lease=lease)
        uploading = iter(upload(part(), "mine", f"{prefix}/parts/{PART}"))

        assert "not the name of a part" in refusal(partial(client.Read, reading))
        assert "not the name of a part" in refusal(partial(client.Upload, uploading))
        assert "one part of its own" in refusal(partial(commit, client, "mine", name))
        assert "not the name of a lease" in refusal(partial(client.Release, releasing))
        assert not client.Lease(iter([pb.LeaseRequest(run="mine", parts=[name])])).lease


def test_the_names_of_another_runs_files_mean_nothing_here(confined):
    client, theirs = confined.client(), their_part(confined)
    digest = catalog(confined.url("theirs")).parts[theirs].digest
    decoded = partial(pb.ReadDecodedRequest, part=theirs, digest=digest, chunks=[pb.ChunkId()])
    reading = pb.ReadRequest(run="mine", part=theirs, ranges=[pb.Range(size=10)])
    leasing = [pb.LeaseRequest(run="mine"), pb.LeaseRequest(run="theirs", parts=[theirs])]

    assert list(client.ReadDecoded(decoded(run="theirs")))
    assert not list(client.ReadDecoded(decoded(run="mine")))
    assert "missing" in refusal(partial(client.Read, reading))
    assert "two runs" in refusal(partial(client.Lease, iter(leasing)))
    client.Release(pb.ReleaseRequest(run="mine", lease=LEASE))


@pytest.mark.parametrize("field", ["parent", "sources"])
def test_a_part_cannot_lean_on_another_runs(confined, field):
    client, theirs, run = confined.client(), their_part(confined), f"mine-{field}"

    def leaning_on(name):
        return iter(upload(part(**{field: name if field == "parent" else (name,)}), run))

    by_path = leaning_on(f"../../theirs/parts/{theirs}")
    assert "not a wdcp part" in refusal(partial(client.Upload, by_path))
    client.Upload(leaning_on(theirs))
    assert refusal(partial(commit, client, run, PART)).startswith("BaseRequiredError")
    assert not catalog(confined.url(run)).number


def test_a_password_in_the_stores_url_is_not_told_to_clients():
    with Watched("memory://me:s3cret@host/runs") as server:
        client = server.client()
        client.Upload(iter(upload(part(), "team/gpt")))
        said = refusal(partial(client.Head, pb.HeadRequest(run="team")))
    assert "memory://me:***@host/runs/team is not a wdcp run" in said


def test_the_cache_does_not_fetch_chunks_from_another_run(confined):
    theirs = their_part(confined)
    data = Path(confined.store, "theirs/parts", theirs).read_bytes()

    def read(offset, size):
        return data[offset : offset + size]

    index = read_index(read_summary(theirs, len(data), read)[0], read)
    for bundle in index.bundles:
        bundle.chunks[:] = [structs.replace(chunk, source=1) for chunk in bundle.chunks]
    requests = upload(part(index=seal(index), sources=(theirs,)), "mine")

    said = refusal(partial(confined.client().Upload, iter(requests)))
    assert f"{theirs} is damaged: it is missing" in said
