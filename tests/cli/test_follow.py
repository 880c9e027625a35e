"""`wdcp follow`, and the folder that it keeps up to date."""

import itertools
import json
import os
import shutil
import signal
import sys
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import pytest
import safetensors.torch
import torch

import wdcp
from tests import forks
from tests.cli.helpers import printed
from tests.following.helpers import Trainer, cast, until
from tests.helpers import assert_same, files
from tests.interchange.helpers import run, run_without_torch
from wdcp.cli import main
from wdcp.reader.following import loop

SHARDED = ("--max-shard-size", "16")
INDEX = "model.safetensors.index.json"


def weights_at(step):
    return {name: torch.full((4,), float(step)) for name in "abc"}


def finish_at(url, step):
    """Take a run of `weights_at` to this step and finish it, so that a follower ends by itself."""
    state = {"model": weights_at(0)}
    with wdcp.Checkpointer(url, state) as checkpoints:
        for done in checkpoints.steps(step, signals=()):
            state["model"] = weights_at(done + 1)


def follow(*arguments):
    return [json.loads(line) for line in printed("follow", *arguments).splitlines()]


def shards_of(folder):
    return set(json.loads((folder / INDEX).read_text())["weight_map"].values())


def loaded(folder, shards=None):
    """Read a folder's weights from the files that `from_pretrained` would choose."""
    single = ["model.safetensors"] if (folder / "model.safetensors").exists() else None
    read = (
        safetensors.torch.load_file(folder / one) for one in shards or single or shards_of(folder)
    )
    return {name: tensor for shard in read for name, tensor in shard.items()}


def _command(arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
    sys.stdout.reconfigure(line_buffering=False, write_through=False)
    sys.argv = ["wdcp", "follow", *map(str, arguments)]
    main()


@contextmanager
def follower(tmp_path, *arguments):
    """Start the command. Yield its process, and the pipe that it prints to."""
    pipe, errors = tmp_path / "pipe", tmp_path / "errors"
    os.mkfifo(pipe)
    errors.touch()
    process = forks.process(partial(_command, arguments), {}, str(pipe), str(errors))
    process.start()
    try:
        with pipe.open() as lines:
            yield process, lines
    finally:
        process.kill()
        process.join()
    assert all(line.startswith("wdcp: ") for line in errors.read_text().splitlines())


def status(process):
    process.join(120)
    return process.exitcode


@pytest.mark.slow
def test_each_line_comes_after_its_step_is_in_place_until_the_run_ends(on_disk, tmp_path):
    output = tmp_path / "live"
    flags = "-o", output, "--dtype", "bf16", "--max-shard-size", "20KiB"
    with follower(tmp_path, on_disk.url, *flags) as (process, lines):

        def check(trainer, step):
            line = json.loads(lines.readline())
            assert (line["step"], line["output"]) == (step, str(output))
            assert line["metrics"] == {"square": step**2}
            assert_same(loaded(output), dict(cast(trainer.saved[step]["model"], torch.bfloat16)))

        until(lambda: "no checkpoint yet" in (tmp_path / "errors").read_text())
        with Trainer(on_disk.url, max_replay=2) as trainer:
            for step in range(1, 5):
                trainer.advance()
                check(trainer, step)
        wdcp.rollback(on_disk.url, 2)
        check(trainer, 2)
        with Trainer(on_disk.url) as trainer:
            trainer.advance()
            check(trainer, 3)
            trainer.finish()
        assert status(process) == 0


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_or_a_closed_pipe_ends_it_quietly(number, folder, tmp_path):
    output = tmp_path / "live"
    with Trainer(folder) as trainer, follower(tmp_path, folder, "-o", output) as (process, lines):
        trainer.advance()
        assert json.loads(lines.readline())["step"] == 1
        with pytest.raises(wdcp.UsageError, match="Another `wdcp follow` is writing"):
            follow(folder, "-o", output)
        if number == signal.SIGPIPE:
            lines.close()
            trainer.advance()
        else:
            os.kill(process.pid, number)
        assert status(process) == 128 + number

    assert_same(loaded(output), dict(trainer.saved[trainer.step]["model"]))
    assert sorted(files(output)) == [".wdcp-follow/files", "model.safetensors"]


def test_exact_passes_over_approximate_steps(folder, tmp_path, monkeypatch):
    real, seen = loop.updates, []
    with Trainer(folder, tolerance=0.25) as trainer:
        trainer.advance()

        def training_in_between(*arguments, **options):
            for update in real(*arguments, **options):
                seen.append(update.record.exact)
                yield update
                if len(seen) == 1:
                    trainer.advance()
                elif len(seen) == 2:
                    trainer.step += 1
                    trainer.checkpoints.save(trainer.step, exact=True).result()
                    trainer.finish()

        monkeypatch.setattr(loop, "updates", training_in_between)
        lines = follow(folder, "-o", tmp_path / "live", "--exact")

    assert (seen, [line["step"] for line in lines]) == ([True, False, True], [1, 3])


def test_a_loader_that_has_read_an_index_gets_that_step_or_an_error(folder, tmp_path):
    output = tmp_path / "live"

    def update(step):
        finish_at(folder, step)
        follow(folder, "-o", output, *SHARDED)
        return shards_of(output)

    first, second = update(1), update(2)
    assert_same(loaded(output, first), weights_at(1))
    third = update(3)
    assert {path.name for path in output.glob("*.safetensors")} == second | third
    assert not first & (second | third)


def test_a_single_file_keeps_its_layout_when_the_step_gets_more_digits(folder, tmp_path):
    sizes = set()
    with wdcp.Checkpointer(folder, {"model": weights_at(1)}) as checkpoints:
        for step in (1, 10**9):
            checkpoints.save(step).result()
            sizes.add(run("restore", folder, "-o", tmp_path / str(step))["bytes"])

    assert len(sizes) == 1


class Killed(BaseException):
    pass


@contextmanager
def killed_at(moment, folder):
    """From this change to a folder on, make every change fail, as if the process had died."""
    changes = itertools.count()

    def dying(real, path, *rest, **options):
        if str(path).startswith(str(folder)) and next(changes) >= moment:
            raise Killed
        return real(path, *rest, **options)

    with (
        mock.patch("os.replace", partial(dying, os.replace)),
        mock.patch("os.unlink", partial(dying, os.unlink)),
        mock.patch("shutil.rmtree", partial(dying, shutil.rmtree)),
        suppress(Killed),
    ):
        yield


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(SHARDED, SHARDED), ((), SHARDED), (SHARDED, ())])
def test_a_kill_at_any_moment_leaves_a_whole_step_and_a_restart_tidies_up(before, after, tmp_path):
    for step in (1, 2):
        finish_at(tmp_path / f"run{step}", step)
    left = []
    for moment in itertools.count():
        output, lines = tmp_path / f"live{moment}", []
        follow(tmp_path / "run1", "-o", output, *before)
        with killed_at(moment, output):
            lines = follow(tmp_path / "run2", "-o", output, *after)
        left.append(int(loaded(output)["a"][0]))
        assert_same(loaded(output), weights_at(left[-1]))
        for _ in range(2):
            follow(tmp_path / "run2", "-o", output)
        assert sorted(files(output)) == [".wdcp-follow/files", "model.safetensors"]
        if lines:
            break

    assert left == sorted(left)
    assert (left[0], left[-2]) == (1, 2)


def test_the_users_own_files_stay_and_their_weights_need_force(folder, tmp_path):
    finish_at(folder, 1)
    output, config = tmp_path / "live", tmp_path / "config.json"
    (output / "docs").mkdir(parents=True)
    config.write_text('{"dtype": "float32"}')
    own = {"tokenizer.json": b"{}", "docs/notes.txt": b"mine", "other.safetensors": b"mine"}
    replaced = {"config.json": b"{}", "model.safetensors": b"base"}
    for name, content in (own | replaced).items():
        (output / name).write_bytes(content)

    with pytest.raises(wdcp.UsageError, match=r"holds model\.safetensors, .* --force"):
        follow(folder, "-o", output, *SHARDED)
    with pytest.raises(wdcp.UsageError, match=r"holds config\.json, .* --force"):
        follow(folder, "-o", output, "--config", config)
    assert files(output) == own | replaced

    follow(folder, "-o", output, *SHARDED, "--force", "--config", config, "--dtype", "fp16")
    assert_same(loaded(output), cast(weights_at(1), torch.float16))
    follow(folder, "-o", output)
    assert files(output).items() > own.items()
    assert json.loads((output / "config.json").read_text()) == {"dtype": "float16"}


@pytest.mark.parametrize("flags", ["-o out", "-o out.safetensors --only model.a", "-o out.pt"])
def test_it_writes_what_restore_writes(flags, folder, tmp_path, monkeypatch):
    finish_at(folder, 2)
    for command in ("restore", "follow"):
        (tmp_path / command).mkdir()
        monkeypatch.chdir(tmp_path / command)
        assert run(command, folder, *flags.split(), "--dtype", "bf16")["step"] == 2

    followed = files(tmp_path / "follow")
    followed.pop("out/.wdcp-follow/files", None)
    if flags.endswith(".pt"):
        assert_same(torch.load("out.pt"), torch.load("../restore/out.pt"))
    else:
        assert followed == files(tmp_path / "restore")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "-o export/"),
        ("-o out --format dcp", "DCP folder cannot be replaced"),
        ("-o out --only modle", "no entry 'modle'"),
        ("-o out --rank 1", "no rank 1"),
        ("-o mine.pt", "exists. Pass --force"),
        ("-o mine.pt/", "is a file"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(flags, message, folder, tmp_path, monkeypatch):
    finish_at(folder, 1)
    (tmp_path / "mine.pt").write_text("precious")
    monkeypatch.chdir(tmp_path)
    before = files(tmp_path)

    with pytest.raises(wdcp.WdcpError, match=message):
        follow(folder, *flags.split())
    assert files(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("output", ["run", "run/live", "link/live"])
def test_an_output_within_the_run_is_refused_before_it_can_block_the_trainer(output, tmp_path):
    (tmp_path / "link").symlink_to("run")

    with pytest.raises(wdcp.UsageError, match="within the run's own folder"):
        follow(tmp_path / "run", "-o", tmp_path / output)
    assert not (tmp_path / "run").exists()


def test_following_and_averaging_need_no_torch(folder, tmp_path):
    finish_at(folder, 3)
    run_without_torch(
        ["follow", folder, "-o", tmp_path / "live", "--dtype", "bf16", *SHARDED],
        ["restore", folder, "-o", tmp_path / "mean", "--average", "3"],
    )

    assert_same(loaded(tmp_path / "live"), cast(weights_at(3), torch.bfloat16))
    assert_same(loaded(tmp_path / "mean"), weights_at(2))


@pytest.mark.extra
@pytest.mark.parametrize("lora", [False, True])
def test_from_pretrained_opens_the_folder(lora, folder, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=20))
    model.save_pretrained(base := tmp_path / "base")
    if lora:
        settings = LoraConfig(fan_in_fan_out=True)
        model = get_peft_model(GPT2LMHeadModel.from_pretrained(base), settings)
    model.save_pretrained(tmp_path / "own")
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
    output, tokens = tmp_path / "live", torch.arange(8)[None]
    for total in (1, 2):
        with wdcp.Checkpointer(folder, {"model": model, "optimizer": optimizer}) as checkpoints:
            for _ in checkpoints.steps(total):
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
        follow(folder, "-o", output, "--config", tmp_path / "own", "--max-shard-size", "2KB")

    if lora:
        adapters = (one / "adapter_model.safetensors" for one in (output, tmp_path / "own"))
        assert set(safetensors.torch.load_file(next(adapters))) == set(
            safetensors.torch.load_file(next(adapters))
        )
        opened = PeftModel.from_pretrained(GPT2LMHeadModel.from_pretrained(base), output)
    else:
        opened = GPT2LMHeadModel.from_pretrained(output)
    assert_same(opened.state_dict(), model.state_dict())
