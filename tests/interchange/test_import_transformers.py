import json
import random
import shlex
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import wdcp
from tests.helpers import assert_same, catalog, no_warnings, snippets, verified
from tests.interchange.helpers import run

pytestmark = pytest.mark.extra


def gpt(seed=0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def trained(model, folder):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder, max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
    Trainer(model, arguments, train_dataset=data).train()
    return folder / "checkpoint-2"


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = gpt()
    return model, trained(model, tmp_path_factory.mktemp("trainer")), draws()


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "output/checkpoint-2")


def test_a_trainers_checkpoint_comes_back_whole(original, source, folder, tmp_path):
    model, _, next_draws = original
    torch.save(torch.GradScaler("cpu").state_dict(), source / "scaler.pt")
    assert "lm_head.weight" not in safetensors.torch.load_file(source / "model.safetensors")

    assert run("import", source, folder)["step"] == 2
    run("restore", folder, "-o", tmp_path / "all.pt")

    expected = {
        one: torch.load(source / f"{one}.pt") for one in ("optimizer", "scheduler", "scaler")
    }
    expected["trainer"] = json.loads((source / "trainer_state.json").read_text())
    assert_same(torch.load(tmp_path / "all.pt"), expected | {"model": dict(model.state_dict())})
    with wdcp.Checkpointer(folder, {"model": (live := gpt(1))}) as checkpoints:
        assert checkpoints.resume() == 2
    assert draws() == next_draws
    assert_same(live.state_dict(), model.state_dict())


def test_weights_that_transformers_renames_on_saving_fit_the_live_model(folder, tmp_path):
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=32, num_attention_heads=1, **sizes))
    source = trained(model, tmp_path / "output")
    model.gpt_neox.final_layer_norm.double().weight.data += 1e-12
    model.save_pretrained(source)
    assert {*safetensors.torch.load_file(source / "model.safetensors")} != {*model.state_dict()}

    run("import", source, folder)
    assert_same(wdcp.load(folder)["model"], dict(model.state_dict()))


def test_a_model_that_transformers_lacks_is_imported_as_it_was_saved(source, folder):
    (source / "config.json").write_text('{"architectures": ["MyOwnModel"]}')
    run("import", source, folder)

    saved = safetensors.torch.load_file(source / "model.safetensors")
    assert_same(wdcp.load(folder)["model"], saved)


def test_adapters_go_under_their_own_name_and_back_to_peft(folder, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    model = get_peft_model(gpt(), LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM"))
    source = trained(model, tmp_path / "output")

    assert run("import", source, folder)["entries"] == [
        "adapter",
        "optimizer",
        "scheduler",
        "trainer",
    ]
    run("restore", folder, "-o", tmp_path / "lora", "--config", source)

    opened = PeftModel.from_pretrained(gpt(), tmp_path / "lora")
    assert_same(opened.state_dict(), model.state_dict())


@pytest.mark.parametrize("how", ["peft", "add_adapter", "within a module", "Adagrad"])
def test_a_run_that_trained_lora_exports_what_peft_opens(folder, tmp_path, how):
    from peft import LoraConfig, PeftModel, get_peft_model

    extras = {"modules_to_save": ["ln_f"], "bias": "all", "use_dora": True}
    config = LoraConfig(r=2, fan_in_fan_out=True, **({} if how == "add_adapter" else extras))
    model, tokens = gpt(), torch.arange(8)[None]
    if how == "add_adapter":
        model.add_adapter(config)
    else:
        model = get_peft_model(model, config, adapter_name="mine")
    kind = torch.optim.Adagrad if how == "Adagrad" else torch.optim.AdamW
    state = {"model": model, "optimizer": kind(model.parameters(), lr=0.1)}
    only = []
    if how == "within a module":
        state["model"], only = torch.nn.ModuleDict({"net": model}), ["--only", "model.net"]
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for _ in checkpoints.steps(2):
            model(tokens, labels=tokens).loss.backward()
            state["optimizer"].step()
    config.save_pretrained(tmp_path / "config")

    run("restore", folder, "-o", tmp_path / "lora", "--config", tmp_path / "config", *only)

    opened = PeftModel.from_pretrained(gpt(), tmp_path / "lora")
    with torch.no_grad():
        assert_same(opened.eval()(tokens).logits, model.eval()(tokens).logits)
    written = safetensors.torch.load_file(tmp_path / "lora/adapter_model.safetensors")
    assert not any("wte" in name for name in written)


def test_the_state_of_several_ranks_is_stored_once(original, source, folder):
    (source / "rng_state.pth").rename(source / "rng_state_0.pth")
    shutil.copy(source / "rng_state_0.pth", source / "rng_state_1.pth")
    run("import", source, folder)

    assert_same(wdcp.load(folder, rank=1), wdcp.load(folder))
    assert_same(wdcp.load(folder, rank=1)["model"], dict(original[0].state_dict()))
    first, second = (part.state_bytes for part in catalog(folder).parts.values())
    assert second < first / 2
    assert not verified(folder).damaged


def test_what_is_missing_does_not_pass_silently(source, folder, tmp_path, caplog):
    with pytest.raises(wdcp.UsageError, match=r"such as .*checkpoint-2"):
        run("import", source.parent, folder)
    with pytest.raises(wdcp.UsageError, match="is at step 2"):
        run("import", source, folder, "--step", 3)
    (source / "rng_state.pth").unlink()
    run("import", source, tmp_path / "unseeded")
    assert "rng_state.pth is missing" in caplog.text

    (source / "optimizer.pt").unlink()
    with pytest.raises(wdcp.UsageError, match=r"no optimizer.pt.*import .*model.safetensors"):
        run("import", source, folder)
    assert run("import", source / "model.safetensors", folder)["entries"] == ["model"]


def test_a_cast_export_opens_in_that_dtype(original, source, folder, tmp_path):
    run("import", source, folder)
    run("restore", folder, "-o", tmp_path / "out", "--config", source, "--dtype", "bfloat16")

    opened = type(original[0]).from_pretrained(tmp_path / "out")
    assert_same(opened.lm_head.weight, original[0].lm_head.weight.bfloat16())


def pretrained():
    from transformers import AutoModelForCausalLM

    try:
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("no distilgpt2: `make test-all` downloads it from the Hugging Face Hub")


def test_a_fine_tuned_distilgpt2_gives_the_same_logits(folder, tmp_path):
    model, export = pretrained(), tmp_path / "export"
    tokens = torch.arange(100, 108)[None]
    with torch.no_grad():
        untuned = model(tokens).logits
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with wdcp.Checkpointer(folder, {"model": model, "optimizer": optimizer}) as checkpoints:
        for _ in checkpoints.steps(2):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    model.config.save_pretrained(tmp_path)

    run("restore", folder, "-o", export, "--max-shard-size", "200MB", "--config", tmp_path)
    opened, found = type(model).from_pretrained(export, output_loading_info=True)

    assert len([*export.glob("*.safetensors")]) == 3
    assert not any(found.values())
    assert opened.lm_head.weight is opened.transformer.wte.weight
    with torch.no_grad():
        assert_same(opened(tokens).logits, model(tokens).logits)
        assert not torch.equal(opened(tokens).logits, untuned)
    shutil.rmtree(tmp_path)  # About a gigabyte.


@no_warnings()
def test_the_page_on_moving_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (before, after), names = snippets("docs/moving.md", "python"), {}
    exec(before, names)
    for line in "".join(snippets("docs/moving.md", "sh")).splitlines():
        run(*shlex.split(line.removeprefix("wdcp ")))
    exec(after, names)

    assert_same(names["exported"].lm_head.weight, names["model"].lm_head.weight.bfloat16())
