"""The footage model: a Wan of 21M parameters on pixels, trained by flow matching on real clips. It takes guidance.

A training video is 16 frames of 64 x 64 pixels, which is 4,096 tokens. A prompt is two numbers: the scene, and that of
a disc that crosses it, if there is one. `benchmarks.footage_train` makes its weights.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from diffusers import WanTransformer3DModel
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F

SCENES, FRAMES, SIDE = 24, 16, 64
SHIFT = 10.0  # of the noise levels, towards pure noise
GAIN = 1.5  # Pixels run from -GAIN to GAIN.
HEAD_DIM = 64
_FILES = "footage-0.safetensors", "footage-1.safetensors"


def new_model(layers: int = 10, heads: int = 6, head_dim: int = HEAD_DIM, ffn: int = 1024) -> WanTransformer3DModel:
    return WanTransformer3DModel(
        patch_size=(1, 4, 4),
        num_attention_heads=heads,
        attention_head_dim=head_dim,
        in_channels=3,
        out_channels=3,
        text_dim=2 * SCENES + 2,
        freq_dim=64,
        ffn_dim=ffn,
        num_layers=layers,
        rope_max_seq_len=256,
    )


def save(model: WanTransformer3DModel, folder: Path) -> None:
    """Writes the weights in two files: the blocks' matrices in int8 with a scale for each row, and the rest in fp16."""
    state = {}
    for name, x in model.state_dict().items():
        if x.ndim == 2 and name.startswith("blocks"):
            scale = x.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            state |= {name: (x / scale).round().to(torch.int8), f"{name}.scale": scale}
        else:
            state[name] = x.half()
    names, half = sorted(state), (len(state) + 1) // 2
    folder.mkdir(parents=True, exist_ok=True)
    for file, own in zip(_FILES, (names[:half], names[half:]), strict=True):
        save_file({name: state[name].cpu().contiguous() for name in own}, folder / file)


def load(folder: Path, head_dim: int = HEAD_DIM) -> WanTransformer3DModel:
    """Reads what `save` wrote. The weights show every size but that of a head."""
    if missing := [file for file in _FILES if not (folder / file).is_file()]:
        raise ValueError(f"{folder} has no {missing[0]}. `python -m benchmarks.footage_train` writes the weights")
    state = {name: x for file in _FILES for name, x in load_file(folder / file).items()}
    ffn, dim = state["blocks.0.ffn.net.0.proj.weight"].shape
    model = new_model(sum(name.endswith("attn1.to_q.weight") for name in state), dim // head_dim, head_dim, ffn)
    weights = {name: x for name, x in state.items() if not name.endswith(".scale")}
    model.load_state_dict({name: x.float() * state.get(f"{name}.scale", 1) for name, x in weights.items()})
    return model.eval().requires_grad_(False)


def shifted(level: Tensor) -> Tensor:
    return SHIFT * level / (1 + (SHIFT - 1) * level)


def prompts(scenes: Tensor, discs: Tensor) -> Tensor:
    """Returns two tokens for each video, both of which carry the whole prompt. The disc `SCENES` is none."""
    words = F.one_hot(torch.stack([scenes, discs + SCENES + 1], 1), 2 * SCENES + 2).float()
    return words + 2 * words.sum(1, keepdim=True)


@torch.no_grad()
def generate(
    model: WanTransformer3DModel,
    seeds: Sequence[int],
    steps: int,
    guidance: float,
    frames: int = FRAMES,
    on_step: Callable[[int, int], None] = lambda step, steps: None,
    apart: bool = False,
) -> Tensor:
    """Returns videos `[seeds, 3, frames, SIDE, SIDE]` from 0 to 1. A seed decides the noise and the prompt.

    It samples as `WanPipeline` does: by Euler steps, each with a forward for the prompt and one for the empty prompt.
    With `apart`, `on_step` runs before each of the two, so that they share nothing, as on different ranks.
    """
    noises = [torch.randn(3, frames, SIDE, SIDE, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    x, numbers = torch.stack(noises).to(model.device), torch.tensor(list(seeds), device=model.device)
    text = prompts(7 * numbers % SCENES, torch.where(numbers % 2 == 0, SCENES, (5 * numbers + 3) % SCENES))
    sigmas = shifted(torch.linspace(1, 0, steps + 1, device=x.device))
    for step in range(steps):
        on_step(step, steps)
        timestep = (1000 * sigmas[step]).expand(len(x))
        with torch.autocast(x.device.type, torch.half, enabled=x.is_cuda):
            velocity = model(x, timestep, text).sample.float()
            if guidance != 1:
                if apart:
                    on_step(step, steps)
                velocity = model(x, timestep, torch.zeros_like(text)).sample.float().lerp(velocity, guidance)
        x = x + (sigmas[step + 1] - sigmas[step]) * velocity
    return (x / (2 * GAIN) + 0.5).clamp(0, 1)


def draw(rows: Sequence[tuple[str, Tensor]], path: Path, count: int = 6, zoom: int = 2, margin: int = 80) -> None:
    """Draws `count` frames of each video `[3, frames, H, W]` in a row, after its label."""
    strips = torch.stack([x[:, torch.linspace(0, x.shape[1] - 1, count).round().long()] for _, x in rows])
    pixels = (255 * strips).round().byte().permute(0, 3, 2, 4, 1).flatten(2, 3).flatten(0, 1).cpu().numpy()
    height, width = (zoom * size for size in pixels.shape[:2])
    image = Image.new("RGB", (margin + width, height), "white")
    image.paste(Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST), (margin, 0))
    for number, (label, _) in enumerate(rows):
        ImageDraw.Draw(image).multiline_text((6, (number + 0.4) * height / len(rows)), label, "black", font_size=13)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, optimize=True)
