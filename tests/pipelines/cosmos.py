"""Cosmos 1 to 3. Each generation gives its transformer another function of the noise level as the timestep."""

import diffusers
import tokenizers
import torch
import transformers

from tests.helpers import tiny_models
from tests.helpers.tiny_models import CHANNELS, TEXT, TEXT_DIM, random_text, text_mask
from tests.pipelines.case import FRAME, VIDEO, Case, after, case, schedule
from tests.pipelines.parts import (
    AREA,
    SIZE,
    assemble,
    clip,
    euler,
    modular,
    picture,
    prompts,
    unipc,
    wan_22_vae,
    wan_vae,
)

GUIDED = schedule(calls=2)
_KARRAS = dict(use_karras_sigmas=True, sigma_max=200.0, sigma_min=0.01)


class Guardrail(torch.nn.Module):
    """Stands in for the safety checker, which the pipelines require and which downloads its weights."""

    device, dtype = torch.device("cpu"), torch.float32

    def check_text_safety(self, prompt):
        return True


def _cosmos(pipeline, vae, scheduler, config=(), **components):
    model = tiny_models.cosmos(concat_padding_mask=True, **dict(config))[0]
    return assemble(pipeline, transformer=model, vae=vae, scheduler=scheduler, safety_checker=Guardrail(), **components)


def _cosmos_1(pipeline, **config):
    sizes = dict(encoder_block_out_channels=(4, 4, 4, 4), decode_block_out_channels=(4, 4, 4, 4), num_layers=1)
    vae = diffusers.AutoencoderKLCosmos(latent_channels=CHANNELS, latents_mean=None, latents_std=None, **sizes)
    scheduler = diffusers.EDMEulerScheduler(final_sigmas_type="zero")
    return _cosmos(pipeline, vae, scheduler, config), SIZE | prompts() | dict(num_frames=17)


@case
def cosmos_1():
    return Case(*_cosmos_1(diffusers.CosmosTextToWorldPipeline, in_channels=CHANNELS), GUIDED)


@case
def cosmos_1_image():
    pipe, arguments = _cosmos_1(diffusers.CosmosVideoToWorldPipeline)
    return Case(pipe, arguments | dict(image=picture()), GUIDED, after(1))


def _cosmos_2(pipeline, **config):
    """The last step keeps its noise level, and so changes nothing."""
    return _cosmos(pipeline, wan_vae(), euler(use_karras_sigmas=True), config)


@case
def cosmos_2_still():
    pipe = _cosmos_2(diffusers.Cosmos2TextToImagePipeline, in_channels=CHANNELS)
    return Case(
        pipe,
        AREA | prompts(),
        schedule(VIDEO._replace(frames=1), calls=2),
        lambda latents: latents[0, :, None],
        traced=-3,
    )


@case
def cosmos_2_image():
    pipe = _cosmos_2(diffusers.Cosmos2VideoToWorldPipeline)
    return Case(pipe, SIZE | prompts() | dict(image=picture()), GUIDED, after(1), traced=-3)


@case
def cosmos_25():
    return Case(_cosmos(diffusers.Cosmos2_5_PredictBasePipeline, wan_vae(), unipc(**_KARRAS)), SIZE | prompts(), GUIDED)


@case
def cosmos_25_video():
    pipe = _cosmos(diffusers.Cosmos2_5_PredictBasePipeline, wan_vae(), unipc(**_KARRAS))
    return Case(pipe, SIZE | prompts() | dict(video=clip()), GUIDED, after(2))


@case
def cosmos_25_transfer():
    """Two chunks. The frame that they share has the timestep 0.1, which is above the video's in the last step."""
    sizes = dict(model_channels=64, num_attention_heads=2, attention_head_dim=32, mlp_ratio=1.0, adaln_lora_dim=8)
    controlnet = diffusers.CosmosControlNetModel(
        n_controlnet_blocks=1, in_channels=CHANNELS + 2, latent_channels=CHANNELS + 2, text_embed_dim=TEXT_DIM, **sizes
    )
    config = dict(controlnet_block_every_n=2, max_size=(9, 8, 12))
    pipe = _cosmos(diffusers.Cosmos2_5_TransferPipeline, wan_vae(), unipc(**_KARRAS), config, controlnet=controlnet)
    return Case(pipe, AREA | prompts() | dict(controls=clip(17), num_frames_per_chunk=9), 2 * GUIDED, after(-2))


@case
def anima():
    """An image model on Cosmos's transformer."""
    sizes = dict(source_dim=TEXT_DIM, target_dim=TEXT_DIM, model_dim=TEXT_DIM, num_layers=1, num_attention_heads=2)
    conditioner = diffusers.AnimaTextConditioner(**sizes, target_vocab_size=TEXT, min_sequence_length=TEXT)
    model = tiny_models.cosmos(in_channels=CHANNELS, concat_padding_mask=True)[0]
    pipe = modular(
        diffusers.AnimaAutoBlocks(), transformer=model, text_conditioner=conditioner, scheduler=euler(shift=3.0)
    )
    text = {}
    for prefix, mask in zip(("", "negative_"), text_mask().long().split(1), strict=True):
        text |= {f"{prefix}qwen_prompt_embeds": random_text(1), f"{prefix}qwen_attention_mask": mask}
        text |= {f"{prefix}t5_input_ids": torch.arange(TEXT)[None], f"{prefix}t5_attention_mask": mask}
    return Case(pipe, AREA | text, schedule(VIDEO._replace(frames=1), calls=2))


def _cosmos_3(**config):
    """The transformer reads the text's tokens itself. Here each word is one, so the two prompts differ in length."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "<|end|>": 1, "<|vision_start|>": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<|end|>", chat_template=template
    )
    model = tiny_models.cosmos_3(**config)[0]
    return dict(transformer=model, text_tokenizer=tokenizer, vae=wan_22_vae(), scheduler=unipc(**_KARRAS))


_PROMPT = SIZE | dict(prompt="A cat walks on the grass", height=128, width=192)


@case
def cosmos_3():
    return Case(diffusers.Cosmos3OmniPipeline(**_cosmos_3(), safety_checker=Guardrail()), _PROMPT, GUIDED)


@case
def cosmos_3_image():
    pipe = diffusers.Cosmos3OmniPipeline(**_cosmos_3(), safety_checker=Guardrail())
    return Case(pipe, _PROMPT | dict(image=picture()), GUIDED, after(1))


@case
def cosmos_3_transfer():
    """A control video comes before the video."""
    pipe = modular(diffusers.Cosmos3OmniBlocks(), without=["decode", "after_decode"], **_cosmos_3())
    pipe.safety_checker = Guardrail()
    arguments = _PROMPT | dict(control_videos=dict(edge=clip()))
    return Case(pipe, arguments, schedule(VIDEO._replace(start=3 * FRAME), calls=2))


@case
def cosmos_3_distilled():
    """The checkpoint fixes the schedule."""
    pipe = modular(diffusers.Cosmos3DistilledBlocks(), without=["decode"], **_cosmos_3() | dict(scheduler=euler()))
    pipe.update_components(distilled_sigmas=[1.0, 0.9, 0.7, 0.4])
    pipe.safety_checker = Guardrail()
    return Case(pipe, _PROMPT, schedule())
