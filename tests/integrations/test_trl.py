"""TRL's trainers, killed and resumed, are compared with runs without wdcp."""

import signal
from functools import partial

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    set_seed,
)

import wdcp
from tests.forks import launch
from tests.helpers import assert_same, saved_form, steps
from tests.integrations.hugging_face import (
    Crash,
    _own_globals,  # noqa: F401
    die_once_saved,
    listing,
)
from tests.integrations.test_transformers import Watch
from wdcp.integrations.transformers import train

pytestmark = pytest.mark.filterwarnings("ignore")

WORDS, STEPS = ["<pad>", "<eos>", *"abcdefghijklmn"], 7
TEXTS = [" ".join(WORDS[2 + start : 6 + start]) for start in range(4)]


@pytest.fixture
def folder(tmp_path):
    """A folder with a pretrained model, because TRL loads its reference model from one."""
    set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=16, num_attention_heads=2, eos_token_id=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    return tmp_path


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def make(folder, kind, watch=None, **arguments):
    set_seed(0)
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    shared = {"processing_class": tokenizer, "callbacks": [watch or Watch()]}
    arguments |= {"output_dir": str(folder / "output"), "use_cpu": True, "bf16": False}
    arguments |= {"max_steps": STEPS, "learning_rate": 0.01, "per_device_train_batch_size": 2}
    arguments |= {"logging_steps": 2, "save_strategy": "no", "report_to": "none"}
    arguments |= {"disable_tqdm": True}
    if kind == "SFT":
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return trl.SFTTrainer(
            LlamaForCausalLM.from_pretrained(
                folder / "base", quantization_config=nf4, device_map="cpu"
            ),
            trl.SFTConfig(**arguments),
            train_dataset=Dataset.from_dict({"text": TEXTS}),
            peft_config=LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
            **shared,
        )
    defaults = {"num_generations": 2, "steps_per_generation": 2, "num_iterations": 2}
    return getattr(trl, f"{kind}Trainer")(
        LlamaForCausalLM.from_pretrained(folder / "base"),
        reward_funcs=reward,
        args=getattr(trl, f"{kind}Config")(max_completion_length=4, **defaults | arguments),
        train_dataset=Dataset.from_dict({"prompt": TEXTS[:2]}),
        **shared,
    )


def result(trainer):
    log = [
        {name: str(value) for name, value in line.items() if "time" not in name}
        for line in trainer.state.log_history
        if "train_loss" not in line
    ]
    return saved_form({"model": trainer.model, "optimizer": trainer.optimizer}) | {"log": log}


def job(folder, kind, arguments, name, kill_after=-1):
    kill = partial(die_once_saved, folder / "run", kill_after)
    trainer = make(folder, kind, Watch(kill_after, kill), **arguments)
    trainer.train() if name == "unbroken" else train(trainer, folder / "run")
    torch.save(result(trainer), folder / name)


def assert_survives_a_kill(folder, kind, **arguments):
    run = partial(launch, job, folder, kind, arguments)
    assert run("resumed", 5) == [-signal.SIGKILL]
    assert steps(folder / "run")[-1] == 5
    assert run("resumed") == run("unbroken") == [0]
    resumed, unbroken = (
        torch.load(folder / name, weights_only=False) for name in ("resumed", "unbroken")
    )
    assert_same(resumed, unbroken)


def test_grpo_killed_within_a_generation(folder):
    reference = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2}
    entropy = {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 9.0}
    assert_survives_a_kill(folder, "GRPO", **reference, **entropy)


def test_qlora_is_killed_and_its_deltas_cost_what_its_adapters_cost(folder):
    assert_survives_a_kill(folder, "SFT")
    weights = wdcp.load(folder / "run", only="model")["model"]
    assert any(name.endswith("bitsandbytes__nf4") for name in weights)
    adapters = sum(one.nbytes for name, one in weights.items() if "lora_" in name)
    base, *deltas = (one["stored_bytes"] for one in listing(folder / "run"))
    assert max(deltas) < 3 * adapters + 12_000 < base / 2  # The constant is for the index.


def test_rloo_resumes_within_a_generation_unless_generations_have_changed(folder, caplog):
    with pytest.raises(Crash):
        train(make(folder, "RLOO", Watch(3)), folder / "run")
    with pytest.raises(wdcp.MismatchError, match=r'num_iterations was 2.*skip="data"'):
        train(make(folder, "RLOO", num_iterations=1), folder / "run")
    with pytest.raises(Crash):
        train(make(folder, "RLOO", Watch(3), num_iterations=1), folder / "run", skip="data")
    train(resumed := make(folder, "RLOO"), folder / "run")
    (unbroken := make(folder, "RLOO")).train()
    assert_same(result(resumed), result(unbroken))
    assert not [one for one in caplog.records if one.name == "wdcp" and one.levelno >= 30]


def test_a_renamed_buffer_and_a_step_without_one_say_what_is_lost(folder, caplog):
    class Renamed(Watch):
        def on_step_begin(self, *_, **__):
            vars(trainer).setdefault("_buffered_inputs", None)

    trainer = make(folder, "RLOO", Renamed(1))
    del trainer._buffered_inputs
    with pytest.raises(Crash):
        train(trainer, folder / "run")
    assert "no _buffered_inputs. A resume within a generation" in caplog.text
    with pytest.raises(Crash):
        train(make(folder, "RLOO", Watch(2)), folder / "run")
    assert "Step 1 was saved without TRL's rollouts" in caplog.text
    assert "rollouts" in wdcp.load(folder / "run")
