"""Tiny random models in diffusers' format, which the engines load."""

import diffusers
import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers

import vidattn

WORDS = "<pad> </s> <unk> a red fox runs blurred"
PROMPT, NEGATIVE = "a red fox runs", "blurred"
STEPS, GUIDANCE = 4, 4.0
WAN = dict(num_attention_heads=4, attention_head_dim=32, text_dim=32, freq_dim=32, ffn_dim=128, num_layers=3)


def wan_transformer(seed):
    """Its self-attention is sharp and weighs much, so that a wrong mask shows in the result."""
    torch.manual_seed(seed)
    model = diffusers.WanTransformer3DModel(**WAN).eval().requires_grad_(False)
    for block in model.blocks:
        block.attn1.norm_q.weight *= 2
        block.attn1.to_out[0].weight *= 8
    return model


def wan_pipeline(experts=1):
    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS.split())}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = dict(vocab_size=64, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4, dropout_rate=0)
    return diffusers.WanPipeline(
        tokenizer=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
        ),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)).eval(),
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=wan_transformer(1),
        transformer_2=wan_transformer(2) if experts == 2 else None,
        boundary_ratio=0.875 if experts == 2 else None,
    )


# From diffusers' names to those of Wan's own checkpoints, in this order.
_ORIGINAL_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    ".to_": ".",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
}


def save_in_wans_format(model, folder):
    def renamed(name):
        for ours, theirs in _ORIGINAL_NAMES.items():
            name = name.replace(ours, theirs)
        return name

    folder.mkdir()
    tensors = {renamed(name): x.contiguous() for name, x in model.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def embeddings(pipe):
    """Of the prompt and of the negative one."""
    with torch.no_grad():
        return pipe.encode_prompt(PROMPT, NEGATIVE, max_sequence_length=512)


@torch.no_grad()
def denoised(pipe, shape, seed, most_noise):
    """Runs diffusers' transformers and scheduler at an engine's noise levels, which differ a little from its own."""
    scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config)
    scheduler.set_timesteps(sigmas=np.linspace(most_noise, 0, STEPS + 1)[:-1])
    latents, texts = torch.randn(1, *shape, generator=torch.Generator().manual_seed(seed)), embeddings(pipe)
    for step, timestep in enumerate(scheduler.timesteps):
        is_late = pipe.transformer_2 is not None and timestep < 1000 * pipe.config.boundary_ratio
        model = pipe.transformer_2 if is_late else pipe.transformer
        vidattn.set_step(model, step, STEPS)
        wanted, unwanted = (model(latents, timestep[None], text).sample for text in texts)
        latents = scheduler.step(unwanted + GUIDANCE * (wanted - unwanted), timestep, latents).prev_sample
    return latents
