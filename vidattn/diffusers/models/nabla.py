"""Runs Kandinsky 5's own sparse attention, which its pipelines ask for with `sparse_params`, on the variant `nabla`.

The model never sees that argument, so it leaves its tokens in their order and calls plain SDPA.
"""

import functools
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vidattn.core.grid import Grid
from vidattn.schedule import Choice
from vidattn.variants.dense import Dense
from vidattn.variants.nabla import Nabla
from vidattn.variants.registry import name_of

ARGUMENT = "sparse_params"
_SIDE = 8  # of the model's tiles, in tokens
_WINDOW_KEYS = "wT", "wH", "wW"

_nabla = functools.lru_cache(maxsize=64)(Nabla)


def is_on(model: Any) -> bool:
    """Tells whether a model's pipelines ask it for NABLA, as they do if it was trained with that."""
    return model.config.get("attention_type") == "nabla"


def _own_attention(params: Mapping[str, Any], grid: Grid) -> Nabla:
    """Returns the variant that computes what the model would under `params`, or refuses them."""
    if missing := [key for key in ("to_fractal", "P", "sta_mask", *_WINDOW_KEYS) if params.get(key) is None]:
        raise ValueError(f"{ARGUMENT} lacks {', '.join(missing)}. The pipeline's get_sparse_params makes them all.")
    if not params["to_fractal"] or grid.height % _SIDE or grid.width % _SIDE:
        raise ValueError(
            f"{ARGUMENT} needs to_fractal, and frames of whole {_SIDE}x{_SIDE} tiles, got to_fractal "
            f"{params['to_fractal']} and frames of {grid.height}x{grid.width} tokens"
        )
    own = _nabla(float(params["P"]), tuple(params[key] for key in _WINDOW_KEYS))
    if not _is_window(params["sta_mask"], (grid.frames, grid.height // _SIDE, grid.width // _SIDE), own.window):
        raise ValueError(f"the sta_mask in {ARGUMENT} must be the window of its wT, wH and wW over this video's tiles")
    return own


def _is_window(mask: Tensor, tiles: tuple[int, ...], window: tuple[int, ...]) -> bool:
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():  # A capture follows a run on like inputs.
        return True
    near = torch.ones((1, 1), dtype=torch.bool, device=mask.device)
    for count, size in zip(tiles, window, strict=True):
        places = torch.arange(count, device=mask.device)
        near = torch.kron(near, (places[:, None] - places).abs() <= size // 2)
    return mask.shape[-2:] == near.shape and bool((mask == near).all())


def on_own_attention(choices: Sequence[Choice], params: Mapping[str, Any], grid: Grid) -> tuple[Choice, ...]:
    """Returns the choices with the model's attention for `dense`, and its settings for the keys that `nabla` lacks."""
    own = _own_attention(params, grid)

    def replaced(variant: nn.Module) -> nn.Module:
        if type(variant) is Dense:
            return _nabla(own.cdf_threshold, own.window, precision=variant.precision)
        if type(variant) is Nabla:
            threshold, window = (variant if given else own for given in variant.given)
            return _nabla(threshold.cdf_threshold, window.window, variant.chunk, variant.precision)
        return variant

    choices = tuple(choice.mapped(replaced) for choice in choices)
    variants = (choice.variant(grid.tokens, grid.tokens) for choice in choices)
    if others := {name_of(each) for each in variants if not isinstance(each, Nabla)}:
        warnings.warn(
            f"this model was trained with NABLA, and {', '.join(sorted(others))} runs in its place. For the model's "
            'own attention, call vidattn.apply(pipe, {"type": "nabla"}).',
            stacklevel=1,
        )
    return choices


def without_argument(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns a forward's arguments with None for `sparse_params`."""
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    hidden = tuple(None if names[n : n + 1] == [ARGUMENT] else value for n, value in enumerate(args))
    return hidden, {name: None if name == ARGUMENT else value for name, value in kwargs.items()}
