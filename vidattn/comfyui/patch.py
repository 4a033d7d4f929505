"""A config in one of ComfyUI's models: two wrappers that follow the sampler, and the attention override."""

import contextlib
import functools
import importlib.util
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vidattn.comfyui.calls import AttentionCall, Declined
from vidattn.comfyui.forward import ComfyForward, Sampling, Shared
from vidattn.comfyui.grids import find_grid
from vidattn.comfyui.layers import numbered_layers
from vidattn.comfyui.steps import Sigmas
from vidattn.config import describe
from vidattn.config.types import FIRST_STEP, Config
from vidattn.core.capabilities import MIN_GPU, architecture_of
from vidattn.core.context import Context, in_context
from vidattn.core.grid import Grid
from vidattn.core.latents import Latents
from vidattn.core.precision import runs_in_eight_bits
from vidattn.core.runs import Run
from vidattn.recording import noted_sdpa, sees_calls
from vidattn.recording.state import at_site
from vidattn.schedule import AttentionSchedule, attend
from vidattn.variants.cluster import Cluster
from vidattn.variants.dense import Dense

# Keys of `transformer_options`: ComfyUI's, then ours.
OVERRIDE = "optimized_attention_override"
RUN, FORWARD = "vidattn_run", "vidattn_forward"

_LOG = logging.getLogger("vidattn")


class Patch(Shared):
    """Runs a config in place of a model's self-attention. Building it changes nothing."""

    def __init__(self, patcher: Any, config: Config) -> None:
        self.config = config
        self.earlier = patcher.model_options.get("transformer_options", {}).get(OVERRIDE)
        self.schedules: dict[tuple[int | None, bool], AttentionSchedule] = {}
        self.names: dict[nn.Module, str] = {}  # Each variant as a line of YAML.
        self.said: set[str] = set()
        if layers := numbered_layers(patcher.get_model_object("diffusion_model")):
            self._schedule(len(layers), has_step=True)  # It refuses a layer that the model lacks.

    def applied_to(self, patcher: Any) -> Any:
        """Puts the patch into a `ModelPatcher`, in place of any that an earlier node of ours put there."""
        patcher.model_options.setdefault("transformer_options", {})[OVERRIDE] = self.override
        for kind, wrapper in (("outer_sample", self.sample), ("apply_model", self.apply_model)):
            patcher.remove_wrappers_with_key(kind, "vidattn")
            patcher.add_wrapper_with_key(kind, "vidattn", wrapper)
        return patcher

    def sample(
        self, executor: Any, noise: Any, latent_image: Any, sampler: Any, sigmas: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps a run of a sampler. Its sigmas are not yet copied to the GPU, and its options are its own."""
        guider = executor.class_obj
        whole = Sigmas(sigmas, guider.model_patcher.get_model_object("model_sampling").percent_to_sigma)
        guider.model_options["transformer_options"][RUN] = sampling = Sampling(whole, Run())
        first = whole.step(float(sigmas[0]))
        self._say(f"follows a sampler that starts at step {first.number} of {first.total}, counted from 0")
        try:
            return executor(noise, latent_image, sampler, sigmas, *args, **kwargs)
        finally:
            sampling.run = None  # The guider, and so its options, may live on in ComfyUI's cache.

    def apply_model(
        self,
        executor: Any,
        x: Tensor,
        t: Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: Mapping[str, Any] | None = None,
        **conds: Any,
    ) -> Any:
        """Wraps a forward of the model, at the sigma `t`."""
        options = dict(transformer_options or {})
        model = executor.class_obj.diffusion_model
        model = getattr(model, "_orig_mod", model)  # ComfyUI's compile node may have wrapped it.
        sampling = options.get(RUN) or Sampling(None, None)
        step = None if sampling.sigmas is None else sampling.sigmas.step(float(t.max()))
        if sampling.run is not None and "context_window" in options:
            sampling.run.orders = None  # Each window holds other frames, and may move from step to step.
        context = Context(sampling.run, step, Latents(x, t))
        text_tokens = c_crossattn.shape[1] if isinstance(c_crossattn, Tensor) else None
        options[FORWARD] = forward = ComfyForward(self, sampling, context, model, x.shape, conds, text_tokens)
        with forward.watching():
            out = executor(x, t, c_concat, c_crossattn, control, options, **conds)
        context.close()
        if not sampling.reached:
            remedy = "If another node changes attention, put it before this one. Otherwise, update ComfyUI"
            self._say(f"has no effect, as no self-attention reached it. {remedy}", logging.WARNING)
        return out

    @torch.compiler.disable
    def override(self, func: Callable[..., Tensor], q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Answers one attention call, or passes it on unchanged to the earlier override or to `func`."""
        onward = func if self.earlier is None else functools.partial(self.earlier, func)
        pass_on = functools.partial(onward, q, k, *args, **kwargs)
        options = kwargs["transformer_options"]
        if (forward := options.get(FORWARD)) is None:
            self._say("leaves to ComfyUI the calls outside the model's forward, such as a ControlNet's")
        elif forward.owner is self:
            if (position := forward.claim(q.shape[-2], k.shape[-2], options)) is None:
                self._say("leaves to ComfyUI cross-attention, and all else but the video's self-attention")
                return pass_on()
            try:
                call = AttentionCall(q, k, *args, **kwargs)
                step = forward.context.step
                layer: Any = self._schedule(position.layers, step is not None)[position.layer]
                site = layer.site(position.layer if position.layers else None, step or FIRST_STEP)
                with at_site(site._replace(step=step and step.number)) if sees_calls() else contextlib.nullcontext():
                    variant = layer.choose(step or FIRST_STEP, size=(call.q.shape[1], call.k.shape[1])).otherwise
                    return self._attend(forward, variant, call, options, pass_on)
            except Declined as calls:
                self._say(f"leaves to ComfyUI the {calls}", logging.WARNING)
        return pass_on()

    def _attend(
        self,
        forward: ComfyForward,
        variant: Any,
        call: AttentionCall,
        options: Mapping[str, Any],
        pass_on: Callable[[], Tensor],
    ) -> Tensor:
        """Runs the variant that the config asks for in a self-attention call, or raises `Declined`."""
        tokens, model = call.q.shape[1], type(forward.model).__name__
        name = self.names[variant]
        if type(variant) is Dense and not runs_in_eight_bits(variant.precision, call.q, call.k, call.v):
            self._say(f"runs {name} on {tokens:,} tokens, with ComfyUI's own attention")
            out = pass_on()
            noted_sdpa(out.transpose(1, 2) if call.heads_first else out)
            return out
        if (lack := _kernels_lack(call.q.device)) is not None and type(variant).__module__.startswith("vidattn."):
            raise Declined(f"calls for {name}: the kernels need {lack}")
        grid = find_grid(forward.model, forward.latent, forward.conds, options.get("grid_sizes"), tokens)
        if grid is None and variant._uses_grids and not isinstance(variant, Cluster):
            raise Declined(f"calls for {name}: it needs the video's grid, which is unknown in {model}. Use cluster")
        key_mask = forward.key_mask(call)
        self._say(f"runs {name} on {tokens:,} tokens, {_where(grid)}")
        with in_context(forward.context):
            out = attend(variant, call.q, call.k, call.v, None, grid=grid, key_mask=key_mask, scale=call.scale)
        return call.result(out)

    def _schedule(self, layers: int | None, has_step: bool) -> AttentionSchedule:
        """Returns the variants for so many layers. Rules by layer or by step are left out if that is unknown."""
        if (layers, has_step) not in self.schedules:
            config = self.config
            if layers is None:
                config = self._without(config, "layers", "ComfyUI does not number this model's blocks")
            why = "the model was not called by ComfyUI's sampler"
            if not has_step and config.place_of("steps") is not None and config.is_safe_as_first_step():
                self._say(f"runs every step as the first, as {why}", logging.WARNING)
            elif not has_step:
                config = self._without(config, "steps", why)
            self.schedules[layers, has_step] = schedule = AttentionSchedule(config, layers or 1)
            names = {id(rule): describe.variant(rule) for rule in config.rules}
            for each in schedule:
                for rule, name in zip(each.rules, each.names, strict=True):
                    self.names[getattr(each, name)] = names[id(rule)]
        return self.schedules[layers, has_step]

    def _without(self, config: Config, selector: str, why: str) -> Config:
        """Leaves out the rules that use a selector, and says so."""
        if config.place_of(selector) is not None:
            self._say(f"leaves out the rules with `{selector}`, as {why}", logging.WARNING)
        return config.without(selector)

    def _say(self, message: str, level: int = logging.INFO) -> None:
        """Logs a message, unless this patch has already."""
        if message not in self.said:
            self.said.add(message)
            _LOG.log(level, "vidattn %s.", message)


@functools.cache
def _kernels_lack(device: torch.device) -> str | None:
    """Names what the kernels need to run on a device, if that is missing."""
    if device.type != "cuda":
        return None
    if importlib.util.find_spec("triton") is None:
        return "Triton, which is not installed"
    return MIN_GPU if architecture_of(device) is None else None


def _where(grid: Grid | None) -> str:
    """Says where the video lies among the tokens."""
    if grid is None:
        return "without a grid, so any text among them counts as video"
    return f"with a video of {grid.frames}x{grid.height}x{grid.width} from token {grid.start}"
