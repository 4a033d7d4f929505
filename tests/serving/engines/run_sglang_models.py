"""Runs one forward of each of SGLang's other transformers, tiny and random, on one rank or on Ulysses.

Without VIDATTN_CONFIG it also runs a reference: `variant` in the place of the engine's back end, on a known grid.
"""

import json
import os
import pkgutil
import sys

import torch

import vidattn

FRAMES, HEIGHT, WIDTH, TEXT = 4, 7, 9, 5
SIZE = dict(num_attention_heads=4, attention_head_dim=32, num_layers=2)
HUNYUAN = SIZE | dict(in_channels=4, out_channels=4, patch_size=1, num_refiner_layers=1, rope_axes_dim=(8, 12, 12))


def find(path):
    return pkgutil.resolve_name(f"sglang.multimodal_gen.{path}")


def build(module, model, config, arch, **sizes):
    configs = find(f"configs.models.dits.{module}")
    built = find(f"runtime.models.dits.{module}.{model}")(
        getattr(configs, config)(arch_config=getattr(configs, arch)(**sizes)), {}
    )
    torch.manual_seed(0)
    for name, x in built.state_dict().items():
        is_gain = x.ndim == 1 and name.endswith("weight")
        x.copy_(torch.randn(x.shape) * x.shape[-1] ** -0.5 + 1.5 * is_gain)
    return built.eval()


def ranks():
    return torch.distributed.get_world_size()


def own(x, dim):
    return x.chunk(ranks(), dim)[torch.distributed.get_rank()]


def joined(x, dim):
    torch.distributed.all_gather(parts := [torch.empty_like(x) for _ in range(ranks())], x.contiguous())
    return torch.cat(parts, dim)


def hunyuan():
    """Each rank has some frames, and some of the text behind them."""
    names = "HunyuanVideoTransformer3DModel", "HunyuanVideoConfig", "HunyuanVideoArchConfig"
    model = build("hunyuanvideo", *names, **HUNYUAN, num_single_layers=1, text_embed_dim=16, pooled_projection_dim=8)
    x, text = torch.randn(1, 4, FRAMES, HEIGHT, WIDTH), [torch.randn(1, TEXT, 16), torch.randn(1, 8)]
    layers = [block.attn for block in [*model.double_blocks, *model.single_blocks]]
    return model, layers, (FRAMES, 0), lambda: joined(model(own(x, 2), text, torch.tensor([500.0])), 2)


def hunyuan_15():
    """The video and the text are split as one sequence, whose end is padded."""
    names = "HunyuanVideo15Transformer3DModel", "HunyuanVideo15Config", "HunyuanVideo15ArchConfig"
    model = build("hunyuanvideo", *names, **HUNYUAN, text_embed_dim=16, text_embed_2_dim=8, image_embed_dim=8)
    x, text = torch.randn(1, 4, FRAMES, HEIGHT, WIDTH), [torch.randn(1, TEXT, 16), torch.randn(1, 2, 8)]
    return model, [x.attn for x in model.double_blocks], (FRAMES, 0), lambda: model(x, text, torch.tensor([500.0]))


def ltx_2():
    """Two ranks pad its three frames to four, and mask the last."""
    sizes = dict(in_channels=8, out_channels=8, cross_attention_dim=128, caption_channels=16)
    sizes |= dict(audio_num_attention_heads=4, audio_attention_head_dim=16, audio_cross_attention_dim=64)
    sizes |= dict(audio_in_channels=8, audio_out_channels=8)
    model = build("ltx_2", "LTX2VideoTransformer3DModel", "LTX2Config", "LTX2ArchConfig", **SIZE, **sizes)
    x, audio, text = torch.randn(1, 4 * HEIGHT * WIDTH, 8), torch.randn(1, 6, 8), torch.randn(1, TEXT, 16)
    tokens, frames = 3 * HEIGHT * WIDTH, 3 if ranks() == 1 else 2
    mask = own(torch.arange(x.shape[1])[None] < tokens, 1) if ranks() > 1 else None
    coordinates = model.audio_rope.prepare_audio_coords(batch_size=1, num_frames=6, device=x.device)
    options = dict(num_frames=frames, height=HEIGHT, width=WIDTH, audio_num_frames=6 // ranks())
    options |= dict(video_self_attention_mask=mask, v2a_cross_attention_mask=mask, audio_coords=own(coordinates, 2))
    inputs = own(x, 1)[:, :tokens], own(audio, 1), text, text, torch.tensor([500.0])
    layers = [block.attn1.attn for block in model.transformer_blocks]
    return model, layers, (3, 0), lambda: joined(model(*inputs, **options)[0], 2)[:, :, :3]


def minimax_h3():
    """The engine's own code packs the text, the audio, the video and the padding."""
    sizes = dict(hidden_size=128, ffn_hidden_size=128, text_dim=16, time_embed_hidden_size=32, time_embed_dim=32)
    sizes |= dict(adaln_out_features=18 * 128, final_adaln_out_features=2 * 128, rope_inv_freq_len=4)
    names = "MiniMaxH3DiTModel", "MiniMaxH3DiTConfig", "MiniMaxH3DiTArchConfig"
    model = build("minimax_h3", *names, **SIZE, **sizes, token_refiner_num_layers=1)
    stages = "runtime.pipelines_core.stages.model_specific_stages.minimax_h3"
    packed = find(f"{stages}.packed_sequence.minimax_h3_packed_sequence")(
        text_len=TEXT, latent_t=FRAMES, latent_h=2 * HEIGHT, latent_w=2 * WIDTH, audio_t=3, include_keyframe_cond=False
    )
    loop, text = find(f"{stages}.denoise_loop"), torch.randn(TEXT, 16).bfloat16()
    start = dict(initial_video_rows=torch.randn(FRAMES * HEIGHT * WIDTH, 96), initial_audio_rows=torch.randn(6, 32))
    options = dict(keyframe_cond_rows=None, sigmas_video=[1.0, 0.0], sigmas_audio=[1.0, 0.0], device=text.device)

    def run():
        tags, device = packed["token_tags"], text.device
        branch = loop.MiniMaxH3DenoiseBranch(packed=packed, text_embeddings=text, token_tags=tags, device=device)
        return loop.minimax_h3_denoise_loop(model=model, positive=branch, **start, **options)[0]

    return model, [block.attn for block in model.blocks], (FRAMES, TEXT + 6), run


def stand_in_for_back_end(layer, variant, grid):
    def packed(q, k, v, max_seqlen, **options):
        out = variant(*(x[None, :max_seqlen] for x in (q, k, v)), grid=grid)[0]
        return torch.cat([out, torch.zeros_like(q[max_seqlen:])])

    impl = getattr(layer, "attn_impl", None) or layer._attention_impl
    impl.forward, impl.forward_varlen = lambda q, k, v, metadata: variant(q, k, v, grid=grid), packed


@torch.no_grad()
def main(variant, output):
    find("runtime.platforms.plugins.apply_plugin_hooks")()
    count = int(os.environ.get("WORLD_SIZE", "1"))
    arguments = find("runtime.server_args.ServerArgs")(model_path=".", num_gpus=count, ulysses_degree=count)
    find("runtime.server_args.set_global_server_args")(arguments)
    find("runtime.distributed.parallel_state.maybe_init_distributed_environment_and_model_parallel")(
        1, count, ulysses_degree=count, distributed_init_method="env://" if count > 1 else f"file://{os.getcwd()}/store"
    )
    find("runtime.layers.usp")._can_use_packed_qkv_a2a_4d = lambda *_: False  # That needs sglang-kernel's CPU build.
    loader = find("runtime.loader.component_loaders.component_loader.ComponentLoader")
    results = {}
    for family in (hunyuan, hunyuan_15, ltx_2, minimax_h3):
        model, layers, (frames, start), run = family()
        given = type("Given", (loader,), {"load_customized": lambda *_, model=model, **__: model})
        given().load(".", arguments, "transformer", "diffusers")
        with find("runtime.managers.forward_context.set_forward_context")(0, None):
            results[family.__name__] = [run()]
            if not os.environ["VIDATTN_CONFIG"]:
                for layer in layers:
                    stand_in_for_back_end(layer, vidattn.build(variant), vidattn.Grid(frames, HEIGHT, WIDTH, start))
                results[family.__name__].append(run())
    if torch.distributed.get_rank() == 0:
        torch.save(results, output)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
