"""Diffusers' video transformers at toy size, with random weights and no network.

Every transformer has 2 layers of 2 heads of 32 (Allegro's RoPE needs 96), in fp32.
Builders leave the global generator alone.
"""

import functools
import inspect

import diffusers
import torch
from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

from tests.helpers.oracle import ANYWHERE

OLDEST_DIFFUSERS = diffusers.__version__.startswith("0.43.")  # as under `make test-lowest`

BATCH, CHANNELS, TEXT, TEXT_DIM = 2, 4, 7, 16
VALID_TEXT = (5, 3)
GRID = (3, 4, 6)

MODELS = {}  # name -> function of (grid, **config) that returns (model, inputs)

_SIZE = dict(num_attention_heads=2, attention_head_dim=32, num_layers=2, in_channels=CHANNELS, out_channels=CHANNELS)
_WAN = _SIZE | dict(text_dim=TEXT_DIM, freq_dim=16, ffn_dim=64)
_AXES = (8, 12, 12)
_HUNYUAN = _SIZE | dict(text_embed_dim=TEXT_DIM, rope_axes_dim=_AXES, mlp_ratio=1.0)
_KANDINSKY = dict(in_visual_dim=CHANNELS, out_visual_dim=CHANNELS, in_text_dim=TEXT_DIM, in_text_dim2=8, time_dim=16)
_KANDINSKY |= dict(model_dim=64, ff_dim=64, num_text_blocks=1, num_visual_blocks=2, axes_dims=_AXES)


def to_device(value):
    if isinstance(value, dict):
        return {key: to_device(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map(to_device, value))
    return value.to(ANYWHERE) if isinstance(value, torch.Tensor) else value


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
            shared = dict(encoder_hidden_states=random_text(), timestep=torch.full((BATCH,), 500.0), return_dict=False)
        taken = inspect.signature(model.forward).parameters
        shared = {name: value for name, value in shared.items() if name in taken}
        return model.eval().to(ANYWHERE), to_device(shared | inputs)

    MODELS[build.__name__] = seeded
    return seeded


def _latents(frames, height, width, batch=BATCH):
    return torch.randn(batch, CHANNELS, frames, 2 * height, 2 * width)


def random_text(batch=BATCH, length=TEXT):
    return torch.randn(batch, length, TEXT_DIM)


def text_mask():
    return torch.arange(TEXT) < torch.tensor(VALID_TEXT)[:, None]


@_model
def wan(t, h, w, **config):
    model = diffusers.WanTransformer3DModel(**_WAN | config)
    return model, dict(hidden_states=_latents(t, h, w))


@_model
def wan_image(t, h, w, **config):
    """Wan 2.1 image-to-video, whose cross-attention counts on 512 text tokens."""
    model, inputs = wan.__wrapped__(t, h, w, image_dim=8, added_kv_proj_dim=64, **config)
    return model, inputs | dict(
        encoder_hidden_states=random_text(length=512), encoder_hidden_states_image=torch.randn(2, 3, 8)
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
        **_HUNYUAN | dict(num_layers=1, num_single_layers=1, num_refiner_layers=1, pooled_projection_dim=8) | config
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
def cogvideox(t, h, w, patch_size_t=None, rotary=True, **config):
    frames = t * (patch_size_t or 1)
    model = diffusers.CogVideoXTransformer3DModel(
        **_SIZE | config,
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


@_model
def wan_vace(t, h, w, **config):
    model = diffusers.WanVACETransformer3DModel(**_WAN | dict(vace_layers=[0], vace_in_channels=CHANNELS) | config)
    return model, dict(hidden_states=_latents(t, h, w), control_hidden_states=_latents(t, h, w))


@_model
def wan_animate(t, h, w, **config):
    """A reference frame, then the video."""
    motion = dict(motion_encoder_size=8, motion_encoder_channel_sizes={"4": 8, "8": 8}, motion_style_dim=8)
    motion |= dict(motion_dim=4, motion_encoder_dim=8, face_encoder_hidden_dim=8, face_encoder_num_heads=2)
    sizes = dict(in_channels=12, latent_channels=CHANNELS, image_dim=None, inject_face_latents_blocks=2)
    return diffusers.WanAnimateTransformer3DModel(**_WAN | sizes | motion | config), dict(
        hidden_states=torch.randn(BATCH, 12, t + 1, 2 * h, 2 * w),
        pose_hidden_states=_latents(t, h, w),
        face_pixel_values=torch.randn(BATCH, 3, 4 * t - 3, 8, 8),
    )


@_model
def chronoedit(t, h, w, **config):
    return diffusers.ChronoEditTransformer3DModel(**_WAN | config), dict(hidden_states=_latents(t, h, w))


@_model
def skyreels(t, h, w, **config):
    return diffusers.SkyReelsV2Transformer3DModel(**_WAN | config), dict(hidden_states=_latents(t, h, w))


@_model
def anyflow(t, h, w):
    times = dict(timestep=torch.full((BATCH, t), 500.0), r_timestep=torch.full((BATCH, t), 250.0))
    return diffusers.AnyFlowTransformer3DModel(**_WAN), times | dict(hidden_states=_latents(t, h, w).transpose(1, 2))


@_model
def helios(t, h, w):
    inputs = dict(hidden_states=_latents(t, h, w))
    for name, frames in dict(short=1, mid=2, long=4).items():
        inputs[f"latents_history_{name}"] = _latents(frames, h, w)
        inputs[f"indices_latents_history_{name}"] = torch.arange(frames).expand(BATCH, -1)
    return diffusers.HeliosTransformer3DModel(**_WAN, rope_dim=_AXES), inputs


def _framepack(t, h, w, batch):
    sizes = dict(num_layers=1, num_single_layers=1, num_refiner_layers=1, pooled_projection_dim=8, image_proj_dim=8)
    model = diffusers.HunyuanVideoFramepackTransformer3DModel(
        **_HUNYUAN | sizes, has_image_proj=True, has_clean_x_embedder=True
    )
    inputs = dict(
        hidden_states=_latents(t, h, w, batch),
        encoder_hidden_states=random_text(batch),
        encoder_attention_mask=text_mask()[:batch].long(),
        timestep=torch.full((batch,), 500.0),
        pooled_projections=torch.randn(batch, 8),
        guidance=torch.full((batch,), 6000.0),
        image_embeds=torch.randn(batch, 3, 8),
        indices_latents=torch.arange(1, t + 1),
    )
    for name, frames in dict(clean=1, history_2x=2, history_4x=4).items():
        inputs |= {f"latents_{name}": _latents(frames, h, w, batch), f"indices_latents_{name}": torch.arange(frames)}
    return model, inputs


@_model
def framepack(t, h, w):
    return _framepack(t, h, w, BATCH)


@_model
def framepack_single(t, h, w):
    """With one sample, the model cuts off the padding and passes no mask."""
    return _framepack(t, h, w, 1)


@_model
def hunyuan_15_image(t, h, w, **config):
    """After the video come 3 image, 4 glyph and TEXT tokens, with the valid ones moved to the front."""
    model = diffusers.HunyuanVideo15Transformer3DModel(
        **_HUNYUAN | config, num_refiner_layers=1, text_embed_2_dim=TEXT_DIM, image_embed_dim=8
    )
    return model, dict(
        hidden_states=torch.randn(BATCH, CHANNELS, t, h, w),
        encoder_attention_mask=text_mask().long(),
        encoder_hidden_states_2=random_text(length=4),
        encoder_attention_mask_2=torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0]]),
        image_embeds=torch.randn(BATCH, 3, 8),
    )


@_model
def hunyuan_15(t, h, w):
    """An image of zeros is masked."""
    model, inputs = hunyuan_15_image.__wrapped__(t, h, w)
    return model, inputs | dict(image_embeds=torch.zeros(BATCH, 3, 8))


@_model
def motif(t, h, w, **config):
    sizes = dict(num_layers=1, num_single_layers=1, image_embed_dim=8)
    return diffusers.MotifVideoTransformer3DModel(**_HUNYUAN | sizes | config), dict(
        hidden_states=_latents(t, h, w), encoder_attention_mask=text_mask().long(), image_embeds=torch.randn(2, 3, 8)
    )


@_model
def pan2(t, h, w, **config):
    model = diffusers.PAN2Transformer3DModel(**_HUNYUAN | config, num_refiner_layers=1)
    return model, dict(hidden_states=_latents(t, h, w))


@_model
def consisid(t, h, w, **config):
    model = diffusers.ConsisIDTransformer3DModel(
        **_SIZE | config,
        time_embed_dim=16,
        text_embed_dim=TEXT_DIM,
        max_text_seq_length=TEXT,
        use_rotary_positional_embeddings=True,
    )
    return model, cogvideox.__wrapped__(t, h, w)[1]


@_model
def easyanimate(t, h, w, **config):
    """With both text encoders."""
    sizes = dict(patch_size=2, mmdit_layers=1, time_embed_dim=16, text_embed_dim=TEXT_DIM, text_embed_dim_t5=TEXT_DIM)
    model = diffusers.EasyAnimateTransformer3DModel(**_SIZE | sizes | config)
    return model, dict(hidden_states=_latents(t, h, w), encoder_hidden_states_t5=random_text(length=3))


@_model
def cosmos(t, h, w, **config):
    """Conditioned on its first frame. Only the pipelines' tests pass the padding mask."""
    model = diffusers.CosmosTransformer3DModel(
        **_SIZE | dict(in_channels=CHANNELS + 1, concat_padding_mask=False, max_size=(t, 2 * h, 2 * w)) | config,
        mlp_ratio=1.0,
        text_embed_dim=TEXT_DIM,
        adaln_lora_dim=8,
    )
    condition = (torch.arange(t) == 0).float().view(t, 1, 1).expand(BATCH, 1, t, 2 * h, 2 * w)
    return model, dict(hidden_states=_latents(t, h, w), condition_mask=condition, fps=24)


@_model
def cosmos_3(t, h, w, **config):
    """Text, a control video of one frame, then the video, whose first frame is clean if it has more. One KV head."""
    sizes = dict(head_dim=32, hidden_size=64, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1)
    sizes |= dict(num_hidden_layers=2, latent_channel=CHANNELS, patch_latent_dim=4 * CHANNELS, vocab_size=TEXT)
    model = diffusers.Cosmos3OmniTransformer(**sizes | config, rope_axes_dim=(6, 5, 5))
    length, noisy = TEXT + (1 + t) * h * w, torch.arange(min(1, t - 1), t)
    return model, dict(
        input_ids=torch.arange(TEXT),
        text_indexes=torch.arange(TEXT),
        position_ids=torch.arange(length).expand(3, -1),
        und_len=TEXT,
        sequence_length=length,
        vision_tokens=[_latents(1, h, w, 1), _latents(t, h, w, 1)],
        vision_token_shapes=[(1, h, w), (t, h, w)],
        vision_sequence_indexes=torch.arange(TEXT, length),
        vision_mse_loss_indexes=torch.arange(length - len(noisy) * h * w, length),
        vision_timesteps=torch.full((len(noisy) * h * w,), 500.0),
        vision_noisy_frame_indexes=[noisy[:0], noisy],
    )


@_model
def allegro(t, h, w):
    """The last column of the second sample is masked."""
    model = diffusers.AllegroTransformer3DModel(
        **_SIZE | dict(attention_head_dim=96), cross_attention_dim=2 * 96, caption_channels=TEXT_DIM
    )
    *angles, frames, rows, columns = diffusers.models.embeddings.get_3d_rotary_pos_embed_allegro(
        96, ((0, 0), (h, w)), (h, w), t
    )
    places = torch.cartesian_prod(frames.long(), rows.long(), columns.long()).T[:, None]
    mask = torch.ones(BATCH, t, 2 * h, 2 * w)
    mask[1, :, :, -2:] = 0
    rope = tuple(angles), tuple(places)
    return model, dict(hidden_states=_latents(t, h, w), attention_mask=mask, image_rotary_emb=rope)


@_model
def ltx_2(t, h, w, **config):
    """After the video come a keyframe at its last pixel frame, and a reference of 2 x 1 x 2 tokens."""
    audio = dict(audio_in_channels=CHANNELS, audio_out_channels=CHANNELS, audio_cross_attention_dim=64)
    audio |= dict(audio_num_attention_heads=2, audio_attention_head_dim=32)
    model = diffusers.LTX2VideoTransformer3DModel(
        **_SIZE | audio | config, cross_attention_dim=64, caption_channels=TEXT_DIM
    )
    video, keyframe, reference = (
        model.rope.prepare_video_coords(BATCH, *grid, "cpu") for grid in [(t, h, w), (1, h, w), (2, 1, 2)]
    )
    keyframe[:, 0] += 8 * (t - 1) / 24
    coordinates = torch.cat([video, keyframe, reference], 2)
    return model, dict(
        hidden_states=torch.randn(BATCH, coordinates.shape[2], CHANNELS),
        audio_hidden_states=torch.randn(BATCH, 5, CHANNELS),
        audio_encoder_hidden_states=random_text(),
        audio_num_frames=5,
        video_coords=coordinates,
        num_frames=t,
        height=h,
        width=w,
    )


@_model
def ltx_2_coordinates(t, h, w):
    """The DFR pipelines state no sizes."""
    model, inputs = ltx_2.__wrapped__(t, h, w)
    return model, inputs | dict(num_frames=None, height=None, width=None)


def _channels_last(t, h, w, batch=BATCH):
    return _latents(t, h, w, batch).permute(0, 2, 3, 4, 1).contiguous()


def _places(*sizes):
    return [torch.arange(size) for size in sizes]


@_model
def kandinsky_5(t, h, w, **config):
    return diffusers.Kandinsky5Transformer3DModel(**_KANDINSKY | config), dict(
        hidden_states=_channels_last(t, h, w),
        pooled_projections=torch.randn(BATCH, 8),
        visual_rope_pos=_places(t, h, w),
        text_rope_pos=torch.arange(TEXT),
        return_dict=True,  # It returns a bare tensor otherwise.
    )


@_model
def kandinsky_6(t, h, w, **config):
    conditions = dict(visual_cond=False, visual_token_type_num_embeddings=2)
    model = diffusers.Kandinsky6Transformer3DModel(**_KANDINSKY | conditions | config)
    return model, dict(
        hidden_states=_channels_last(t, h, w),
        pooled_projections=torch.randn(BATCH, 8),
        audio_hidden_states=torch.randn(BATCH, 5, 20),
    )


@_model
def kandinsky_6_image(t, h, w):
    """The video, then a reference frame."""
    model, inputs = kandinsky_6.__wrapped__(t + 1, h, w)
    return model, inputs | dict(visual_token_type_ids=(torch.arange(t + 1) == t).long().expand(BATCH, -1))


@_model
def kandinsky_s2v(t, h, w, **config):
    """Three memories of one token each and a reference frame, then the video. The model takes one sample."""
    model = diffusers.KandinskyS2VTransformer3DModel(
        **_KANDINSKY | config, in_audio_dim=8, num_audio_blocks=1, audio_inject_layers=(0,)
    )
    return model, dict(
        hidden_states=_channels_last(t, h, w, 1),
        encoder_hidden_states=random_text(1),
        audio_hidden_states=torch.randn(1, 2 * t, 8),
        reference_hidden_states=_channels_last(1, h, w, 1),
        memory_hidden_states=[_channels_last(n, n, n, 1) for n in (4, 2, 1)],
        timestep=torch.full((1,), 500.0),
        pooled_projections=torch.randn(1, 8),
        visual_rope_pos=_places(t, h, w),
        reference_rope_pos=_places(1, h, w),
        memory_rope_pos=[_places(1, 1, 1)] * 3,
        text_rope_pos=torch.arange(TEXT),
        audio_rope_pos=torch.arange(2 * t),
    )


@_model
def minimax_h3(t, h, w, **config):
    """The pipeline's own layout: text, a first and a last keyframe, 6 audio tokens, then the video."""
    sizes = dict(num_attention_heads=2, attention_head_dim=32, hidden_size=64, num_layers=2, num_refiner_layers=1)
    sizes |= dict(ffn_dim=64, in_channels=CHANNELS, audio_in_channels=CHANNELS, text_dim=TEXT_DIM, freq_dim=16)
    sizes |= dict(time_embed_hidden_dim=16, time_embed_dim=16, rope_freq_dim=4)
    model = diffusers.MiniMaxH3Transformer3DModel(**sizes | config)
    layout = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.ones(TEXT), t, 2 * h, 2 * w, 3, (1, 2, 2), 2, audio_tag=2, video_tag=0, keyframe_anchors=("first", "last")
    )
    names = "position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"
    return model, dict(zip(names, layout, strict=False)) | dict(
        hidden_states=torch.randn(BATCH, (2 + t) * h * w, 4 * CHANNELS),
        audio_hidden_states=torch.randn(BATCH, 6, CHANNELS),
        timestep=torch.tensor([0.5]),
        timestep_indices=torch.zeros_like(layout[1]),
    )
