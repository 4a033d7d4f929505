"""Components and inputs that several families of pipelines share."""

import inspect

import diffusers
import PIL.Image
import torch
import transformers

from tests.helpers.tiny_models import CHANNELS, TEXT, random_text, text_mask
from tests.pipelines.case import STEPS

# `VIDEO` under a VAE that compresses 4 x 8 x 8, in patches of 2 x 2.
AREA = dict(height=64, width=96, num_inference_steps=STEPS)
SIZE = AREA | dict(num_frames=9)
IMAGE_TOKENS = 4


def assemble(pipeline, **components):
    """Builds a pipeline with None for each required component that is not given."""
    parameters = inspect.signature(pipeline).parameters.values()
    return pipeline(**{each.name: None for each in parameters if each.default is each.empty} | components)


def modular(blocks, *, without=("text_encoder", "decode"), **components):
    """Builds a modular pipeline, by default one that starts from embeddings and ends at latents."""
    for name in without:
        blocks.sub_blocks.pop(name)
    pipe = blocks.init_pipeline()
    pipe.update_components(**components)
    return pipe


def prompts(length=TEXT):
    return dict(prompt_embeds=random_text(1, length), negative_prompt_embeds=random_text(1, length))


def masked_prompts(dtype=torch.long):
    positive, negative = text_mask().to(dtype).split(1)
    return prompts() | dict(prompt_attention_mask=positive, negative_prompt_attention_mask=negative)


def picture(height=64, width=96):
    return PIL.Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy())


def clip(frames=9, height=64, width=96):
    return [picture(height, width) for _ in range(frames)]


def euler(**config):
    return diffusers.FlowMatchEulerDiscreteScheduler(**config)


def unipc(flow_shift=3.0, **config):
    return diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=flow_shift, **config
    )


def wan_vae(**config):
    statistics = dict(latents_mean=[0.0] * CHANNELS, latents_std=[1.0] * CHANNELS)
    return diffusers.AutoencoderKLWan(
        base_dim=2, z_dim=CHANNELS, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics, **config
    )


def wan_22_vae():
    """Compresses 4 x 16 x 16."""
    return wan_vae(patch_size=2, in_channels=12, out_channels=12, scale_factor_spatial=16)


SMALL_VAE = dict(latent_channels=CHANNELS, block_out_channels=(4, 4, 4, 4), layers_per_block=1, norm_num_groups=2)
_VISION = dict(
    hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=1, image_size=8, patch_size=4
)


def clip_encoder():
    square = dict(size=dict(shortest_edge=8), crop_size=dict(height=8, width=8))
    encoder = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**_VISION))
    return dict(image_encoder=encoder, image_processor=transformers.CLIPImageProcessor(**square))


def siglip_encoder():
    """Gives `IMAGE_TOKENS` tokens."""
    encoder = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**_VISION))
    return dict(
        image_encoder=encoder, feature_extractor=transformers.SiglipImageProcessor(size=dict(height=8, width=8))
    )
