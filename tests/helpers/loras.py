"""LoRAs for toy Wan transformers, with the key names of lightx2v's files."""

import torch
from safetensors.torch import save_file

RANK, ALPHA = 4, 2.0


def write_lora(path, model, seed=0):
    """Writes a LoRA for the attention layers. Returns what it adds to each of the model's weights."""
    generator, tensors, changes = torch.Generator().manual_seed(seed), {}, {}
    for number in range(len(model.blocks)):
        for theirs, ours in (("self_attn", "attn1"), ("cross_attn", "attn2")):
            for part, linear in zip("qkvo", ("to_q", "to_k", "to_v", "to_out.0"), strict=True):
                name, key = (
                    f"blocks.{number}.{ours}.{linear}.weight",
                    f"diffusion_model.blocks.{number}.{theirs}.{part}",
                )
                rows, columns = model.get_parameter(name).shape
                up, down = (torch.randn(shape, generator=generator) / 4 for shape in ((rows, RANK), (RANK, columns)))
                tensors |= {f"{key}.lora_up.weight": up, f"{key}.lora_down.weight": down}
                tensors[f"{key}.alpha"] = torch.tensor(ALPHA)
                changes[name] = ALPHA / RANK * up @ down
    save_file(tensors, path)
    return changes


@torch.no_grad()
def merge(model, changes, strength=1.0):
    for name, change in changes.items():
        model.get_parameter(name).add_(strength * change.to(model.device))
