"""A config in one of ComfyUI's models: two wrappers that follow the sampler, and the attention override."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vidattn.backends import readiness
from vidattn.comfyui.calls import AttentionCall, Declined
from vidattn.comfyui.forward import ComfyForward, Position, Sampling, Shared
from vidattn.comfyui.grids import find_grid, part_of
from vidattn.comfyui.layers import check_model, numbered_layers
from vidattn.comfyui.steps import Sigmas
from vidattn.comfyui.surroundings import SPARSE_NODE, name_of, outside_allocation_graph, replacements
from vidattn.config.types import FIRST_STEP, Config, Rule
from vidattn.core.context import Context, in_context
from vidattn.core.grid import Grid
from vidattn.core.latents import Latents
from vidattn.core.runs import Run
from vidattn.ops.attention import Inputs
from vidattn.recording import noted_sdpa, sees_calls
from vidattn.recording.state import at_site
from vidattn.schedule import AttentionSchedule, attend
from vidattn.variants.dense import Dense, is_sdpa
from vidattn.variants.nabla import Nabla
from vidattn.variants.radial import Radial
from vidattn.variants.tile import Tile

# Keys of `transformer_options`: ComfyUI's, then ours.
OVERRIDE = "optimized_attention_override"
RUN, FORWARD = "vidattn_run", "vidattn_forward"

_LOG = logging.getLogger("vidattn")


class Patch(Shared):
    """Runs a config in place of a model's self-attention. Building it changes nothing."""

    def __init__(self, patcher: Any, config: Config) -> None:
        self.config = config
        self.schedules: dict[tuple[int | None, bool, bool], AttentionSchedule] = {}
        self.warned: set[str] = set()
        check_model(model := patcher.get_model_object("diffusion_model"))
        if layers := numbered_layers(model):
            self._schedule(len(layers), has_step=True)  # It refuses a layer that the model lacks.

    def applied_to(self, patcher: Any) -> Any:
        """Puts the patch into a `ModelPatcher`, in place of any that an earlier node of ours put there."""
        for kind, wrapper in (("outer_sample", self.sample), ("apply_model", self.apply_model)):
            patcher.remove_wrappers_with_key(kind, "vidattn")
            patcher.add_wrapper_with_key(kind, "vidattn", wrapper)
        return patcher

    def sample(
        self, executor: Any, noise: Any, latent_image: Any, sampler: Any, sigmas: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps a run of a sampler. Its sigmas are not yet copied to the GPU, and its options are its own."""
        patcher, options = executor.class_obj.model_patcher, executor.class_obj.model_options["transformer_options"]
        if not self.config.is_stock():
            self._has_kernels(torch.device(getattr(patcher, "load_device", "cpu")))  # It warns before the first step.
        whole = Sigmas(sigmas, patcher.get_model_object("model_sampling").percent_to_sigma)
        options[RUN] = sampling = Sampling(whole, Run())
        try:
            out = executor(noise, latent_image, sampler, sigmas, *args, **kwargs)
            stock = name_of(options[OVERRIDE]) if options.get(OVERRIDE) else "ComfyUI"
            _LOG.info("vidattn %s.", sampling.summary.line(stock[0].upper() + stock[1:]))
            return out
        finally:
            sampling.run = None
            options.pop(RUN, None)  # The guider, and so its options, may live on in ComfyUI's cache.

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
        """Wraps a forward of the model, at the sigma `t`. Only here is the override set, so no node can replace it."""
        options = dict(transformer_options or {})
        model = executor.class_obj.diffusion_model
        model = getattr(model, "_orig_mod", model)  # ComfyUI's compile node may have wrapped it.
        sampling = options.get(RUN) or Sampling(None, None)
        step = None if sampling.sigmas is None else sampling.sigmas.step(float(t.max()))
        if sampling.run is not None and "context_window" in options:
            sampling.run.orders = None  # Each window holds other frames, and may move from step to step.
        context = Context(sampling.run, step, Latents(x, t))
        text_tokens = c_crossattn.shape[1] if isinstance(c_crossattn, Tensor) else None
        other = options[FORWARD].other if FORWARD in options else options.get(OVERRIDE)
        forward = ComfyForward(sampling, context, model, x.shape, conds, text_tokens, other)
        options |= {FORWARD: forward, OVERRIDE: self.override}
        try:
            with forward.watching():
                out = executor(x, t, c_concat, c_crossattn, control, options, **conds)
        except BaseException:
            context.close(failed=True)
            raise
        context.close()
        self._warn_of_lost_calls(forward, options)
        return out

    @torch.compiler.disable
    def override(self, func: Callable[..., Tensor], q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Answers one attention call, or passes it on unchanged to what would have answered it without vidattn."""
        options = kwargs["transformer_options"]
        forward: ComfyForward = options[FORWARD]
        stock = forward.stock(func)

        def pass_on(cause: str) -> Tensor:
            forward.sampling.summary.leave(cause, q, k)
            return stock(q, k, *args, **kwargs)

        try:
            if (position := forward.claim(q.shape[-2], k.shape[-2], options)) is None:
                return stock(q, k, *args, **kwargs)
            return self._serve(forward, position, AttentionCall(q, k, *args, **kwargs), options, pass_on)
        except Declined as calls:
            self._warn(f"vidattn leaves to ComfyUI the {calls}.")
        return pass_on("that vidattn cannot take")

    def _serve(
        self,
        forward: ComfyForward,
        position: Position,
        call: AttentionCall,
        options: Mapping[str, Any],
        pass_on: Callable[[str], Tensor],
    ) -> Tensor:
        """Runs the variant that the config asks for in a self-attention call, or raises `Declined`."""
        step = forward.context.step
        layer: Any = self._schedule(position.layers, step is not None, call.allows_eight_bits)[position.layer]
        site = layer.site(position.layer if position.layers else None, step or FIRST_STEP)
        with at_site(site._replace(step=step and step.number)) if sees_calls() else contextlib.nullcontext():
            with outside_allocation_graph():
                variant = layer.choose(step or FIRST_STEP, size=(call.q.shape[1], call.k.shape[1])).otherwise
                if is_sdpa(variant, call.q, call.k, call.v):
                    cause = f"that the config leaves dense ({call.q.shape[1]:,} tokens)"
                elif type(variant).__module__.startswith("vidattn.") and not self._has_kernels(call.q.device):
                    cause = "for which the kernels cannot run here"
                elif (grids := _grids(forward, variant, position, call, options)) is None:
                    cause = "with no video among their queries"
                elif _prefers_stock(variant, call, grids):
                    cause = "that were timed to be faster dense on this GPU"
                else:
                    return _attend(forward, variant, call, grids)
            out = pass_on(cause)
            if type(variant) is Dense:
                noted_sdpa(out.transpose(1, 2) if call.heads_first else out)
            return out

    def _has_kernels(self, device: torch.device) -> bool:
        """Tells whether the kernels can run on a device, and warns with the remedy if not."""
        try:
            readiness.check(device)
        except readiness.KernelsUnavailable as fault:
            self._warn(f"{fault} ComfyUI's own attention runs instead.")
            return False
        return True

    def _schedule(self, layers: int | None, has_step: bool, eight_bits: bool = True) -> AttentionSchedule:
        """Returns the variants for so many layers. Rules by layer or by step are left out if that is unknown."""
        if (key := (layers, has_step, eight_bits)) not in self.schedules:
            config = self.config
            if layers is None:
                config = self._without(config, "layers", "ComfyUI does not number this model's blocks")
            why = "the model was not called by ComfyUI's sampler"
            if not has_step and config.place_of("steps") is not None and config.is_safe_as_first_step():
                self._warn(f"vidattn runs every step as the first, as {why}.")
            elif not has_step:
                config = self._without(config, "steps", why)
            if not eight_bits:
                config = replace(config, rules=tuple(map(_in_own_precision, config.rules)))
            self.schedules[key] = AttentionSchedule(config, layers or 1)
        return self.schedules[key]

    def _without(self, config: Config, selector: str, why: str) -> Config:
        """Leaves out the rules that use a selector, and says so."""
        if config.place_of(selector) is not None:
            self._warn(f"vidattn leaves out the rules with `{selector}`, as {why}.")
        return config.without(selector)

    def _warn_of_lost_calls(self, forward: ComfyForward, options: Mapping[str, Any]) -> None:
        """Warns, after a forward, if its self-attention or some of it does not come to the override."""
        others = replacements(forward.model, options)
        if SPARSE_NODE in (*others, name_of(forward.other)):
            self._warn(f"vidattn shares this model with {SPARSE_NODE}, which takes some calls. Use only one of them.")
        elif not forward.sampling.summary.calls():
            cause = f"{type(forward.model).__name__} gives no node access to it in this version of ComfyUI"
            if others:
                cause = f"The model's layers are replaced by {' and '.join(others)}: remove that node, or this one"
            self._warn(f"vidattn has no effect, as no self-attention reached it. {cause}.")

    def _warn(self, message: str) -> None:
        """Logs a warning, unless this patch has already."""
        if message not in self.warned:
            self.warned.add(message)
            _LOG.warning(message)


def _attend(forward: ComfyForward, variant: Any, call: AttentionCall, grids: dict[str, Grid]) -> Tensor:
    key_mask, summary = forward.key_mask(call), forward.sampling.summary
    with in_context(forward.context), summary.running(variant, variant._type_name(), call.q, call.k):
        out = attend(variant, call.q, call.k, call.v, None, **grids, key_mask=key_mask, scale=call.scale)
    return call.result(out)


def _grids(
    forward: ComfyForward, variant: nn.Module, position: Position, call: AttentionCall, options: Mapping[str, Any]
) -> dict[str, Grid] | None:
    """Returns the grids among a variant's keywords, or None if it would skip nothing, as no query is video."""
    if not variant._uses_grids:
        return {}
    queries, keys = call.q.shape[1], call.k.shape[1]
    if (video := find_grid(forward.model, forward.latent, forward.conds, options, keys)) is None:
        raise Declined(f"calls of {type(forward.model).__name__}, as it cannot tell their video from other tokens")
    if queries == keys:
        return {"grid": video}
    if (part := part_of(video, position.first_query, queries)) is None:
        return None
    if part.tokens < video.tokens and isinstance(variant, Nabla | Radial | Tile):
        raise Declined(f"calls with a part of the video's queries, as {variant._type_name()} goes by their places")
    return {"grid": part, "key_grid": video}


def _prefers_stock(variant: Any, call: AttentionCall, grids: dict[str, Grid]) -> bool:
    grid = grids.get("grid")
    return variant._prefers_stock(Inputs(call.q, call.k, call.v, None), (grid, grids.get("key_grid", grid)))


def _in_own_precision(rule: Rule) -> Rule:
    return replace(rule, attention={key: value for key, value in rule.attention.items() if key != "precision"})
