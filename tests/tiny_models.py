"""Diffusers' video transformers and pipelines at toy size, with random weights and no network.

Every transformer has 2 layers of 2 heads of 32, in fp32. Builders leave the global generator alone.
"""

import functools

import diffusers
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, CHANNELS, TEXT, TEXT_DIM = 2, 4, 7, 16
VALID_TEXT = (5, 3)
GRID = (3, 4, 6)

MODELS = {}  # name -> function of (grid, **config) that returns (model, inputs)
PIPELINES = {}  # name -> function that returns (pipeline, arguments)

_SIZE = dict(num_attention_heads=2, attention_head_dim=32, num_layers=2, in_channels=CHANNELS, out_channels=CHANNELS)


def _to_device(value):
    if isinstance(value, dict):
        return {key: _to_device(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_to_device, value))
    return value.to(DEVICE) if isinstance(value, torch.Tensor) else value


def _model(build):
    @functools.wraps(build)
    def seeded(grid=GRID, **config):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model, inputs = build(*grid, **config)
            # A gate that starts at zero would hide the attention from every comparison.
            for parameter in model.parameters():
                if not parameter.any():
                    torch.nn.init.normal_(parameter, std=0.1)
            shared = dict(encoder_hidden_states=_text(), timestep=torch.full((BATCH,), 500.0), return_dict=False)
        return model.eval().to(DEVICE), _to_device(shared | inputs)

    MODELS[build.__name__] = seeded
    return seeded


def _latents(frames, height, width, batch=BATCH):
    return torch.randn(batch, CHANNELS, frames, 2 * height, 2 * width)


def _text(batch=BATCH, length=TEXT):
    return torch.randn(batch, length, TEXT_DIM)


def text_mask():
    return torch.arange(TEXT) < torch.tensor(VALID_TEXT)[:, None]


@_model
def wan(t, h, w, **config):
    model = diffusers.WanTransformer3DModel(**_SIZE | dict(text_dim=TEXT_DIM, freq_dim=16, ffn_dim=64) | config)
    return model, dict(hidden_states=_latents(t, h, w))


@_model
def wan_image(t, h, w, **config):
    """Wan 2.1 image-to-video, whose cross-attention counts on 512 text tokens."""
    model, inputs = wan.__wrapped__(t, h, w, image_dim=8, added_kv_proj_dim=64, **config)
    return model, inputs | dict(
        encoder_hidden_states=_text(length=512), encoder_hidden_states_image=torch.randn(2, 3, 8)
    )


@_model
def wan_token_timesteps(t, h, w):
    """Wan 2.2 TI2V, whose first frame is clean."""
    model, inputs = wan.__wrapped__(t, h, w)
    return model, inputs | dict(timestep=500.0 * (torch.arange(t * h * w) >= h * w).expand(BATCH, -1))


@_model
def hunyuan(t, h, w, **config):
    """One block of each kind."""
    model = diffusers.HunyuanVideoTransformer3DModel(
        **_SIZE | dict(num_layers=1, num_single_layers=1, num_refiner_layers=1, mlp_ratio=1.0) | config,
        text_embed_dim=TEXT_DIM,
        pooled_projection_dim=8,
        rope_axes_dim=(8, 12, 12),
    )
    return model, dict(
        hidden_states=_latents(t, h, w),
        encoder_attention_mask=text_mask().long(),
        pooled_projections=torch.randn(BATCH, 8),
        guidance=torch.full((BATCH,), 6000.0),
    )


@_model
def hunyuan_image(t, h, w):
    return hunyuan.__wrapped__(t, h, w, image_condition_type="token_replace")


@_model
def cogvideox(t, h, w, patch_size_t=None, rotary=True):
    frames = t * (patch_size_t or 1)
    model = diffusers.CogVideoXTransformer3DModel(
        **_SIZE,
        time_embed_dim=16,
        text_embed_dim=TEXT_DIM,
        max_text_seq_length=TEXT,
        sample_frames=4 * frames - 3,
        sample_height=2 * h,
        sample_width=2 * w,
        patch_size_t=patch_size_t,
        use_rotary_positional_embeddings=rotary,
    )
    rope = diffusers.models.embeddings.get_3d_rotary_pos_embed(32, ((0, 0), (h, w)), (h, w), t) if rotary else None
    return model, dict(hidden_states=_latents(frames, h, w).transpose(1, 2), image_rotary_emb=rope)


@_model
def cogvideox_2b(t, h, w):
    return cogvideox.__wrapped__(t, h, w, rotary=False)


@_model
def cogvideox_15(t, h, w):
    return cogvideox.__wrapped__(t, h, w, patch_size_t=2)


@_model
def ltx(t, h, w):
    model = diffusers.LTXVideoTransformer3DModel(**_SIZE, cross_attention_dim=64, caption_channels=TEXT_DIM)
    tokens = torch.randn(BATCH, t * h * w, CHANNELS)
    return model, dict(hidden_states=tokens, encoder_attention_mask=text_mask().long(), num_frames=t, height=h, width=w)


@_model
def mochi(t, h, w):
    model = diffusers.MochiTransformer3DModel(
        **_SIZE, pooled_projection_dim=16, text_embed_dim=TEXT_DIM, time_embed_dim=16, max_sequence_length=TEXT
    )
    return model, dict(hidden_states=_latents(t, h, w), encoder_attention_mask=text_mask())


def _pipeline(build):
    """Four steps on GRID, with no text encoder and no decoding."""

    @functools.wraps(build)
    def seeded():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            pipe, arguments = build()
            shared = dict(prompt_embeds=_text(1), negative_prompt_embeds=_text(1), num_inference_steps=4)
        pipe.set_progress_bar_config(disable=True)
        return pipe.to(DEVICE), _to_device(shared | dict(output_type="latent") | arguments)

    PIPELINES[build.__name__.removesuffix("_pipeline")] = seeded
    return seeded


def generate(pipe, arguments, **changes):
    """The same latents on every call."""
    return pipe(**arguments | changes, generator=torch.Generator().manual_seed(0)).frames


_NO_TEXT = dict(tokenizer=None, text_encoder=None)
_PIXELS = dict(num_frames=9, height=64, width=96)


def _wan_parts():
    vae = diffusers.AutoencoderKLWan(
        base_dim=4,
        z_dim=CHANNELS,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=[0.0] * CHANNELS,
        latents_std=[1.0] * CHANNELS,
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    return dict(**_NO_TEXT, vae=vae.eval(), scheduler=scheduler)


@_pipeline
def wan_pipeline():
    return diffusers.WanPipeline(**_wan_parts(), transformer=wan()[0]), _PIXELS


@_pipeline
def wan_22_pipeline():
    """Each transformer takes two of the steps."""
    pipe = diffusers.WanPipeline(**_wan_parts(), transformer=wan()[0], transformer_2=wan()[0], boundary_ratio=0.875)
    return pipe, _PIXELS


@_pipeline
def wan_image_pipeline():
    model = wan_image(in_channels=2 * CHANNELS + 4)[0]
    pipe = diffusers.WanImageToVideoPipeline(**_wan_parts(), transformer=model)
    # The image encoder is the one part that these tests do without.
    pipe.encode_image = lambda image, device: torch.ones(1, 3, 8, device=device)
    text = dict(prompt_embeds=_text(1, 512), negative_prompt_embeds=_text(1, 512))
    return pipe, _PIXELS | text | dict(image=torch.rand(1, 3, 64, 96))


@_pipeline
def wan_ti2v_pipeline():
    pipe = diffusers.WanImageToVideoPipeline(**_wan_parts(), transformer=wan()[0], expand_timesteps=True)
    return pipe, _PIXELS | dict(image=torch.rand(1, 3, 64, 96))


@_pipeline
def wan_video_pipeline():
    """Runs the last four steps of eight."""
    pipe = diffusers.WanVideoToVideoPipeline(**_wan_parts(), transformer=wan()[0])
    return pipe, dict(video=torch.rand(1, 9, 3, 64, 96), height=64, width=96, num_inference_steps=8, strength=0.5)


def _masks(dtype=torch.long):
    mask = text_mask().to(dtype)
    return dict(prompt_attention_mask=mask[:1], negative_prompt_attention_mask=mask[1:])


def _flow(model, **scheduler):
    return dict(**_NO_TEXT, transformer=model()[0], scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**scheduler))


@_pipeline
def hunyuan_pipeline():
    pipe = diffusers.HunyuanVideoPipeline(**_flow(hunyuan), vae=None, text_encoder_2=None, tokenizer_2=None)
    return pipe, _PIXELS | _masks() | dict(pooled_prompt_embeds=torch.randn(1, 8))


@_pipeline
def cogvideox_pipeline():
    scheduler = diffusers.CogVideoXDDIMScheduler(timestep_spacing="trailing")
    return diffusers.CogVideoXPipeline(**_NO_TEXT, vae=None, transformer=cogvideox()[0], scheduler=scheduler), _PIXELS


@_pipeline
def cogvideox_15_pipeline():
    """Five latent frames, which the pipeline pads to three patches of two."""
    scheduler = diffusers.CogVideoXDPMScheduler(timestep_spacing="trailing", prediction_type="v_prediction")
    pipe = diffusers.CogVideoXPipeline(**_NO_TEXT, vae=None, transformer=cogvideox_15()[0], scheduler=scheduler)
    return pipe, _PIXELS | dict(num_frames=17)


@_pipeline
def mochi_pipeline():
    pipe = diffusers.MochiPipeline(**_flow(mochi, invert_sigmas=True), vae=None)
    return pipe, _PIXELS | _masks(torch.bool) | dict(num_frames=13)


def _ltx(pipeline):
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=CHANNELS,
        block_out_channels=(4, 4, 4, 4),
        decoder_block_out_channels=(4, 4, 4, 4),
        layers_per_block=(1, 1, 1, 1, 1),
        decoder_layers_per_block=(1, 1, 1, 1, 1),
    )
    return pipeline(**_flow(ltx), vae=vae.eval()), _masks() | dict(num_frames=17, height=128, width=192)


@_pipeline
def ltx_pipeline():
    return _ltx(diffusers.LTXPipeline)


@_pipeline
def ltx_image_pipeline():
    pipe, arguments = _ltx(diffusers.LTXImageToVideoPipeline)
    return pipe, arguments | dict(image=torch.rand(1, 3, 128, 192))


@_pipeline
def ltx_condition_pipeline():
    """The first image goes into the video. The other two become frames in front of it."""
    pipe, arguments = _ltx(diffusers.LTXConditionPipeline)
    images = [torch.rand(1, 3, 128, 192) for _ in range(3)]
    return pipe, arguments | dict(image=images, video=[None] * 3, frame_index=[0, 8, 16], strength=[1.0] * 3)
