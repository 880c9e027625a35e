"""The files in server/deploy, and the operator's page, agree with a real server and each other."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from typer.main import get_command

import wdcp
from tests.helpers import ROOT, snippets, steps
from tests.server.certificates import Authority
from wdcp.repository.grpc import wire
from wdcp.sizes import parse_size
from wdcp_server import main
from wdcp_server.auth.tokens import add_token
from wdcp_server.server import _CLEAN_UP_SECONDS

DEPLOY = ROOT / "server/deploy"
PAGE = (ROOT / "docs/server.md").read_text()
PROGRAMS = Path(sys.executable).parent
FLAGS = {f"WDCP_SERVER_{one.name.upper()}": one for one in get_command(main.app).params}
SOME_RUN = ROOT / "tests/stored_runs/format-1/run"


def text(name):
    return (DEPLOY / name).read_text()


def instructions(dockerfile, name):
    lines = re.findall(rf"^{name} (.*)", text(dockerfile).replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line) for line in lines]


def unit(key):
    return re.findall(rf"^{key}=(.*)", text("wdcp-server.service"), re.MULTILINE)


def assignments(words):
    return dict(one.split("=", 1) for one in words)


def by_name(items, field):
    return {one["name"]: one[field] for one in items}


KINDS = {one["kind"]: one for one in yaml.safe_load_all(text("kubernetes.yaml"))}
POD = KINDS["Deployment"]["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
PORTS = by_name(CONTAINER["ports"], "containerPort")
JOB = yaml.safe_load(text("rayjob.yaml"))
WORKERS = JOB["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]
WORKER_POD = WORKERS["template"]["spec"]
JOB_URL = urlsplit(JOB["spec"]["entrypoint"].split()[-1])
IMAGE_SETTINGS = assignments(*instructions("Dockerfile", "ENV"))
POD_SETTINGS = IMAGE_SETTINGS | by_name(CONTAINER["env"], "value")
UNIT_SETTINGS = assignments(unit("Environment"))


def moved(settings, root):
    """The same settings, with their paths under `root` and their addresses on loopback."""
    return {
        name: f"{root}{value}" if value[0] == "/" else re.sub(r".*:\d+$", "127.0.0.1:0", value)
        for name, value in settings.items()
        if name.startswith("WDCP_")
    }


@contextmanager
def running(settings, root, *flags):
    """Yield its ports by name, and expect a clean exit on SIGTERM."""
    environment = os.environ | moved(settings, root)
    names = ["grpc", "metrics"] if "WDCP_SERVER_METRICS" in settings else ["grpc"]
    with subprocess.Popen(
        [PROGRAMS / "wdcp-server", *flags], env=environment, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield {name: int(next(server.stdout).rpartition(":")[2]) for name in names}
        finally:
            server.terminate()
    assert server.returncode == 0


def make_secrets(folder):
    """What the operator has made, by the names that the files' comments give."""
    authority = Authority(folder)
    identity = authority.issue("server")
    token = add_token(folder / "tokens", "team", ["team"], write=True)
    return {
        "tls.crt": Path(identity.certificate).read_text(),
        "tls.key": Path(identity.key).read_text(),
        "tokens": (folder / "tokens").read_text(),
        "ca.crt": Path(authority.certificate).read_text(),
        "token": token,
    }


def place(folder, secrets, names):
    folder.mkdir(parents=True)
    for name in names:
        (folder / name).write_text(secrets[name])


def mount_secrets(pod, root, secrets):
    keys = {
        "wdcp-tls": ["tls.crt", "tls.key"],
        "wdcp-tokens": ["tokens"],
        "wdcp-client": ["token", "ca.crt"],
    }
    volumes = {one["name"]: one for one in pod["volumes"]}
    for mount in pod["containers"][0]["volumeMounts"]:
        if secret := volumes[mount["name"]].get("secret"):
            assert "subPath" not in mount
            place(Path(f"{root}{mount['mountPath']}"), secrets, keys[secret["secretName"]])


def get(port, path):
    connection = HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200
        return response.read().decode()
    finally:
        connection.close()


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    """The ports of the pod's server, once the RayJob's worker has saved a step to it."""
    root = tmp_path_factory.mktemp("pod")
    secrets = make_secrets(root)
    mount_secrets(POD, root, secrets)
    mount_secrets(WORKER_POD, root, secrets)
    with running(POD_SETTINGS, root) as ports:
        with pytest.MonkeyPatch.context() as patch:
            worker = by_name(WORKER_POD["containers"][0]["env"], "value")
            for name, value in moved(worker, root).items():
                patch.setenv(name, value)
            url = JOB_URL._replace(netloc=f"127.0.0.1:{ports['grpc']}").geturl()
            with wdcp.Checkpointer(url, {"weights": np.arange(9.0)}) as checkpoints:
                checkpoints.save(1)
        assert steps(f"{root}{POD_SETTINGS['WDCP_SERVER_STORE']}{JOB_URL.path}") == [1]
        yield ports


@pytest.fixture(scope="module")
def families(pod):
    return list(text_string_to_metric_families(get(pod["metrics"], "/metrics")))


@pytest.mark.parametrize("name", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_the_pods_probes_pass(pod, name):
    if request := CONTAINER[name].get("httpGet"):
        # The kubelet reads no more than this, and there may be thousands of runs.
        reply = get(pod[request["port"]], request["path"])
        assert 0 < len(reply) < 10_000
        assert "wdcp_run_step" not in reply
    else:
        socket.create_connection(("127.0.0.1", pod[CONTAINER[name]["tcpSocket"]["port"]])).close()


def test_the_alerts_name_real_metrics_and_outcomes(families):
    rules = text("alerts.yaml")
    samples = [sample for family in families for sample in family.samples]
    labels = {sample.name: sample.labels for sample in samples}
    assert set(re.findall(r"\b(?:wdcp|process)_\w+", rules)) <= labels.keys()
    assert "outcome" in labels["wdcp_calls_total"]
    assert set(re.findall(r"\w+Error", rules)) <= {kind.__name__ for kind in wire.STATUS_CODES}
    job = JOB["metadata"]
    assert labels["wdcp_run_step_age_seconds"] == {"run": f"{job['namespace']}/{job['name']}"}
    tested = set(re.findall(r"alertname: (\w+)", text("alerts.test.yaml")))
    assert set(re.findall(r"alert: (\w+)", rules)) == tested


def test_the_page_lists_every_metric_with_its_labels(families):
    listed = {
        name: set(re.findall(r"\w+", labels))
        for names, labels in re.findall(r"^\| (`wdcp_.*?)\|(.*?)\|", PAGE, re.MULTILINE)
        for name in re.findall(r"\w+", names)
    }
    assert listed == {
        one.name + "_total" * (one.type == "counter"): one.samples[0].labels.keys() - {"le"}
        for one in families
        if one.name.startswith("wdcp_")
    }


@pytest.mark.parametrize("kind", ["image", "unit"])
def test_a_server_starts_as_the_file_says(kind, tmp_path, monkeypatch):
    secrets = make_secrets(tmp_path)
    place(tmp_path / "etc/wdcp", secrets, ["tls.crt", "tls.key", "tokens"])
    settings = IMAGE_SETTINGS if kind == "image" else UNIT_SETTINGS
    given = re.findall(r"(--[\w-]+) (/etc/\S+)", text("Dockerfile")) if kind == "image" else []
    shutil.copytree(SOME_RUN, f"{tmp_path}{settings['WDCP_SERVER_STORE']}/team/gpt")
    monkeypatch.setenv("WDCP_CA_FILE", str(tmp_path / "authority.pem"))
    monkeypatch.setenv("WDCP_TOKEN", secrets["token"])

    with running(settings, tmp_path, *(f"{flag}={tmp_path}{at}" for flag, at in given)) as ports:
        url = f"wdcps://127.0.0.1:{ports['grpc']}"
        assert steps(f"{url}/team/gpt") == steps(SOME_RUN)
        with pytest.raises(wdcp.StorageError, match="only for runs under team"):
            steps(f"{url}/other/gpt")


@pytest.mark.parametrize(
    ("settings", "grace", "writable"),
    [
        (
            POD_SETTINGS,
            POD["terminationGracePeriodSeconds"],
            [one["mountPath"] for one in CONTAINER["volumeMounts"] if not one.get("readOnly")],
        ),
        (
            UNIT_SETTINGS,
            *unit("TimeoutStopSec"),
            [f"/var/lib/{unit('StateDirectory')[0]}", f"/var/cache/{unit('CacheDirectory')[0]}"],
        ),
        (
            IMAGE_SETTINGS,
            *re.findall(r"--stop-timeout (\d+)", text("Dockerfile")),
            re.search(r"install -d .*?(/.*)", text("Dockerfile"))[1].split(),
        ),
    ],
    ids=["pod", "unit", "image"],
)
def test_settings_are_real_with_room_to_write_and_time_to_drain(settings, grace, writable):
    assert settings.keys() - {"PATH", "NUMBA_CACHE_DIR"} <= FLAGS.keys()
    for name in ("WDCP_SERVER_STORE", "NUMBA_CACHE_DIR"):
        assert any(Path(settings[name]).is_relative_to(folder) for folder in writable)
    drain = settings.get(name := "WDCP_SERVER_DRAIN_TIMEOUT", FLAGS[name].default)
    assert float(grace) > float(drain) + 2 * _CLEAN_UP_SECONDS


def test_the_job_reaches_the_pod_through_the_service():
    service, template = KINDS["Service"], KINDS["Deployment"]["spec"]["template"]
    assert JOB_URL.hostname == "{name}.{namespace}.svc".format(**service["metadata"])
    assert JOB_URL.port == by_name(service["spec"]["ports"], "port")["grpc"]
    assert by_name(service["spec"]["ports"], "targetPort") == {name: name for name in PORTS}
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert POD_SETTINGS["WDCP_SERVER_LISTEN"] == f"0.0.0.0:{PORTS['grpc']}"
    assert POD_SETTINGS["WDCP_SERVER_METRICS"] == f"0.0.0.0:{PORTS['metrics']}"
    assert {"ports": [{"port": "grpc"}]} in KINDS["NetworkPolicy"]["spec"]["ingress"]


def test_the_pod_fits_its_image_and_its_memory():
    user = POD["securityContext"]
    assert instructions("Dockerfile", "USER") == [[f"{user['runAsUser']}:{user['runAsGroup']}"]]
    assert f"-t {CONTAINER['image']} " in text("Dockerfile")
    assert POD["enableServiceLinks"] is False
    limit = parse_size("limit", CONTAINER["resources"]["limits"]["memory"])
    assert parse_size("budget", POD_SETTINGS["WDCP_SERVER_MEMORY"]) <= limit // 2


def test_the_job_fits_its_image_and_its_script():
    script = JOB["spec"]["entrypoint"].split()[1]
    (source,) = (one[-2] for one in instructions("ray.Dockerfile", "COPY") if one[-1] == script)
    assert f"num_workers={WORKERS['replicas']})" in (ROOT / source).read_text()
    assert f"-t {WORKER_POD['containers'][0]['image']} " in text("ray.Dockerfile")
    assert f"ray:{JOB['spec']['rayClusterSpec']['rayVersion']}-" in text("ray.Dockerfile")


@pytest.mark.parametrize("dockerfile", ["Dockerfile", "ray.Dockerfile"])
def test_an_image_is_given_all_that_the_package_is_built_from(dockerfile):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    copied = {
        word
        for words in instructions(dockerfile, "COPY")
        for word in words[:-1]
        if not word.startswith(("--", "/"))
    }
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert copied >= {"pyproject.toml", project["project"]["readme"], *packages}
    assert copied <= set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / one).exists() for one in copied)
    for extras in re.findall(r'"\.\[(.*)\]"', text(dockerfile)):
        assert set(extras.split(",")) <= project["project"]["optional-dependencies"].keys()


def test_the_page_lists_every_flag_with_its_variable_and_default():
    rows = re.findall(r"^\| `(--\S+)` \| `(\w+)` \|(.*?)\|", PAGE, re.MULTILINE)
    # A default that is not a value is told in words.
    listed = {name: (flag, re.findall("`(.*)`", default)) for flag, name, default in rows}
    assert listed == {
        name: (one.opts[0], [str(one.default)] if one.default else [])
        for name, one in FLAGS.items()
    }


def test_the_page_lists_every_variable_of_a_client():
    source = (ROOT / "wdcp/repository/grpc/credentials.py").read_text()
    variable = r"WDCP_(?!SERVER_)[A-Z_]+"
    assert set(re.findall(f"`({variable})`", PAGE)) == set(re.findall(variable, source))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
@pytest.mark.slow
def test_the_pages_commands_list_a_run_over_tls(tmp_path):
    shutil.copytree(SOME_RUN, tmp_path / "runs/team/gpt")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = "".join(snippets("docs/server.md", "sh")).replace("7411", str(port))
    # On a loaded machine, the server may take longer to start than a command waits.
    script = script.replace("wdcp list", "wdcp list --timeout 120") + "wait $!\n"
    with subprocess.Popen(
        ["sh", "-ec", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            shell.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        output = shell.stdout.read()

    assert shell.returncode == 0
    assert "gpt" in output
    assert (tmp_path / "team.token").stat().st_mode & 0o077 == 0
