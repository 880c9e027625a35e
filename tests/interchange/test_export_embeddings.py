"""An exported LoRA adapter holds the base model's embeddings when PEFT's own save does."""

import pytest
import safetensors.torch

from tests.cli.helpers import save_each
from tests.helpers import assert_same
from tests.interchange.helpers import run

pytestmark = [pytest.mark.extra, pytest.mark.filterwarnings("ignore:Setting `save_embedding")]


def saved_twice(tmp_path, vocabulary, targets):
    """Save a LoRA model with PEFT and with wdcp, and return what PEFT wrote."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=40, num_hidden_layers=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    base = LlamaForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = get_peft_model(base, LoraConfig(target_modules=targets))
    model.save_pretrained(tmp_path / "own")
    save_each(tmp_path / "run", {"model": model})
    return safetensors.torch.load_file(tmp_path / "own/adapter_model.safetensors")


def exported(tmp_path, *flags):
    run("restore", tmp_path / "run", "-o", tmp_path / "out", "--force", *flags)
    return safetensors.torch.load_file(tmp_path / "out/adapter_model.safetensors")


@pytest.mark.parametrize(
    ("vocabulary", "targets"),
    [(40, ["q_proj"]), (44, ["q_proj"]), (40, ["embed_tokens", "lm_head"])],
)
def test_an_export_equals_pefts_own_save(vocabulary, targets, tmp_path, caplog):
    own = saved_twice(tmp_path, vocabulary, targets)

    assert_same(exported(tmp_path, "--config", tmp_path / "own"), own)
    assert "Cannot tell" not in caplog.text


def test_without_the_base_model_it_says_so_and_a_flag_decides(tmp_path, caplog):
    own = saved_twice(tmp_path, 44, ["q_proj"])

    assert_same(exported(tmp_path, "--embeddings"), own)
    assert len(exported(tmp_path, "--no-embeddings")) == len(own) - 2
    assert "Cannot tell" not in caplog.text
    assert len(exported(tmp_path)) == len(own) - 2
    assert "Cannot tell whether the embeddings were resized" in caplog.text
