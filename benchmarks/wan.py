"""Wan at its released sizes with random weights, stock against every layer sparse.

python -m benchmarks.wan [--config bsa] [--compile]
"""

import argparse
import time
from functools import partial

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel

import vidattn
from benchmarks.runs import in_bf16
from benchmarks.timing import by_turns, hardware, milliseconds, require_gpu, save


def transformer(heads: int, ffn_dim: int, layers: int) -> WanTransformer3DModel:
    """Builds one in bf16, but for the modules that from_pretrained keeps in fp32."""
    with torch.device("cuda"):
        return in_bf16(WanTransformer3DModel(num_attention_heads=heads, ffn_dim=ffn_dim, num_layers=layers))


def prompt() -> torch.Tensor:
    return torch.randn(1, 512, 4096, device="cuda", dtype=torch.bfloat16)


def compare_steps(name: str, model: WanTransformer3DModel, height: int, width: int, config: str) -> None:
    latents = torch.randn(1, 16, 21, height // 8, width // 8, device="cuda", dtype=torch.bfloat16)
    arguments = latents, torch.tensor([500.0], device="cuda"), prompt()
    stock = milliseconds(lambda: model(*arguments))
    vidattn.apply(model, config)
    sparse = milliseconds(lambda: model(*arguments))
    vidattn.remove(model)
    save("wan", {f"{name}: {config}": {"stock ms": stock, "ms": sparse, "ratio": stock / sparse}})


def pipeline(model: WanTransformer3DModel) -> WanPipeline:
    with torch.device("cuda"):
        vae = AutoencoderKLWan().eval().bfloat16()
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    pipe = WanPipeline(tokenizer=None, text_encoder=None, vae=vae, scheduler=scheduler, transformer=model)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def time_sync() -> None:
    """Times the host sync that finds the step from a copied timestep. Two blocks show it better than thirty."""
    pipe = pipeline(transformer(12, 8960, 2))
    vidattn.apply(pipe, {"attention": "bsa", "overrides": [{"steps": {"last": 1}, "attention": "dense"}]})
    pipe.scheduler.set_timesteps(50, device="cuda")
    latents, text = torch.randn(1, 16, 21, 60, 104, device="cuda", dtype=torch.bfloat16), prompt()
    view = pipe.scheduler.timesteps[:1]
    calls = [partial(pipe.transformer, latents, timestep, text) for timestep in (view, view.clone())]
    without, with_sync = by_turns(calls, rounds=8, duration=100)
    save("wan", {"1.3B, 480p, 81 frames, 2 blocks: one host sync": {"without ms": without, "with ms": with_sync}})


def generate(model: WanTransformer3DModel, config: str) -> None:
    """Runs two guided steps and decodes 81 frames. The prompt is random embeddings."""
    pipe = pipeline(model)
    vidattn.apply(pipe, config)
    start = time.perf_counter()
    frames = pipe(
        prompt_embeds=prompt(), negative_prompt_embeds=prompt(), num_inference_steps=2, output_type="pt"
    ).frames
    finite = bool(frames.isfinite().all())
    print(
        f"WanPipeline with {config}: frames {list(frames.shape)}, finite: {finite}, {time.perf_counter() - start:.1f} s"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", default="bsa", help="a preset or a YAML file, with no rules by step")
    parser.add_argument("--compile", action="store_true", help="time only the 14B blocks, compiled on both sides")
    options = parser.parse_args()
    require_gpu(parser, "this benchmark")
    config = options.config
    print(hardware(), flush=True)
    torch.manual_seed(0)
    name = "14B, 720p, 81 frames, 4 of 40 blocks"
    if options.compile:
        large = transformer(40, 13824, 4)
        large.compile_repeated_blocks(fullgraph=True, dynamic=False)
        compare_steps(f"{name}, compiled", large, 720, 1280, config)
        return
    compare_steps(name, transformer(40, 13824, 4), 720, 1280, config)
    small = transformer(12, 8960, 30)
    compare_steps("1.3B, 480p, 81 frames, 30 blocks", small, 480, 832, config)
    time_sync()
    generate(small, config)


if __name__ == "__main__":
    main()
