"""A text-to-video pipeline around a small Wan transformer that works on pixels, with no VAE and no text encoder."""

import json
import math
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from safetensors.torch import load_file, save_file
from torch import Tensor

from vidattn.demo.shapes import WORD_GROUPS, ClipSize, parse_prompt, pixel_centres
from vidattn.diffusers.internals import note_origin

# A wheel holds the weights inside the package, a checkout among the examples.
_HERE = Path(__file__).resolve().parent
DEMO_MODEL = _HERE / "model" if (_HERE / "model").is_dir() else _HERE.parents[1] / "examples" / "demo_model"
DEFAULT_PROMPT = "a yellow triangle moving right"
WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
CLIP_FILE = "clip.json"

PATCH = 4
HEAD_DIM = 64
MAX_GRID_SIDE = 256
TRAIN_TIMESTEPS = 1000
DEFAULT_STEPS = 12
GROUP_WORDS = max(len(group) for group in WORD_GROUPS)


def check_size(size: ClipSize) -> None:
    if not 1 <= size.frames <= MAX_GRID_SIDE:
        raise ValueError(f"the demo model takes 1 to {MAX_GRID_SIDE} frames, not {size.frames}")
    for name, pixels in (("height", size.height), ("width", size.width)):
        if pixels % PATCH or not PATCH <= pixels <= PATCH * MAX_GRID_SIDE:
            raise ValueError(
                f"the demo model's {name} must be a multiple of {PATCH} up to {PATCH * MAX_GRID_SIDE}, not {pixels}"
            )


def noise_shift(size: ClipSize) -> float:
    """Return how far the noise levels lean towards pure noise.

    A shape covers thousands of pixels, so its place is settled while the noise is still tens of times stronger.
    """
    return math.sqrt(math.prod(size)) / 20


def new_transformer(layers: int, heads: int) -> WanTransformer3DModel:
    """Return an untrained transformer for the demo's clips."""
    transformer = WanTransformer3DModel(
        patch_size=(1, PATCH, PATCH),
        num_attention_heads=heads,
        attention_head_dim=HEAD_DIM,
        in_channels=8,
        out_channels=3,
        text_dim=len(WORD_GROUPS) * GROUP_WORDS,
        freq_dim=64,
        ffn_dim=3 * heads * HEAD_DIM,
        num_layers=layers,
        rope_max_seq_len=MAX_GRID_SIDE,
    )
    initialise(transformer)
    return transformer


@torch.no_grad()
def initialise(transformer: WanTransformer3DModel) -> None:
    """Give a new transformer a start from which it learns within minutes."""
    transformer.proj_out.weight.zero_()
    for block in transformer.blocks:
        _start_local(block.attn1, transformer.rope)
        block.scale_shift_table[:, 2::3] += 0.5


def _start_local(attention: Any, rope: Any) -> None:
    """Make the heads start with reaches from a few tokens to the whole clip.

    Under RoPE, a bias that q and k share favours near tokens. Averaging over them is the only way to see a shape
    through strong noise, and from a random start a short run spends much of its time finding that out.
    """
    axes = torch.cat([torch.arange(dims) for dims in (rope.t_dim, rope.h_dim, rope.w_dim)])
    fast_rotating = (axes >= 2) & (axes < 6)
    strength = torch.linspace(2.0, 0.5, attention.heads)
    bias = (strength[:, None] * fast_rotating).flatten()
    for projection, norm in ((attention.to_q, attention.norm_q), (attention.to_k, attention.norm_k)):
        projection.bias.copy_(bias)
        norm.weight.fill_(1.5)


def predict_clean(transformer: WanTransformer3DModel, noisy: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
    """Estimate the clean clips behind `noisy = (1 - sigma) * clean + sigma * noise`, both `[B, 3, T, H, W]`."""
    # RoPE is relative: without coordinates as channels the model could not tell where the frame ends.
    # The products with time are the patterns of motion, which are slow to learn from their factors.
    t, y, x = torch.meshgrid(*(pixel_centres(count, noisy.device) for count in noisy.shape[2:]), indexing="ij")
    coordinates = torch.stack([t, y, x, 2 * t * y, 2 * t * x]).expand(len(noisy), -1, -1, -1, -1)
    words = labels + GROUP_WORDS * torch.arange(len(WORD_GROUPS), device=labels.device)
    one_hot = words[..., None] == torch.arange(transformer.config.text_dim, device=labels.device)
    # Every token carries the whole prompt, or cross-attention may settle on the colour and never learn the direction.
    text = one_hot + 2 * one_hot.sum(dim=1, keepdim=True)
    return transformer(
        hidden_states=torch.cat([noisy, coordinates], dim=1).to(transformer.dtype),
        timestep=sigma * TRAIN_TIMESTEPS,
        encoder_hidden_states=text.to(transformer.dtype),
        return_dict=False,
    )[0].float()


def is_demo_folder(folder: str | Path) -> bool:
    return Path(folder, CLIP_FILE).is_file()


class DemoPipeline(DiffusionPipeline):
    """Generates the clips of `shapes.py` by flow matching. `clip_size` is the size that it was trained at."""

    def __init__(
        self,
        transformer: WanTransformer3DModel,
        scheduler: FlowMatchEulerDiscreteScheduler,
        clip_size: tuple[int, int, int] = (16, 64, 64),
    ) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)
        self.register_to_config(clip_size=tuple(clip_size))

    @classmethod
    def around(cls, transformer: WanTransformer3DModel, size: ClipSize) -> Self:
        """Return the pipeline of a transformer that is trained on clips of this size."""
        check_size(size)
        return cls(transformer, FlowMatchEulerDiscreteScheduler(TRAIN_TIMESTEPS, shift=noise_shift(size)), size)

    @classmethod
    def load(cls, folder: str | Path = DEMO_MODEL) -> Self:
        """Loads the shipped model, or a folder that `save` wrote."""
        if not is_demo_folder(folder := Path(folder)):
            raise ValueError(f"{folder} is not a folder written by train.py: it has no {CLIP_FILE}")
        # `from_pretrained` would need accelerate. `apply` finds the weights of any variant in the folder.
        transformer = WanTransformer3DModel.from_config(WanTransformer3DModel.load_config(folder))
        weights = load_file(folder / WEIGHTS_FILE)
        transformer.load_state_dict({name: x for name, x in weights.items() if ".variants." not in name})
        note_origin(transformer, str(folder.resolve()))
        return cls.around(transformer.eval(), ClipSize(**json.loads((folder / CLIP_FILE).read_text())))

    def save(self, folder: Path) -> None:
        """Write the model as three flat files, with the weights in 16 bits."""
        folder.mkdir(parents=True, exist_ok=True)
        weights = {name: value.half().cpu().contiguous() for name, value in self.transformer.state_dict().items()}
        save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})
        self.transformer.save_config(folder)
        (folder / CLIP_FILE).write_text(json.dumps(self.size._asdict()) + "\n")

    @property
    def size(self) -> ClipSize:
        return ClipSize(*self.config.clip_size)

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | list[str],
        height: int | None = None,
        width: int | None = None,
        num_frames: int | None = None,
        num_inference_steps: int = DEFAULT_STEPS,
        generator: torch.Generator | None = None,
    ) -> WanPipelineOutput:
        """Return `.frames`, a float array `[prompts, T, H, W, 3]` in 0..1."""
        asked = (num_frames, height, width)
        size = ClipSize(*(own if given is None else given for given, own in zip(asked, self.size, strict=True)))
        check_size(size)
        prompts = [prompt] if isinstance(prompt, str) else prompt
        labels = torch.tensor([parse_prompt(text) for text in prompts], device=self.device)

        levels = np.linspace(1, 0, num_inference_steps, endpoint=False)
        self.scheduler.set_timesteps(sigmas=levels.tolist(), device=self.device)
        clips = randn_tensor((len(prompts), 3, *size), generator, self.device, torch.float32)
        for timestep in self.progress_bar(self.scheduler.timesteps):
            sigma = timestep / TRAIN_TIMESTEPS
            clean = predict_clean(self.transformer, clips, sigma.expand(len(prompts)), labels).clamp(-1, 1)
            clips = self.scheduler.step((clips - clean) / sigma, timestep, clips).prev_sample
        return WanPipelineOutput(frames=(clips / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 4, 1).cpu().numpy())
