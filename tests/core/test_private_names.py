"""If PyTorch or diffusers changes a private name, only the feature that needs it raises."""

import subprocess
import sys

import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch
from torch.utils import checkpoint

import vidattn
from tests import ROOT
from tests.diffusers.probes import SPARSE, run, video
from tests.helpers import tiny_models
from tests.helpers.processes import cpu_environment

# It hides the names from vidattn's own lookups. PyTorch keeps them, as a release that renamed them would use its own.
PROGRAM = """
import pkgutil, sys, torch

resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve(name + "_gone" * (name.partition(":")[2] in sys.argv))
import vidattn
from tests.helpers import tiny_models

model, inputs = tiny_models.wan()
vidattn.apply(model, {"type": "bsa", "sparsity": 0.5, "chunk": [2, 2, 4]})
layer, q = vidattn.build({"type": "bsa"}), torch.randn(1, 200, 1, 8)

def measure():
    with vidattn.record(error=True):
        layer(q, q, q)

def checkpointed():
    model.enable_gradient_checkpointing()
    model(**inputs)[0].sum().backward()

features = {
    "inference": torch.no_grad()(lambda: model(**inputs)),
    "training": lambda: model(**inputs)[0].sum().backward(),
    "torch.func": lambda: torch.func.grad(lambda x: layer(x, q, q).sum())(q),
    "measuring": measure,
    "checkpointing": checkpointed,
}
for name, feature in features.items():
    try:
        feature()
    except RuntimeError as error:
        assert "has changed that private name" in str(error), error
        print(name)
"""
GONE = {
    "torch.func": ["enable_single_level_autograd_function", "_SingleLevelFunction", "skip_code", "_disable_dynamo"],
    "torch.func measuring checkpointing": [
        *("_AutoDispatchBelowAutograd", "_disable_current_modes", "_get_sequence_nr"),
        *("_top_saved_tensors_default_hooks", "_get_current_function_mode_stack", "scaled_dot_product_attention"),
    ],
}


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.parametrize("refused", GONE)
def test_only_the_features_that_need_a_name_of_pytorch_s_raise(refused):
    command = [sys.executable, "-c", PROGRAM, *GONE[refused]]
    done = subprocess.run(command, cwd=ROOT, env=cpu_environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, refused.split()), done.stderr


@pytest.mark.parametrize(
    "hooks", [["_checkpoint_hook"], ["_recomputation_hook"], ["_checkpoint_hook", "_recomputation_hook"]], ids=str
)
@pytest.mark.parametrize("steps", [(0, 0), (0, 1)], ids=str)
def test_a_checkpoint_that_is_not_recognised_gives_the_right_gradient_or_an_error(hooks, steps, monkeypatch):
    model, inputs = tiny_models.wan()
    vidattn.apply(model, {"attention": SPARSE, "warmup": [{"first": 1, "sparsity": 0.2}]})

    def loss():
        return sum(vidattn.set_step(model, step, 2) or video(model, inputs).square().mean() for step in steps)

    def renamed(kind):
        def make(*arguments):
            pack = (made := kind(*arguments)).pack_hook
            made.pack_hook = lambda x: pack(x)
            return made

        return make

    expected = torch.autograd.grad(loss(), weight := model.patch_embedding.weight)
    for name in hooks:
        monkeypatch.setattr(checkpoint, name, renamed(getattr(checkpoint, name)))
    found = checkpoint.checkpoint(loss, use_reentrant=False)
    vidattn.set_step(model, 1, 2)
    if steps[0] == steps[1]:
        torch.testing.assert_close(torch.autograd.grad(found, weight), expected)
    else:
        with pytest.raises(RuntimeError, match="does not recognise"):
            found.backward()


def test_dense_runs_on_the_active_back_end_without_diffusers_private_registry(monkeypatch):
    model, inputs = tiny_models.wan()
    stock = run(model, inputs)
    hidden = {name: x for name, x in vars(attention_dispatch).items() if name != "_AttentionBackendRegistry"}
    monkeypatch.setattr("vidattn.diffusers.internals.attention_dispatch", type("Module", (), hidden))
    vidattn.apply(model, "dense")
    assert torch.equal(run(model, inputs), stock)


def test_a_diffusers_that_notes_no_origin_needs_a_config(monkeypatch):
    monkeypatch.setattr(diffusers.ModelMixin, "_automatically_saved_args", ["_source"])
    with pytest.raises(ValueError, match="_name_or_path for finding a model's files"):
        vidattn.apply(model := tiny_models.wan()[0])
    vidattn.apply(model, "auto")


@pytest.mark.filterwarnings("ignore:the new parameters")
def test_an_offload_whose_file_cannot_be_found_is_not_saved(tmp_path):
    vidattn.apply(model := tiny_models.wan()[0], "fastwan")
    model.enable_group_offload(model.device, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path / "disk"))
    del model.blocks[0]._diffusers_hook.get_hook("group_offloading").group.tensor_to_key
    with pytest.raises(ValueError, match="tensor_to_key for variants' weights under group offloading"):
        vidattn.save(model, tmp_path / "out")
