"""Hooks the engine: where it loads a transformer, runs a request's stage, and attends."""

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from vidattn.config.types import TRANSFORMERS, Config
from vidattn.core.latents import Latents
from vidattn.core.runs import Run, Step
from vidattn.serving.host import Declined, Host, Model, end_forward, leave, noting_hidden_states
from vidattn.serving.sglang import ENGINE, layers
from vidattn.serving.sglang.models import FAMILIES, Family
from vidattn.serving.sglang.ranks import ranks

_ATTENTION = "layers.attention.layer.USPAttention"
_CONTEXT = "managers.forward_context.get_forward_context_or_none"


class _Stage(NamedTuple):
    """A request's pass through one stage of the pipeline."""

    request: Any
    timesteps: Sequence[Any] | None  # if not the request's. Empty if they are unknown.
    run: Run

    def step(self, number: object) -> Step | None:
        timesteps = self.request.timesteps if self.timesteps is None else self.timesteps
        total = 0 if timesteps is None else len(timesteps)
        return Step(number, total) if isinstance(number, int) and 0 <= number < total else None


class _Current(threading.local):
    stage: _Stage | None = None


_CURRENT = _Current()


def install(config: Config) -> None:
    """Registers the hooks. The engine only logs one that it cannot apply, so each is looked up first."""
    hooks: list[tuple[str, list[str], Callable[..., Any]]] = [
        ("loader.component_loaders.component_loader.ComponentLoader.load", ["component_name"], _loader(config)),
        ("pipelines_core.stages.base.PipelineStage.__call__", ["batch", "server_args"], _run_stage),
        (f"{_ATTENTION}.forward", ["q", "k", "v", "attn_mask", "attn_mask_meta", "seq_lens"], layers.attend),
        (f"{_ATTENTION}.forward_qk_filled", ["q"], layers.skip_shortcut),
        ("server_args.server_args.ServerArgs._breakable_cuda_graph_default", [], lambda *arguments: False),
    ]
    register = ENGINE.find("platforms.plugins.plugin_hook")
    around = ENGINE.find("platforms.plugins.HookType.AROUND")
    ENGINE.find(_CONTEXT)
    ranks()
    for target, parameters, hook in hooks:
        ENGINE.find(target, parameters)
        register(f"{ENGINE.package}.{target}", around)(hook)


def _run_stage(own: Callable[..., Any], stage: Any, batch: Any, server_args: Any) -> Any:
    """Gives a request a run of its own, which ends with the stage, also if that fails or is cancelled."""
    if type(stage).__name__ == "DiffusersExecutionStage":
        leave("the model", ENGINE.name, "it runs on the engine's diffusers back end")
    outer, _CURRENT.stage = _CURRENT.stage, _Stage(batch, _timesteps(stage, server_args), Run())
    try:
        return own(stage, batch, server_args)
    finally:
        _CURRENT.stage = outer
        end_forward(failed=True)  # PyTorch calls no hook after a `BaseException`.


def _timesteps(stage: Any, server_args: Any) -> Sequence[Any] | None:
    if server_args.comfyui_mode:  # ComfyUI runs the loop, and sends each forward as a request with one timestep.
        return ()
    return server_args.pipeline_config.dmd_denoising_steps if type(stage).__name__ == "DmdDenoisingStage" else None


def _loader(config: Config) -> Callable[..., Any]:
    def load(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(own).bind(*args, **kwargs).arguments
        loaded = own(*args, **kwargs)
        if given["component_name"] in (*TRANSFORMERS, "video_dit"):
            attach(config, loaded[0], given["component_name"], given["server_args"])
        return loaded

    return load


def attach(config: Config, model: nn.Module, component: str, server_args: Any) -> None:
    """Makes a transformer run the config, or says why it cannot."""
    name = type(model).__name__.removeprefix("FSDP")
    try:
        if name not in FAMILIES or not type(model).__module__.startswith((ENGINE.package, "torch.")):
            raise Declined("it does not know that model")
        _attach(config, model, name, component, server_args)
    except Declined as why:
        leave(name, ENGINE.name, why)
    except AttributeError as error:
        raise ENGINE.unknown(f"its {name} has changed ({error})") from error


def _attach(config: Config, model: Any, name: str, component: str, server_args: Any) -> None:
    family, heads, shares = FAMILIES[name], model.num_attention_heads, ranks().sequence() * ranks().tensor()
    blocks = [block for attribute in family.blocks for block in getattr(model, attribute)]
    # Under pipeline parallelism, another rank's blocks are empty.
    own = {n: operator.attrgetter(family.attention)(x) for n, x in enumerate(blocks) if any(True for _ in x.children())}
    if not family.is_packed and any(type(layer) is not ENGINE.find(_ATTENTION) for layer in own.values()):
        raise Declined("it was built for a sparse back end of the engine's")
    if ranks().ring() > 1:
        raise Declined("no rank of a ring sees all the keys. Use --ulysses-degree in place of --ring-degree")
    if heads % shares:
        raise Declined(f"its {heads} heads do not divide among {shares} ranks")
    if server_args.enable_breakable_cuda_graph:
        raise ValueError("vidattn cannot run with --enable-breakable-cuda-graph, whose replays hide the step from it.")

    first = next(iter(own.values()))
    described = Model(
        name,
        family.transformer(component, server_args),
        len(blocks),
        model.hidden_size,
        heads,
        first.head_dim if family.is_packed else first.head_size,
        gives_hidden_states=family.projection is not None and shares == 1,
        splits_branches=ranks().guidance() > 1,
    )
    host = Host(config, ENGINE.name, described, ranks().device())
    if family.is_packed:
        layers.hook_packed_attention()
    for number, layer in own.items():
        setattr(layer, layers.NUMBER, number)
        if host.takes_hidden_states and (method := family.projection):
            setattr(blocks[number], method, noting_hidden_states(getattr(blocks[number], method)))
    names = list(inspect.signature(model.forward).parameters)
    begin = functools.partial(_begin, host, family, names, ENGINE.find(_CONTEXT))
    model.register_forward_pre_hook(begin, with_kwargs=True)
    model.register_forward_hook(_end, always_call=True)


@torch.compiler.disable
def _begin(
    host: Host, family: Family, names: list[str], get_context: Callable[[], Any], model: Any, args: Any, kwargs: Any
) -> None:
    arguments, stage, context = dict(zip(names, args, strict=False)) | kwargs, _CURRENT.stage, get_context()
    step = None if stage is None or context is None else stage.step(context.current_timestep)
    latents = Latents(arguments[family.latents], arguments.get("timestep"))
    try:
        host.begin(
            stage and stage.run, step, latents, family.video(model, arguments, context and context.forward_batch)
        )
    except Declined as why:
        host.leave("some forwards", why)


@torch.compiler.disable
def _end(model: Any, args: Any, output: Any) -> None:
    end_forward(failed=output is None)
