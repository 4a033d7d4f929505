"""The host in LightX2V, for Wan. It stands in front of each layer's own back end, after Ulysses' exchange."""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vidattn.config.types import Config
from vidattn.core.grid import Grid
from vidattn.core.latents import Latents
from vidattn.core.runs import Run, Step
from vidattn.serving.engine import Engine
from vidattn.serving.host import (
    LOG,
    Declined,
    Host,
    Model,
    Video,
    current_forward,
    end_forward,
    leave,
    noting_hidden_states,
)
from vidattn.serving.plugins import stopping_the_server

ENGINE = Engine("LightX2V", "its commit f8aee98", "lightx2v")

_WAN = "models.networks.wan.model"
_MODELS = "WanModel", "WanDistillModel"  # Their subclasses have other tokens, or a KV cache.
_DENSE_BACKEND = re.compile(r"(?!spas_).*(flash_attn|sage_attn|aiter_attn|sdpa)")
_CACHES = "NoCaching", "Tea", "Mag"  # The others do not number the blocks.
_RUN = "vidattn_run"  # The key of a request's state among its inputs.


def install(config: Config) -> None:
    """Arranges for the engine's Wan to be hooked. The engine calls its plug-ins before its models can be imported."""
    package = importlib.util.find_spec(ENGINE.package)
    folders = package and package.submodule_search_locations
    if not any(Path(folder, *_WAN.split(".")).with_suffix(".py").is_file() for folder in folders or ()):
        raise ENGINE.unknown(f"it has no module {ENGINE.package}.{_WAN}")
    if not LOG.hasHandlers():  # The engine logs through loguru.
        LOG.addHandler(logging.StreamHandler())
    sys.meta_path.insert(0, _AfterImport(f"{ENGINE.package}.{_WAN}", functools.partial(_hook, config)))


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function with a module, once that has been imported."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self.name, self.then = name, then

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name != self.name:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            with stopping_the_server():
                self.then(module)

        spec.loader.exec_module = exec_module
        return spec


def _hook(config: Config, module: ModuleType) -> None:
    # With the colon, the lookup does not go through the module's packages, which are still being imported.
    ENGINE.find(f"{_WAN}:WanModel.infer", ["inputs"])
    ENGINE.find(f"{_WAN}:WanModel._infer_cond_uncond", ["inputs"])
    ENGINE.find(f"{_WAN}:WanTransformerInfer.infer_self_attn", ["phase", "grid_sizes"])
    base, wan = ENGINE.find(f"{_WAN}:BaseTransformerModel"), module.WanModel

    def name_if_unknown(model: Any) -> None:
        if type(model).__name__ not in _MODELS:
            leave(type(model).__name__, ENGINE.name, "it does not know that model")

    def attach_if_known(model: Any) -> None:
        if type(model).__name__ in _MODELS:
            try:
                _attach(config, model)
            except Declined as why:
                leave(type(model).__name__, ENGINE.name, why)

    base.__init__, wan.__init__ = _then(base.__init__, name_if_unknown), _then(wan.__init__, attach_if_known)
    wan.infer, wan._infer_cond_uncond = _as_step(wan.infer), _as_forward(wan._infer_cond_uncond)


def _then(constructor: Callable[..., None], action: Callable[[Any], None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        action(self)

    return wrapper


def _check(settings: Mapping[str, Any]) -> None:
    """Declines the settings under which the calls are not whole, dense and numbered."""
    if not _DENSE_BACKEND.match(backend := settings["self_attn_1_type"]):
        raise Declined(f"self_attn_1_type is {backend}, and not a dense back end")
    if settings["seq_parallel"] and (method := settings["parallel"].get("seq_p_attn_type", "ulysses")) != "ulysses":
        raise Declined(f"seq_p_attn_type is {method}, under which no rank sees all the keys. Use ulysses")
    if settings["feature_caching"] not in _CACHES:
        raise Declined(f"feature_caching is {settings['feature_caching']}, which does not tell the layer")


def _attach(config: Config, model: Any) -> None:
    _check(settings := model.config)
    dim, heads = settings["dim"], settings["num_heads"]
    described = Model(
        type(model).__name__,
        "transformer_2" if "low_noise" in model.model_type else "transformer",
        settings["num_layers"],
        dim,
        heads,
        dim // heads,
        gives_hidden_states=not (settings["seq_parallel"] or settings.get("tensor_parallel")),
        splits_branches=bool(settings["cfg_parallel"]),
    )
    device = torch.device(ENGINE._replace(package="lightx2v_platform").find("base.global_var.AI_DEVICE"))
    host = Host(config, ENGINE.name, described, device)
    if not (layers := list(_self_attentions(model.transformer_weights))):
        raise ENGINE.unknown("its Wan has no self_attn_1")
    for layer in layers:
        layer.self_attn_1.apply = functools.partial(_attend, layer.self_attn_1.apply)
        if host.takes_hidden_states:
            layer.self_attn_v.apply = noting_hidden_states(layer.self_attn_v.apply)
    model._vidattn = host


def _self_attentions(weights: Any) -> Iterator[Any]:
    """Finds the blocks' self-attention, and that of the buffers into which offloading copies them."""
    if hasattr(weights, "self_attn_1"):
        yield weights
    for child in getattr(weights, "_modules", {}).values():
        yield from _self_attentions(child)


def _as_step(infer: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a step. The run lies among the request's inputs, and so is freed with them."""

    @functools.wraps(infer)
    def wrapper(model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if hasattr(model, "_vidattn") and (model.scheduler.step_index == 0 or _RUN not in inputs):
            inputs[_RUN] = Run()  # The engine may give a later request the same inputs.
        return infer(model, inputs, *args, **kwargs)

    return wrapper


def _as_forward(infer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(infer)
    def wrapper(model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not hasattr(model, "_vidattn"):
            return infer(model, inputs, *args, **kwargs)
        scheduler, failed = model.scheduler, True
        sizes = zip(scheduler.latents.shape[-3:], model.config["patch_size"], strict=True)
        grid = Grid(*(size // patch for size, patch in sizes))
        step, latents = Step(scheduler.step_index, scheduler.infer_steps), Latents(scheduler.latents[None])
        model._vidattn.begin(inputs.get(_RUN), step, latents, Video(grid, grid.tokens))
        try:
            out, failed = infer(model, inputs, *args, **kwargs), False
            return out
        finally:
            end_forward(failed)

    return wrapper


@torch.compiler.disable
def _attend(own: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Answers a call of a back end: from `[S, H, D]` to `[S, H * D]`."""
    if (forward := current_forward()) is None:
        return own(q=q, k=k, v=v, **options)
    layer, grid = options.get("block_idx"), forward.video.grid
    if layer is None or options.get("grid_sizes") != grid[:3] or q.ndim != 3 or not len(q) == len(k) >= grid.tokens:
        forward.host.leave("some calls", "they do not tell their layer, or do not hold the video")
        return own(q=q, k=k, v=v, **options)
    if forward.variant(layer, grid.tokens) is None:
        return own(q=q, k=k, v=v, **options)

    def stock(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        lengths = {"max_seqlen_q": grid.tokens, "max_seqlen_kv": grid.tokens}
        return own(q=q[0], k=k[0], v=v[0], **options | lengths).reshape(q.shape)

    return forward.attend(layer, q[None], k[None], v[None], grid.tokens, None, stock)[0].flatten(1)
