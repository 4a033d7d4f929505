"""Write the fixtures of a release, with that release's own code. Only the released interface is used here.

    PYTHONPATH=CHECKOUT python tests/released/write.py tests/released/COMMIT

CHECKOUT holds the release. A folder is written once and never again: `test_promises.py` reads them all.
Files whose format has not changed since an earlier folder need not be kept.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import runpy
import shutil
import sys
import warnings
from pathlib import Path

import torch
from safetensors.torch import save_file

import vidattn
from vidattn import blocks, compat
from vidattn.cli.commands import main as command_line

VARIANT_CLASSES = ["BlockSparse", "Cluster", "Dense", "Radial", "Softpick", "Tile", "TopK"]
COMMANDS = ["", "list", "check", "schema", "compare", "bench", "tune"]
SCRIPTS = ["few_steps.py", "finetune.py", "generate.py", "train.py", "wan22_image_to_video.py"]

GRID, LENGTH, CHUNK = vidattn.Grid(5, 5, 6, start=3), 160, [2, 2, 4]
EXACT = {
    "dense": {"type": "dense"},
    "bsa": {"type": "bsa", "sparsity": 0.6, "chunk": CHUNK},
    "bsa-fill": {"type": "bsa", "sparsity": 0.6, "chunk": CHUNK, "key_chunk": [2, 4, 4], "fill": "centroids"},
    "bsa-cdf": {"type": "bsa", "cdf_threshold": 0.45, "chunk": CHUNK},
    "bsa-softpick": {"type": "bsa", "sparsity": 0.6, "chunk": CHUNK, "normalizer": "softpick"},
    "topk": {"type": "topk", "top_k": 3, "chunk": CHUNK},
    "topk-causal": {"type": "topk", "top_k": 3, "chunk": CHUNK, "causal": True},
    "tile": {"type": "tile", "window": [1, 2, 1], "chunk": CHUNK},
    "radial": {"type": "radial", "band": 0.4, "chunk": CHUNK},
    "softpick": {"type": "softpick", "causal": True},
}
GAINED = {"attention": {"type": "gained"}, "overrides": [{"steps": {"first": 1}, "attention": {"type": "gained"}}]}
SAVED = {
    kind: {"attention": variant, "overrides": [{"steps": {"first": 1}, "attention": variant | {"sparsity": 0.3}}]}
    for kind, variant in {
        "vsa": {"type": "vsa", "sparsity": 0.6, "chunk": CHUNK},
        "sla": {"type": "sla", "sparsity": 0.6, "block": 16, "key_block": 16},
    }.items()
}


class Gained(vidattn.Attention):
    """A user's variant with a parameter."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, q, k, v, *, grid=None, key_grid=None, key_mask=None, scale=None):
        return self.gain * vidattn.attention(q, k, v, key_mask=key_mask, scale=scale)


def _parameters(function):
    """Each parameter's name, kind and default. A default without a stable repr is just marked."""

    def default(value):
        return None if value is inspect.Parameter.empty else re.sub(r"<.*>", "<object>", repr(value))

    return [[p.name, p.kind.name, default(p.default)] for p in inspect.signature(function).parameters.values()]


def _members(name, value):
    if not inspect.isclass(value):
        yield name, _parameters(value)
        return
    own = [base for base in value.__mro__ if base.__module__.startswith("vidattn")]
    constructs = any({"__init__", "__new__"} & vars(base).keys() for base in own)
    # `tune` makes a Tuning, from private parts.
    yield name, _parameters(value) if constructs and value is not vidattn.Tuning else None
    for member in sorted({key for base in own for key in vars(base) if not key.startswith("_")}):
        found = getattr(value, member)
        yield f"{name}.{member}", _parameters(found) if inspect.isroutine(found) else None


def signatures():
    names = {"vidattn": vidattn.__all__, "vidattn.compat": compat.__all__, "vidattn.variants": VARIANT_CLASSES}
    found = {}
    for module, members in (names | {"vidattn.blocks": blocks.__all__}).items():
        for name in members:
            found.update(_members(f"{module}.{name}", getattr(importlib.import_module(module), name)))
    return found


def printed(main, *argv):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([str(argument) for argument in argv])
    return text.getvalue()


def flags(checkout):
    """The flags in the help of each command and example."""
    helps = {f"vidattn {command}".strip(): printed(command_line, *command.split(), "--help") for command in COMMANDS}
    for script in SCRIPTS:
        helps[script] = printed(runpy.run_path(str(checkout / "examples" / script))["parse_arguments"], "--help")
    return {
        name: sorted(set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE))) for name, text in helps.items()
    }


def record_fields():
    with vidattn.record() as calls:
        vidattn.attention(*torch.zeros(3, 1, 4, 1, 8))
    return [field.name for field in dataclasses.fields(calls[0])]


def schedule(path):
    """What a config file runs in a model of 5 layers, over 10 steps: rows of steps, layers and variant."""
    return [
        re.split(r"\s{2,}", row)
        for row in printed(command_line, "check", path, "--layers", 5, "--steps", 10).splitlines()[1:]
    ]


def exact_results(config, inputs):
    """The output and the gradients of q, k and v."""
    leaves = [inputs[name].clone().requires_grad_() for name in "qkv"]
    out = vidattn.build(config)(*leaves, grid=GRID, key_mask=inputs["key_mask"])
    grads = torch.autograd.grad(out, leaves, inputs["out_grad"])
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *grads), strict=True))


def self_attention():
    return vidattn.SelfAttention(32, 4, EXACT["bsa"], kv_heads=2)


def small_wan():
    from diffusers import WanTransformer3DModel

    sizes = dict(in_channels=2, out_channels=2, text_dim=4, freq_dim=4, ffn_dim=8, rope_max_seq_len=8)
    return WanTransformer3DModel(num_attention_heads=1, attention_head_dim=12, num_layers=2, **sizes).eval()


def gained_wan():
    """A Wan transformer with `Gained` in its layers, which must be registered."""
    vidattn.apply(model := small_wan(), GAINED)
    return model


@torch.no_grad()
def wan_steps(model, latents, text):
    """The output at two steps, each of which has a variant of its own."""
    outputs = []
    for step in range(2):
        vidattn.set_step(model, step, 2)
        outputs.append(model(latents, torch.tensor([500.0]), text).sample)
    return torch.stack(outputs)


def _save(tensors, path):
    save_file({name: x.detach().contiguous() for name, x in tensors.items()}, path)


def _write_weights(folder):
    layer, x = self_attention(), torch.randn(1, LENGTH, 32)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    _save(layer.state_dict(), folder / "self_attention.safetensors")
    vidattn.register("gained")(Gained)
    model, latents, text = gained_wan(), torch.randn(1, 2, 2, 4, 6), torch.randn(1, 3, 4)
    for module in model.modules():
        if isinstance(module, Gained):
            torch.nn.init.uniform_(module.gain, 2, 9)
    _save(model.state_dict(), folder / "user_variant.safetensors")
    runs = {"x": x, "layer": layer(x, GRID), "latents": latents, "text": text, "wan": wan_steps(model, latents, text)}
    _save(runs, folder / "runs.safetensors")


def _write_saved(folder):
    """For each trained variant: the model's own files, which hold the variants' tensors too, and `vidattn.save`'s."""
    runs = {"latents": torch.randn(1, 2, 4, 8, 12), "text": torch.randn(1, 3, 4)}
    for kind, config in SAVED.items():
        vidattn.apply(model := small_wan(), config)
        for name, parameter in model.named_parameters():
            if ".variants." in name:
                torch.nn.init.normal_(parameter, std=0.5)
        model.save_pretrained(folder / kind)
        vidattn.save(model, folder / kind)
        runs[kind] = wan_steps(model, runs["latents"], runs["text"])
    _save(runs, folder / "runs.safetensors")


def _write_configs(checkout, folder):
    from vidattn.demo import DemoPipeline

    shutil.copytree(checkout / "configs", folder / "configs", ignore=shutil.ignore_patterns("*.json"))
    candidates = [{"type": "bsa", "sparsity": "75%", "chunk": "4x4x4"}, {"type": "bsa", "sparsity": 0.9375}]
    options = {"num_inference_steps": 4, "generator": torch.Generator().manual_seed(0), "progress": False}
    tuning = vidattn.tune(DemoPipeline.load(), "a red circle moving up", budget=0.06, candidates=candidates, **options)
    assert len(tuning["overrides"]) > 1
    (folder / "configs/tuned.yaml").write_text(str(tuning), encoding="utf-8")
    return {path.stem: schedule(path) for path in sorted((folder / "configs").glob("*.yaml"))}


def main(folder):
    checkout = Path(vidattn.__file__).parents[1]
    warnings.filterwarnings("ignore", "softpick")
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    interface = {"signatures": signatures(), "flags": flags(checkout), "record": record_fields()}
    interface["schedules"] = _write_configs(checkout, folder)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in interface.pop("signatures").items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    (folder / "interface.json").write_text(json.dumps(interface, indent=1) + "\n", encoding="utf-8")
    _write_weights(folder)
    _write_saved(folder / "saved")
    inputs = {name: torch.randn(1, LENGTH, 2 if name in ("q", "out_grad") else 1, 8) for name in [*"qkv", "out_grad"]}
    inputs["key_mask"] = torch.rand(1, LENGTH) < 0.9
    results = {f"{name}.{part}": x for name, c in EXACT.items() for part, x in exact_results(c, inputs).items()}
    _save(inputs | results, folder / "exact.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
