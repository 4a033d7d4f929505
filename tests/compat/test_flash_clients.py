"""Libraries written for flash-attn, pointed at the flash_attn_* functions, against their own SDPA results."""

from functools import partial
from unittest import mock

import pytest
import torch
from diffusers.models import attention_dispatch
from transformers import MistralConfig, MistralModel
from transformers import modeling_flash_attention_utils as flash_utils

from tests.helpers.oracle import ANYWHERE, assert_matches, inputs
from vidattn import compat


@pytest.fixture
def spies():
    """The functions by name, with their own signatures, which transformers reads."""
    functions = compat.flash_attn_func, compat.flash_attn_varlen_func
    return {function.__name__: mock.create_autospec(function, side_effect=function) for function in functions}


@pytest.mark.parametrize("backend", ["flash", "flash_varlen"])
def test_diffusers_back_ends(monkeypatch, spies, backend):
    for name, spy in spies.items():
        monkeypatch.setattr(attention_dispatch, name, spy)
    options = {"is_causal": True}
    if backend == "flash_varlen":
        options = {"attn_mask": (torch.arange(90) < torch.tensor([90, 31])[:, None])[:, None, None].to(ANYWHERE)}
    attend = partial(attention_dispatch.dispatch_attention_fn, scale=0.2, **options)
    assert_matches(partial(attend, backend=backend), partial(attend, backend="native"), inputs(ANYWHERE, 90, batch=2))
    assert spies[f"flash_attn{backend.removeprefix('flash')}_func"].call_count == 1


@pytest.mark.parametrize("batch", ["plain", "padded", "packed"])
def test_transformers_model_with_a_sliding_window(monkeypatch, spies, batch):
    # Newer versions expect the function for a KV cache after these two.
    cached = [None] if hasattr(flash_utils, "_flash_with_kvcache_fn") else []
    loaded = (*spies.values(), *cached, flash_utils._pad_input, flash_utils._unpad_input)
    monkeypatch.setattr(flash_utils, "_lazy_imports", lambda *args, **kwargs: loaded)
    monkeypatch.setattr(flash_utils, "_loaded_implementation", None)
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    config = MistralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, sliding_window=9, use_cache=False)
    model = MistralModel(config).to(ANYWHERE)
    valid = torch.arange(40) >= torch.tensor([0, 13] if batch == "padded" else [0])[:, None]
    arguments = {"input_ids": torch.randint(50, valid.shape)}
    if batch == "padded":
        arguments["attention_mask"] = valid.long()
    if batch == "packed":
        arguments["position_ids"] = torch.cat([torch.arange(15), torch.arange(25)])[None]
    direction = torch.randn(64, device=ANYWHERE)

    def run(implementation):
        model.config._attn_implementation = implementation
        out = model(**{name: x.to(ANYWHERE) for name, x in arguments.items()}).last_hidden_state[valid.to(ANYWHERE)]
        return out, *torch.autograd.grad((out @ direction).mean(), model.parameters())

    torch.testing.assert_close(run("flash_attention_2"), run("sdpa"), atol=1e-4, rtol=1e-4)
    assert spies["flash_attn_func" if batch == "plain" else "flash_attn_varlen_func"].call_count == 2
