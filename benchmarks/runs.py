"""Whole denoising runs with the presets `auto` and `fast` against stock, at released shapes with random weights.

python -m benchmarks.runs [MODEL ...] [--size TEXT] [--blocks N] [--presets NAME ...] [--modes eager compiled]

A run is ten guided steps of the transformer and its scheduler, each with a forward for the prompt and one for the
negative prompt, with no text encoder and no VAE. The presets' warm-up has the share of them that it has of fifty. Each
model runs eagerly, and then with its blocks compiled on both sides. `wan-14b-fp8` runs `fast` on compiled blocks with
torchao's fp8 linear layers, beside stock.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor, nn

import vidattn
from benchmarks.timing import Row, hardware, require_gpu, save

STEPS, GUIDANCE, TURNS = 10, 4.0, 4
PRESETS = "auto", "fast"

Grid = tuple[int, int, int]
Inputs = dict[str, Any]


def wan_inputs(config: Any, grid: Grid) -> Inputs:
    frames, height, width = grid
    latents = torch.randn(1, config.in_channels, frames, 2 * height, 2 * width)
    return {"hidden_states": latents, "encoder_hidden_states": torch.randn(1, 512, config.text_dim)}


def hunyuan_inputs(config: Any, grid: Grid) -> Inputs:
    """Text to video, with a prompt of 100 tokens and no glyphs."""
    return {
        "hidden_states": torch.randn(1, config.in_channels, *grid),
        "encoder_hidden_states": torch.randn(1, 1000, config.text_embed_dim),
        "encoder_attention_mask": (torch.arange(1000) < 100).long()[None],
        "encoder_hidden_states_2": torch.zeros(1, 256, config.text_embed_2_dim),
        "encoder_attention_mask_2": torch.zeros(1, 256, dtype=torch.long),
        "image_embeds": torch.zeros(1, 729, config.image_embed_dim),
    }


def ltx_inputs(config: Any, grid: Grid) -> Inputs:
    frames, height, width = grid
    text = torch.randn(1, 1024, config.caption_channels)
    return {
        "hidden_states": torch.randn(1, frames * height * width, config.in_channels),
        "audio_hidden_states": torch.randn(1, 126, config.audio_in_channels),
        "encoder_hidden_states": text,
        "audio_encoder_hidden_states": text,
    } | {"num_frames": frames, "height": height, "width": width, "audio_num_frames": 126}


def cogvideox_inputs(config: Any, grid: Grid) -> Inputs:
    frames, height, width = grid
    return {
        "hidden_states": torch.randn(1, frames, config.in_channels, 2 * height, 2 * width),
        "encoder_hidden_states": torch.randn(1, config.max_text_seq_length, config.text_embed_dim),
    }


class Model(NamedTuple):
    label: str
    build: Callable[..., nn.Module]
    inputs: Callable[[Any, Grid], Inputs]
    grids: dict[str, Grid]


WAN = diffusers.WanTransformer3DModel
MODELS = {
    "wan-1.3b": Model(
        "Wan 1.3B",
        partial(WAN, num_attention_heads=12, ffn_dim=8960, num_layers=30),
        wan_inputs,
        {f"480p, {4 * n - 3} frames": (n, 30, 52) for n in (21, 10, 5)},
    ),
    "wan-5b": Model(
        "Wan 5B",
        partial(WAN, num_attention_heads=24, ffn_dim=14336, num_layers=30, in_channels=48, out_channels=48),
        wan_inputs,
        {"704p, 121 frames": (31, 22, 40)},
    ),
    "wan-14b": Model("Wan 14B", WAN, wan_inputs, {"720p, 81 frames": (21, 45, 80)}),
    "hunyuan": Model(
        "HunyuanVideo 1.5, 6 of 54 blocks",
        partial(diffusers.HunyuanVideo15Transformer3DModel, num_layers=6),
        hunyuan_inputs,
        {"480p, 121 frames": (31, 30, 53)},
    ),
    "ltx": Model(
        "LTX-2, 6 of 48 blocks",
        partial(diffusers.LTX2VideoTransformer3DModel, num_layers=6),
        ltx_inputs,
        {"1024x1536, 121 frames": (16, 32, 48)},
    ),
    "cogvideox": Model(
        "CogVideoX 2B, 6 of 30 blocks",
        partial(diffusers.CogVideoXTransformer3DModel, num_layers=6),
        cogvideox_inputs,
        {"480x720, 49 frames": (13, 30, 45)},
    ),
}


def in_bf16(model: Any) -> nn.Module:
    """Casts the parameters as `from_pretrained` does, which keeps some in fp32."""
    for name, parameter in model.named_parameters():
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.bfloat16()
    if isinstance(model, WAN):
        model.rope.float()
    return model.eval()


@torch.no_grad()
def denoise(model: nn.Module, inputs: Inputs, steps: int, applied: bool, only: list[int] | None = None) -> float:
    """Returns the seconds of a run, or of `only` some of its steps."""
    latents, scheduler = inputs["hidden_states"], diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    scheduler.set_timesteps(steps, latents.device)
    scheduler.set_begin_index(0)
    negative = {"encoder_hidden_states": inputs["encoder_hidden_states"].roll(1, 2)}
    float(latents.sum())  # Reading a result waits for the device.
    start = time.perf_counter()
    for step in only or range(steps):
        if applied:
            vidattn.set_step(model, step, steps)
        timestep = scheduler.timesteps[step]
        now = {"hidden_states": latents, "timestep": timestep[None].to(latents.dtype)}
        prompted, unprompted = (model(**inputs | now | text, return_dict=False)[0] for text in ({}, negative))
        velocity: Tensor = unprompted.lerp(prompted, GUIDANCE)
        if velocity.shape != latents.shape:  # HunyuanVideo's further channels are conditions.
            velocity = nn.functional.pad(velocity, (0, 0, 0, 0, 0, 0, 0, latents.shape[1] - velocity.shape[1]))
        latents = scheduler.step(velocity, timestep, latents).prev_sample
    if not latents.isfinite().all():
        raise ValueError("the run gave NaN or infinity")
    return time.perf_counter() - start


def timed_run(model: Any, inputs: Inputs, steps: int, preset: Any = None) -> float:
    """Returns the seconds of a run, after an untimed step of each kind on two blocks, which compiles.

    Short runs are repeated for half a second, and the best counts.
    """
    if preset is not None:
        vidattn.apply(model, preset)
    run = partial(denoise, model, inputs, steps, preset is not None)
    name = "blocks" if isinstance(model, WAN) else "transformer_blocks"
    blocks = getattr(model, name)
    setattr(model, name, blocks[:2])
    run(only=sorted({0, steps // 5, steps - 2, steps - 1}))
    setattr(model, name, blocks)
    times = [run()]
    while sum(times) < 0.5:
        times.append(run())
    vidattn.remove(model)
    return min(times)


def compare(model: nn.Module, inputs: Inputs, steps: int, presets: Sequence[str] = PRESETS) -> Row:
    """Times stock and each preset. Runs of under three seconds take turns, as the host's speed drifts."""
    turns: list[list[float]] = []
    while not turns or (turns[0][0] < 3 and len(turns) < TURNS):
        turns.append([timed_run(model, inputs, steps, preset) for preset in (None, *presets)])
    stock, *ours = map(min, zip(*turns, strict=True))
    row = {"stock s": stock}
    for preset, seconds in zip(presets, ours, strict=True):
        row |= {f"{preset} s": seconds, f"{preset} ratio": stock / seconds}
    return row


def prepared(inputs: Inputs, device: str) -> Inputs:
    def moved(x: Tensor) -> Tensor:
        return x.to(device, torch.bfloat16 if x.is_floating_point() else x.dtype)

    return {name: moved(x) if isinstance(x, Tensor) else x for name, x in inputs.items()}


def random_model(spec: Model) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return in_bf16(spec.build())


def with_blocks(spec: Model, blocks: int | None) -> Model:
    """Returns a model with so many blocks. Fewer take less time to run, and understate the gain a little."""
    if blocks is None:
        return spec
    label = f"{spec.label.partition(',')[0]}, {blocks} blocks"
    return spec._replace(label=label, build=partial(spec.build, num_layers=blocks))


def measure(spec: Model, presets: Sequence[str], modes: Sequence[str], only: str) -> None:
    model = random_model(spec)
    for mode in sorted(modes, reverse=True):
        if mode == "compiled":
            compile_blocks(model)
        for size, grid in spec.grids.items():
            if only in size:
                torch.compiler.reset()
                inputs = prepared(spec.inputs(model.config, grid), "cuda")
                save("runs", {f"{spec.label}, {size}, {mode}": compare(model, inputs, STEPS, presets)})


def measure_fp8(spec: Model) -> None:
    """Times the fastest recipe against stock, which runs eagerly."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    model, ((size, grid),) = random_model(spec), spec.grids.items()
    inputs = prepared(spec.inputs(model.config, grid), "cuda")
    stock = timed_run(model, inputs, STEPS)
    quantize_(model.blocks, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False))
    compile_blocks(model)
    seconds = timed_run(model, inputs, STEPS, "fast")
    row = {"stock s": stock, "fast s": seconds, "fast ratio": stock / seconds}
    save("runs", {f"{spec.label}, {size}, compiled with fp8 against eager": row})


def compile_blocks(model: Any) -> None:
    if model._repeated_blocks:
        model.compile_repeated_blocks(dynamic=False)
        return
    for block in model.transformer_blocks:  # CogVideoX names none.
        block.compile(dynamic=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names, modes = [*MODELS, "wan-14b-fp8"], ["eager", "compiled"]
    parser.add_argument("models", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--size", default="", help="only the sizes whose names hold this, such as '81 frames'")
    parser.add_argument("--blocks", type=int, help="in place of the model's own number")
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--modes", nargs="+", default=modes, choices=modes)
    args = parser.parse_args()
    if unknown := set(args.models) - set(names):
        parser.error(f"unknown models {sorted(unknown)}: choose from {names}")
    require_gpu(parser, "timing a run")
    print(hardware(), flush=True)
    for name in args.models:
        spec = with_blocks(MODELS[name.removesuffix("-fp8")], args.blocks)
        if name.endswith("-fp8"):
            measure_fp8(spec)
        else:
            measure(spec, args.presets, args.modes, args.size)


if __name__ == "__main__":
    main()
