"""DeepSpeed engines on real ranks. A function whose name has no `test_` runs on each rank."""

import logging
import os
import re
import signal
import sys
from contextlib import chdir, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import wdcp
from benchmarks.zero import jobs, sizes
from tests.helpers import assert_same, cli, no_warnings, replays, snippets
from tests.training.distributed.deepspeed_jobs import (
    Awkward,
    Case,
    gathered_state,
    link_moments,
    model_weights,
    own_state,
)
from tests.training.distributed.deepspeed_ranks import fork_ranks
from tests.training.distributed.launch import assert_passed
from wdcp.reader.checkpoint import CheckpointReader
from wdcp.training.save import snapshots

pytestmark = [pytest.mark.extra, pytest.mark.timeout(900)]

CPU = {"device": "cpu", "pin_memory": False}
CASES = {
    # Stage 3 goes first, because it replaces torch's `linear` for good with one that rounds
    # differently.
    **{f"stage{stage}": Case(stage) for stage in (3, 2, 1, 0)},
    # In this mode, DeepSpeed cannot clip the gradient of a scalar.
    "stage0-fp32": Case(0, "fp32", config={"gradient_clipping": 0}),
    "stage0-fp16-fused": Case(0, "fp16", fused=True),
    "stage1-fp32-sgd": Case(1, "fp32", optimizer=torch.optim.SGD),
    "stage1-fp32-gradients": Case(1, config={"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage2-fp16": Case(2, "fp16"),
    "stage2-fused-accumulating": Case(2, fused=True, config={"gradient_accumulation_steps": 2}),
    "stage2-reordered": Case(2, zero={"round_robin_gradients": True, "parameter_alignment": True}),
    "stage2-offload": Case(2, fused=True, zero={"offload_optimizer": CPU}),
    "stage2-autocast": Case(
        2, "fp32", config={"torch_autocast": {"enabled": True, "dtype": "float16"}}
    ),
    "stage3-fp16-fused": Case(3, "fp16", fused=True),
    "stage3-fp32-init": Case(3, "fp32", optimizer=torch.optim.AdamW, zero_init=True),
    "stage3-offload": Case(3, fused=True, zero={"offload_optimizer": CPU, "offload_param": CPU}),
}
KILLED_AT, TOTAL = 7, 10
STAGES = 1, 2, 3


def run(ranks, folder, *functions, **arguments):
    output, _ = fork_ranks(ranks, folder, functions, **arguments)
    for function in functions:
        assert_passed(ranks, folder, function, output)


@contextmanager
def naming(case):
    try:
        yield
    except Exception as error:
        error.add_note(f"In the case {case}.")
        raise


def train_and_save(url, engine, total, **options):
    with wdcp.Checkpointer(url, {"engine": engine}, **options) as checkpoints:
        return [jobs.step(engine) for _ in checkpoints.steps(total)]


def resume(url, engine, skip=(), **options):
    with wdcp.Checkpointer(url, {"engine": engine}, **options) as checkpoints:
        return checkpoints.resume(skip)


def train_without_wdcp(folder):
    for name, case in CASES.items():
        with naming(name):
            engine = case.engine()
            losses = [jobs.step(engine) for _ in range(TOTAL)]
            # Without ZeRO, the loss scale only grows in these few steps.
            assert bool(engine.skipped_steps) == (case.dtype == "fp16" and case.stage > 0)
            assert engine.skipped_steps < KILLED_AT - 1
            torch.save((losses, own_state(engine)), folder.parent / f"{name}.{dist.get_rank()}")


def train_until_killed(folder):
    left_open = []
    for name, case in CASES.items():
        with naming(name), no_warnings():
            engine = case.engine()
            left_open.append(wdcp.Checkpointer(folder.parent / name, {"engine": engine}))
            for step in left_open[-1].steps(TOTAL, signals=[]):
                jobs.step(engine)
                if step == KILLED_AT:
                    break
    dist.barrier()
    (folder.parent / f"killed.{dist.get_rank()}").touch()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume_and_finish(folder):
    for name, case in CASES.items():
        with naming(name), no_warnings():
            engine = case.engine(seed=1)
            losses = train_and_save(folder.parent / name, engine, TOTAL)
            torch.save((losses, own_state(engine)), folder.parent / f"{name}.{dist.get_rank()}.new")


@pytest.fixture(scope="module")
def killed_and_resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    output, status = fork_ranks(2, folder, [train_without_wdcp, train_until_killed])
    assert_passed(2, folder, train_without_wdcp, output)
    assert status
    assert len([*folder.glob("killed.*")]) == 2, output[-4000:]
    run(2, folder, resume_and_finish)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_killed_and_resumed_run_equals_one_without_wdcp(killed_and_resumed, name):
    for rank in (0, 1):
        (all_losses, expected), (losses, actual) = (
            torch.load(killed_and_resumed / f"{name}.{rank}{end}", weights_only=False)
            for end in ("", ".new")
        )
        # The last save may have been in flight.
        assert TOTAL - len(losses) in (KILLED_AT - 1, KILLED_AT)
        assert_same(losses, all_losses[-len(losses) :])
        assert_same(actual, expected)
    assert replays(killed_and_resumed / name)[TOTAL] > TOTAL - KILLED_AT


def save_each_stage(folder):
    for stage in STAGES:
        engine = Case(stage, config={"gradient_accumulation_steps": 2}).engine()
        train_and_save(folder.parent / f"run{stage}", engine, 3)
        link_moments(engine)
        state = gathered_state(engine), model_weights(engine), engine.get_lr()
        if dist.get_rank() == 0:
            torch.save(state, folder.parent / f"expected{stage}")


@pytest.fixture(scope="module")
def saved_on_two(tmp_path_factory):
    run(2, folder := tmp_path_factory.mktemp("two"), save_each_stage)
    return folder


def resume_each_stage(folder, saved):
    for was, now in ((1, 1), (2, 2), (3, 3), (3, 1), (2, 3)):
        with naming(f"from stage {was} to stage {now}"):
            url = folder / f"{was}-{now}"
            if dist.get_rank() == 0:
                wdcp.copy(f"{saved}/run{was}", url)
            dist.barrier()
            engine = Case(now, config={"gradient_accumulation_steps": 4}).engine(seed=1)
            assert resume(url, engine) == engine.global_steps == 3
            state = gathered_state(engine), model_weights(engine), engine.get_lr()
            assert_same(state, torch.load(f"{saved}/expected{was}"))

            assert len(train_and_save(url, engine, 4)) == 1
            assert engine.global_steps == 4
            assert_holds(wdcp.load(url)["engine"], gathered_state(engine), step=4)


def assert_holds(saved, gathered, step):
    names = sorted(gathered, key=lambda name: not name.endswith("weight"))
    assert len(saved["optimizer"]["state"]) == len(names)
    for number, name in enumerate(names):
        state = {"master": saved["model"][name], **saved["optimizer"]["state"][number]}
        assert state.pop("step") == step
        assert_same(state, gathered[name], name)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_run_resumes_on_other_ranks_and_at_other_stages(saved_on_two, tmp_path, ranks):
    run(ranks, tmp_path, resume_each_stage, saved=str(saved_on_two))


@pytest.mark.parametrize("stage", STAGES)
def test_one_process_loads_whole_tensors_without_deepspeed(saved_on_two, monkeypatch, stage):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    gathered, weights, _ = torch.load(saved_on_two / f"expected{stage}")

    saved = wdcp.load(saved_on_two / f"run{stage}")["engine"]

    assert_holds(saved, gathered, step=3)
    assert saved["model"]["head.weight"] is saved["model"]["tokens.weight"]
    assert_same(
        {name: one.to(weights[name].dtype) for name, one in saved["model"].items()}, weights
    )
    Awkward().load_state_dict(saved["model"])


TOKENS = torch.arange(48).view(3, 16)


def train_gpt2(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=256, n_positions=16, n_embd=12, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    for stage in STAGES:
        engine = Case(stage).engine(model=lambda: GPT2LMHeadModel(config))
        with wdcp.Checkpointer(folder / f"run{stage}", {"engine": engine}) as checkpoints:
            for _ in checkpoints.steps(2):
                tokens = torch.randint(256, (2, 16))
                engine.backward(engine(tokens, labels=tokens).loss)
                engine.step()
        engine.eval()
        with torch.no_grad():
            logits = engine(TOKENS).logits
        if dist.get_rank() == 0:
            config.save_pretrained(folder)
            torch.save(logits, folder / f"logits{stage}")


def test_an_export_gives_the_same_logits_in_from_pretrained(tmp_path):
    from transformers import GPT2LMHeadModel

    run(2, tmp_path, train_gpt2)

    folder = tmp_path / "train_gpt2"
    for stage in STAGES:
        export, config = tmp_path / f"export{stage}", folder / "config.json"
        cli("restore", folder / f"run{stage}", "-o", f"{export}/", "--config", config, check=True)
        model = GPT2LMHeadModel.from_pretrained(export, dtype=torch.bfloat16)
        assert_same(model(TOKENS).logits, torch.load(folder / f"logits{stage}"))


SIZED = [(stage, fused) for stage in STAGES for fused in (False, True)]


def save_larger_models(folder):
    for stage, fused in SIZED:
        sizes.save_steps(folder.parent / f"{stage}-{fused}", stage, fused=fused, width=128)


@pytest.fixture(scope="module")
def larger_runs(tmp_path_factory):
    run(2, folder := tmp_path_factory.mktemp("larger"), save_larger_models)
    return folder


@pytest.mark.parametrize(("stage", "fused"), SIZED)
def test_deltas_are_small_and_cost_no_more_than_in_one_process(larger_runs, tmp_path, stage, fused):
    url = larger_runs / f"{stage}-{fused}"

    assert sizes.delta_ratio(url) >= 7
    assert sizes.against_one_process(url, tmp_path / "alone") <= 1.05


def count_collectives():
    return sum(one._get_sequence_number_for_group() for one in dist.distributed_c10d._world.pg_map)


def hold_only_own_share(folder):
    decode, decoded = CheckpointReader.arrays, []

    def counting_decode(*arguments):
        arrays = decode(*arguments)
        decoded.extend(words.nbytes for _, words in arrays.values())
        return arrays

    for stage in STAGES:
        url, engine = folder / str(stage), jobs.gpt_engine(jobs.configuration(stage), 64, 1)
        whole = 12 * sum(getattr(one, "ds_numel", one.numel()) for one in engine.parameters())
        with wdcp.Checkpointer(url, {"engine": engine}) as checkpoints:
            for step in (1, 2):
                jobs.step(engine)
                before = count_collectives()
                with mock.patch.object(snapshots, "copy_now", wraps=snapshots.copy_now) as copy:
                    checkpoints.save(step).result()
                assert count_collectives() == before > 0
                copied = sum(buffer.words.nbytes for _, buffer in copy.call_args.args[0])
                assert copied == pytest.approx(whole / 2, rel=0.02)
        decoded.clear()
        with mock.patch.object(CheckpointReader, "arrays", counting_decode):
            resume(url, engine)
        assert sum(decoded) == pytest.approx(whole / 2, rel=0.02)


def use_the_other_options(folder):
    options = {"overlap": True, "frozen": "trust", "allow_pickle": True}
    for stage in (2, 3):
        engine, url = Case(stage, optimizer=torch.optim.AdamW).engine(), folder / str(stage)
        with no_warnings():
            train_and_save(url, engine, 3, **options)
        assert "model" in wdcp.load(url)["engine"]  # Nothing was pickled.
        expected = own_state(engine)
        jobs.step(engine)
        with torch.no_grad():
            engine(TOKENS)  # Under stage 3, this leaves weights gathered.
        assert resume(url, engine, **options) == 3
        assert_same(own_state(engine), expected)


def notice_a_change_to_a_trusted_weight(folder):
    import deepspeed

    engine = Case(3).engine()
    weight = engine.module.frozen.weight
    with wdcp.Checkpointer(folder, {"engine": engine}, frozen="trust") as checkpoints:
        checkpoints.save(1)
        weight.ds_tensor.data.fill_(1)  # torch does not count this, so it is never read.
        checkpoints.save(2).result()
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0), torch.no_grad():
            weight.fill_(2)
        checkpoints.save(3)
    saved = [wdcp.load(folder, step)["engine"]["model"]["frozen.weight"] for step in (1, 2, 3)]
    assert_same(saved[1], saved[0])
    assert saved[2].eq(2).all()


def skip_parts(folder):
    for stage in (2, 3):
        trained, url = Case(stage).engine(), folder / str(stage)
        train_and_save(url, trained, 2)
        link_moments(trained)
        engine = Case(stage).engine(seed=1)
        skipped = {name: model_weights(engine)[name] for name in ("up.weight", "frozen.bias")}
        resume(url, engine, skip=[f"engine.model.{name}" for name in skipped])
        assert_same(model_weights(engine), model_weights(trained) | skipped)
        moments = {name: state["exp_avg"] for name, state in gathered_state(engine).items()}
        assert not moments["up.weight"].any()
        assert_same(moments["down.weight"], gathered_state(trained)["down.weight"]["exp_avg"])

        engine = Case(stage).engine(seed=1)
        wdcp.load(url, only="engine.model", into={"engine": engine}, rank=dist.get_rank())
        assert_same(model_weights(engine), model_weights(trained))
        assert not engine.global_steps
        assert not engine.optimizer.state


def save_without_an_optimizer(folder):
    import deepspeed

    def reference(stage, seed):
        config = jobs.configuration(stage)
        del config["optimizer"], config["scheduler"]
        torch.manual_seed(seed)
        return deepspeed.initialize(model=Awkward().eval(), config=config)[0]

    for stage in (0, 3):
        saved, loaded = reference(stage, 0), reference(stage, 1)
        with wdcp.Checkpointer(folder / str(stage), {"engine": saved}) as checkpoints:
            checkpoints.save(1)
        with torch.no_grad():
            assert not loaded(TOKENS).equal(saved(TOKENS))
            resume(folder / str(stage), loaded)
            assert_same(loaded(TOKENS), saved(TOKENS))


def refuse_what_does_not_fit(folder):
    def transposed():
        model = Awkward()
        model.up = torch.nn.Linear(13, 7)
        return model

    train_and_save(folder, Case(2).engine(), 1)
    for engine, problem in (
        (Case(2).engine(model=transposed), "engine.model.up.weight"),
        (Case(2, "fp16").engine(), "engine.loss_scaler"),
        (Case(2, optimizer=torch.optim.AdamW).engine(), "engine.scheduler"),
    ):
        before = own_state(engine)
        with pytest.raises(wdcp.MismatchError, match=problem):
            resume(folder, engine)
        assert_same(own_state(engine), before)


def refuse_to_save_between_micro_batches(folder):
    counted, marked, unmanaged = (
        Case(2, config={"gradient_accumulation_steps": 2} | more).engine()
        for more in ({}, {}, {"managed_gradient_accumulation": False})
    )
    marked.set_gradient_accumulation_boundary(False)
    for number, engine in enumerate((counted, marked, unmanaged)):
        engine.backward(engine(TOKENS).mean())
        if engine is counted:
            engine.step()
        with wdcp.Checkpointer(folder / str(number), {"engine": engine}) as checkpoints:
            with pytest.raises(wdcp.UnstorableError, match="middle of gradient accumulation"):
                checkpoints.save(1)
            if engine is marked:
                engine.set_gradient_accumulation_boundary(True)
            engine.backward(engine(TOKENS).mean())
            engine.step()
            assert checkpoints.save(1).result() == engine.global_steps == 1


def assert_refused(folder, state, name):
    with (
        pytest.raises(wdcp.UnstorableError, match=name),
        wdcp.Checkpointer(folder, state) as checkpoints,
    ):
        next(checkpoints.steps(1))


def refuse_before_training(folder):
    import deepspeed
    from deepspeed.moe.layer import MoE

    engine = Case(3).engine()
    assert_refused(folder, {"model": engine.module}, "Put the engine")
    assert_refused(folder, {"engine": engine, "optimizer": engine.optimizer}, "Put the engine")
    own = Case(3, optimizer=torch.optim.AdamW).engine()
    assert_refused(folder, {"engine": own, "optimizer": own.client_optimizer}, "part of engine")
    sliced = Case(2).engine()
    assert_refused(folder, {"engine": sliced, "model": sliced.module}, "part of engine")
    with pytest.raises(wdcp.UnstorableError, match="ranks that are not saving"):
        resume(folder / f"alone{dist.get_rank()}", sliced, group="local")
    with mock.patch.object(sliced, "seq_dp_world_size", 1):  # As a Megatron `mpu` would set it.
        assert_refused(folder, {"engine": sliced}, "only some ranks")
    with mock.patch.object(deepspeed, "__version__", "0.9.5+abc"):
        assert_refused(folder, {"engine": engine}, "before 0.20.3")
    # A CPU cannot start these, so they are set only once the engine has been built.
    for name, setting, value in (
        ("NVMe offload", "offload_param", mock.Mock(device="nvme")),
        ("offload ratio", "offload_optimizer", mock.Mock(ratio=0.5)),
        ("ZeRO++", "zero_quantized_weights", True),
    ):
        with mock.patch.dict(vars(engine._config.zero_config), {setting: value}):
            assert_refused(folder, {"engine": engine}, re.escape(name))
    # Only FusedAdam can be offloaded, and on a CPU that is another class.
    with mock.patch.object(engine.optimizer, "offloaded_states", {"optim_states"}):
        assert_refused(folder, {"engine": engine}, "reload_states")

    adafactor = Case(2).engine()
    adafactor.optimizer.optimizer = torch.optim.Adafactor(adafactor.optimizer.param_groups)
    assert_refused(folder, {"engine": adafactor}, "Adafactor")
    hpz = Case(3, zero={"zero_hpz_partition_size": 2}).engine()
    assert_refused(folder, {"engine": hpz}, "hpZ")
    config = jobs.configuration(1)
    experts, *_ = deepspeed.initialize(model=MoE(4, torch.nn.Linear(4, 4), 2), config=config)
    assert_refused(folder, {"engine": experts}, "mixture of experts")
    stages = deepspeed.PipelineModule([torch.nn.Linear(4, 4) for _ in "ab"], num_stages=2)
    pipeline, *_ = deepspeed.initialize(model=stages, config=config)
    assert_refused(folder, {"engine": pipeline}, "pipeline parallelism")


def warn_of_a_model_without_its_engine(folder):
    state = {"model": Case(2).engine().module}
    with (
        mock.patch.object(logging.getLogger("wdcp"), "warning") as warning,
        wdcp.Checkpointer(folder, state) as checkpoints,
    ):
        checkpoints.save(1)
    assert ("Put the engine" in str(warning.call_args_list)) == (dist.get_rank() == 0)


def freeze_and_unfreeze_without_zero(folder):
    def build():
        engine = Case(0, "fp32", config={"gradient_clipping": 0}, optimizer=torch.optim.AdamW)
        return engine.engine()

    def train(engine, steps):
        for step in steps:
            engine.module.up.requires_grad_(step not in (1, 2))
            engine.module.frozen.requires_grad_(step > 0)
            jobs.step(engine)

    train(unbroken := build(), range(4))
    for total in (2, 4):
        engine = build()
        with no_warnings(), wdcp.Checkpointer(folder, {"engine": engine}) as checkpoints:
            train(engine, checkpoints.steps(total))
    assert_same(model_weights(engine), model_weights(unbroken))


def run_the_documented_loop(folder):
    folder.mkdir(exist_ok=True)
    with chdir(folder):
        exec(snippets("docs/deepspeed.md", "python")[0], {})


SCENARIOS = [
    hold_only_own_share,
    use_the_other_options,
    notice_a_change_to_a_trusted_weight,
    skip_parts,
    save_without_an_optimizer,
    refuse_what_does_not_fit,
    refuse_to_save_between_micro_batches,
    refuse_before_training,
    warn_of_a_model_without_its_engine,
    freeze_and_unfreeze_without_zero,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_two_ranks(tmp_path, scenario):
    run(2, tmp_path, scenario)


def test_the_documented_loop_and_export(tmp_path):
    from safetensors.torch import load_file

    run(2, tmp_path, run_the_documented_loop)

    folder = tmp_path / "run_the_documented_loop"
    (command,) = snippets("docs/deepspeed.md", "sh")
    cli(*command.split()[1:], cwd=folder, check=True)
    weights = wdcp.load(folder / "runs/zero", only="engine.model")["engine"]["model"]
    exported = load_file(folder / "export/model.safetensors")
    assert_same(exported, {name: one.bfloat16() for name, one in weights.items()})
