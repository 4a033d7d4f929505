"""The fastest recipe of docs/quality.md, as it is printed there."""

import re

import pytest
import torch

import vidattn
from tests import ROOT
from tests.pipelines import CASES

PAGE = (ROOT / "docs/quality.md").read_text(encoding="utf-8")
(RECIPE,) = (block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "torchao" in block)


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.parametrize("name", ["wan_22", "hunyuan_15", "ltx_2"])
def test_every_transformer_is_quantised_and_compiled(name, monkeypatch):
    """It runs on a CPU, where torchao computes in fp8 too once its check of the hardware is lifted."""
    monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda *_: None)
    torch.compiler.reset()
    case = CASES[name]()
    case.pipe.to(torch.bfloat16)
    case.arguments.update(
        {key: x.bfloat16() for key, x in case.arguments.items() if key.endswith("embeds") or "embeds_2" in key}
    )
    stock = case.generate()
    exec(RECIPE, {"torch": torch, "vidattn": vidattn, "pipe": case.pipe})
    with torch.compiler.set_stance(force_backend="aot_eager"), vidattn.record() as calls:
        found = case.generate()
    assert calls and 0 < (found - stock).norm() < 0.2 * stock.norm()
    for model in case.transformers():
        block = (getattr(model, "blocks", None) or model.transformer_blocks)[-1]
        assert block._compiled_call_impl and any("Float8" in type(x).__name__ for x in block.parameters())
