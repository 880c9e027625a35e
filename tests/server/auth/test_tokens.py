"""Tokens: what each allows on every RPC, how they are made and replaced, and their secrecy."""

import hashlib
import json
import traceback
from contextlib import closing, suppress

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from typer.testing import CliRunner

import wdcp
from tests.cli.helpers import printed, save_each
from tests.helpers import assert_same, cli, files, saved_form, steps, tiny
from tests.server.guarded import running
from wdcp.errors import (
    AccessError,
    UnauthenticatedError,
    UnavailableError,
    UsageError,
    VersionError,
)
from wdcp.repository.grpc import client as remote
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.credentials import Credentials
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.url import open_repository
from wdcp_server import token_command
from wdcp_server.auth.tokens import Tokens

SERVICE = pb.DESCRIPTOR.services_by_name["Checkpoints"]
WRITING = {"Upload", "Commit", "Flush", "Sweep"}
RUN = "team/gpt"
SECRET = "wdcp_" + "s3cret-" * 6 + "x"
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with running(tmp_path_factory.mktemp("guarded")) as server:
        with pytest.MonkeyPatch.context() as patch:
            server.log_in(patch, server.admin)
            for run in (RUN, "teams/gpt"):
                save_each(server.url(run), {"value": 1})
        yield server


@pytest.fixture(scope="module")
def channel(guarded):
    with guarded.channel() as opened:
        yield opened


@pytest.fixture(scope="module")
def tokens(guarded, channel):
    made = {
        "writer": guarded.token("writer", "other", "team", write=True),
        "reader": guarded.token("reader", "team"),
        "outsider": guarded.token("outsider", "tea", "teams", f"{RUN}/deeper", write=True),
        "revoked": guarded.token("revoked", "team", write=True),
    }
    assert status(guarded, channel, "Head", made["revoked"]) == Code.OK
    guarded.revoke("revoked")
    return made


def requests_for(server, rpc, run):
    """What would succeed with the right token."""
    (stored,) = (path for path in files(f"{server.store}/{RUN}") if path.endswith("-a0.part"))
    part = stored.removeprefix("parts/")
    if rpc == "Upload":
        start = pb.UploadStart(run=run, part=part)
        return list(remote._upload_requests(start, [files(f"{server.store}/{RUN}")[stored]]))
    fields = {
        "Commit": {"pin": {"step": 1, "pinned": True}},
        "Flush": {"save": part.partition("-r0")[0]},
        "Read": {"part": part, "ranges": [{"size": 8}]},
        "ReadDecoded": {"part": part},
        "Lease": {"parts": [part]},
        "Release": {"lease": "1-0123456789abcdef.lease"},
    }.get(rpc, {})
    return [GetMessageClass(SERVICE.methods_by_name[rpc].input_type)(run=run, **fields)]


def status(server, channel, rpc, token, requests=None, metadata=()):
    """A refused call must have told nothing, and changed nothing."""
    before, replies = files(server.store), []
    requests = requests or requests_for(server, rpc, "team/new" if rpc == "Upload" else RUN)
    sent = (one.SerializeToString() for one in requests)
    metadata = [*metadata, *([("authorization", f"Bearer {token}")] if token else [])]
    call = channel.stream_stream(f"/{SERVICE.full_name}/{rpc}")(sent, metadata=metadata)
    with suppress(grpc.RpcError):
        replies.extend(call)
    if call.code() != Code.OK:
        assert (replies, files(server.store)) == ([], before)
        assert not token or token not in str(call)
    return call.code()


@pytest.mark.parametrize("rpc", [method.name for method in SERVICE.methods])
def test_every_rpc_takes_only_the_right_token(guarded, channel, tokens, rpc):
    stored_hash = hashlib.sha256(guarded.admin.encode()).hexdigest()
    tried = {"missing": "", "wrong": SECRET, "a hash": stored_hash, **tokens}

    assert {who: status(guarded, channel, rpc, token) for who, token in tried.items()} == {
        "missing": Code.UNAUTHENTICATED,
        "wrong": Code.UNAUTHENTICATED,
        "a hash": Code.UNAUTHENTICATED,
        "revoked": Code.UNAUTHENTICATED,
        "outsider": Code.PERMISSION_DENIED,
        "reader": Code.PERMISSION_DENIED if rpc in WRITING else Code.OK,
        "writer": Code.OK,
    }


@pytest.mark.parametrize("rpc", [method.name for method in SERVICE.methods])
@pytest.mark.parametrize("run", ["", "teams/gpt", "team/../teams/gpt"])
def test_no_name_leads_out_of_a_tokens_prefix(guarded, channel, tokens, rpc, run):
    code = status(guarded, channel, rpc, tokens["writer"], requests_for(guarded, rpc, run))
    assert code == (Code.INVALID_ARGUMENT if ".." in run else Code.PERMISSION_DENIED)


def test_a_stream_cannot_change_its_run(guarded, channel, tokens):
    requests = [pb.LeaseRequest(run=RUN), pb.LeaseRequest(run="teams/gpt")]
    assert status(guarded, channel, "Lease", tokens["writer"], requests) == Code.INVALID_ARGUMENT


@pytest.mark.parametrize("rpc", [method.name for method in SERVICE.methods])
def test_every_rpc_refuses_another_protocol(guarded, channel, rpc):
    other = [(wire.PROTOCOL_KEY, "0")]
    assert status(guarded, channel, rpc, guarded.admin, metadata=other) == Code.UNIMPLEMENTED


def test_a_client_of_another_protocol_is_told_both_versions(guarded, monkeypatch):
    guarded.log_in(monkeypatch, guarded.admin)
    ours = wire.PROTOCOL
    monkeypatch.setattr(wire, "PROTOCOL", "99")
    with pytest.raises(VersionError, match=f"client speaks version 99.*server version {ours}"):
        wdcp.load(guarded.url(RUN))


@pytest.mark.slow
def test_training_resumes_and_the_commands_work(guarded, tokens, monkeypatch, tmp_path):
    url, unbroken = guarded.url("other/trained"), tiny()
    for _ in range(4):
        unbroken.step()
    guarded.log_in(monkeypatch, tokens["writer"])
    for seed, total in enumerate((2, 4)):
        run = tiny(seed=seed)
        with wdcp.Checkpointer(url, run.state) as checkpoints:
            for _ in checkpoints.steps(total):
                run.step()
    assert_same(wdcp.load(url), saved_form(unbroken.state))
    printed("rollback", url, 3)

    guarded.log_in(monkeypatch, guarded.token("evaluation", "other"))
    assert [one["step"] for one in json.loads(printed("list", url, "--json"))] == [1, 2, 3]
    assert "trained" in printed("list", guarded.url("other"))
    printed("verify", url)
    printed("gc", url, "--dry-run")
    printed("restore", url, "-o", tmp_path / "state.pt")
    with pytest.raises(AccessError, match="only for runs under other"):
        printed("list", guarded.url(""))
    refused = cli("rollback", url, 2)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "'evaluation' may only read" in refused.stderr


def test_a_running_trainer_takes_up_a_new_token(guarded, monkeypatch, tmp_path, caplog):
    url, file = guarded.url("rotated"), tmp_path / "token"
    guarded.log_in(monkeypatch, "")
    monkeypatch.setenv("WDCP_TOKEN_FILE", str(file))
    file.write_text(guarded.token("first", "rotated", write=True) + "\n")
    with wdcp.Checkpointer(url, {"value": 1}) as checkpoints:
        checkpoints.save(1).result()
        guarded.revoke("first")
        checkpoints.save(2)
        with pytest.raises(UnauthenticatedError, match="has revoked it") as refusal:
            checkpoints.wait()
        told = "".join(traceback.format_exception(refusal.value)) + caplog.text
        assert file.read_text().strip() not in told
        file.write_text(guarded.token("second", "rotated", write=True))
        checkpoints.save(3).result()
    assert steps(url) == [1, 3]
    commits = [one for one in guarded.logged() if one.get("run") == "rotated"]
    assert {one["token_name"] for one in commits} == {"first", "second"}


def test_a_trainer_outlasts_the_rewriting_of_its_token_file_from_any_folder(
    guarded, monkeypatch, tmp_path
):
    url, file = guarded.url("rewritten"), tmp_path / "token"
    guarded.log_in(monkeypatch, "")
    monkeypatch.setenv("WDCP_TOKEN_FILE", "token")
    monkeypatch.chdir(tmp_path)
    file.write_text(guarded.token("before", "rewritten", write=True))
    with wdcp.Checkpointer(url, {"value": 1}) as checkpoints:
        checkpoints.save(1).result()
        file.write_text("")  # As the shell leaves it while `wdcp-token > FILE` starts.
        checkpoints.save(2).result()
        file.unlink()
        checkpoints.save(3).result()
        monkeypatch.chdir(tmp_path.parent)
        file.write_text(guarded.token("after", "rewritten", write=True))
        guarded.revoke("before")
        checkpoints.save(4).result()
    assert steps(f"{guarded.store}/rewritten") == [1, 2, 3, 4]


@pytest.mark.parametrize("broken", ["", f"{SECRET}\n", None])
def test_while_the_file_is_broken_calls_may_be_repeated(guarded, monkeypatch, broken):
    guarded.log_in(monkeypatch, guarded.admin)
    whole, before = guarded.tokens.read_bytes(), len(guarded.logged())
    with closing(open_repository(guarded.url(RUN))) as repository:
        try:
            guarded.tokens.unlink() if broken is None else guarded.tokens.write_text(broken)
            for _ in range(2):
                with pytest.raises(UnavailableError, match="cannot read its tokens"):
                    repository.head()
        finally:
            guarded.tokens.write_bytes(whole)
        assert repository.head().catalog.number
    assert [one["level"] for one in guarded.logged()[before:]].count("error") == 1
    assert SECRET not in guarded.log.read_text()


@pytest.mark.parametrize(
    ("environment", "advice"),
    [
        ({}, "needs a token. Set WDCP_TOKEN"),
        ({"WDCP_TOKEN": SECRET}, "does not know the token"),
        ({"WDCP_TOKEN": f"Bearer {SECRET}"}, "must hold just a token"),
        ({"WDCP_TOKEN": f"{SECRET}\né"}, "must hold just a token"),
        ({"WDCP_TOKEN_FILE": SECRET}, "Cannot read the file that WDCP_TOKEN_FILE names"),
        ({"WDCP_TOKEN": SECRET, "WDCP_TOKEN_FILE": SECRET}, "Unset one"),
    ],
)
def test_a_mistaken_token_is_explained_and_not_quoted(guarded, monkeypatch, environment, advice):
    guarded.log_in(monkeypatch, "")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(wdcp.WdcpError, match=advice) as refusal:
        wdcp.load(guarded.url(RUN))
    assert SECRET not in "".join(traceback.format_exception(refusal.value))
    assert SECRET not in guarded.log.read_text()


@pytest.mark.parametrize(
    "url",
    [
        "wdcps://SECRET@HOST/run",
        "wdcps://me:SECRET@HOST",
        "wdcps://me:SECRET@127.0.0.1:port/run",
        "wdcps://HOST/run?token=SECRET",
        "wdcp://HOST/run#SECRET",
        "WDCPS://SECRET@HOST/run",
        "https://SECRET@HOST/run",
        "SECRET@HOST/run",
    ],
)
def test_a_token_in_a_url_is_refused_and_not_quoted(guarded, monkeypatch, tmp_path, url):
    monkeypatch.chdir(tmp_path)
    url = url.replace("HOST", guarded.address).replace("SECRET", SECRET)
    save_each("folder", {"value": 1})
    printed("restore", "folder", "-o", "state.pt")
    for use in (
        lambda: wdcp.load(url),
        lambda: save_each(url, {"value": 1}),
        lambda: printed("list", url),
        lambda: printed("verify", url),
        lambda: printed("copy", url, "new"),
        lambda: printed("copy", "folder", url),
        lambda: printed("diff", url, 1, 2),
        lambda: printed("import", "state.pt", url),
    ):
        with pytest.raises(UsageError) as refusal:
            use()
        assert SECRET not in "".join(traceback.format_exception(refusal.value))


def test_a_token_leaves_the_machine_only_under_tls_and_is_in_no_repr(monkeypatch):
    monkeypatch.setenv("WDCP_TOKEN", SECRET)
    plain, private = (Credentials.from_environment(tls=tls) for tls in (False, True))

    for address in ("localhost:1", "127.0.0.1:1", "[::1]:1"):
        assert plain.token_for(address) == SECRET
    for address in ("host.invalid:1", "localhost.invalid:1", "192.0.2.1:1"):
        assert (plain.token_for(address), private.token_for(address)) == ("", SECRET)
        assert "only over wdcps://" in plain.token_hint(address)
    assert SECRET not in repr([plain, private])


def make_token(file, *arguments):
    environment = {"WDCP_SERVER_TOKENS": str(file)}
    result = CliRunner().invoke(
        token_command.app, arguments, env=environment, catch_exceptions=False
    )
    return result.stdout.removesuffix("\n")


def test_the_command_prints_a_token_and_stores_only_its_hash(tmp_path):
    file = tmp_path / "tokens"
    first = make_token(file, "vision", "--prefix", "a/", "--prefix", "b/c", "--write")
    file.write_bytes(file.read_bytes().rstrip())  # As some editors leave it.
    second = make_token(file, "audit", "--all-runs")

    grants = [Tokens(file).authenticate(f"Bearer {token}") for token in (first, second)]
    assert [(one.name, one.access, one.prefixes) for one in grants] == [
        ("vision", "write", ("a", "b/c")),
        ("audit", "read", ("",)),
    ]
    assert not [token for token in (first, second) if token in file.read_text()]
    assert not file.stat().st_mode & 0o007


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["new"], "Give either"),
        (["new", "--prefix", "/"], "Give either"),
        (["new", "--prefix", "a", "--all-runs"], "Give either"),
        (["new", "--prefix", "a/*"], "no pattern"),
        (["new", "--prefix", "a/.."], "cannot name a run"),
        (["two\nlines", "--all-runs"], "plain text"),
        (["taken", "--all-runs"], "Choose another name"),
        (["new", "--all-runs", "--tokens", "/dev/null/tokens"], "Cannot write"),
    ],
)
def test_the_command_refuses_mistakes(tmp_path, arguments, advice):
    file = tmp_path / "tokens"
    make_token(file, "taken", "--all-runs")
    before = file.read_bytes()
    with pytest.raises(UsageError, match=advice):
        make_token(file, *arguments)
    assert file.read_bytes() == before
