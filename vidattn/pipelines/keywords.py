"""Turns each `--arg NAME=VALUE` into a keyword of a pipeline's call, by the annotation of that parameter."""

import argparse
import collections.abc
import contextlib
import dataclasses
import inspect
import json
import pickle
import sys
from enum import Enum
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import pydantic
import torch
from diffusers.utils import load_image, load_video
from PIL import Image

from vidattn.demo import DEFAULT_PROMPT, DemoPipeline
from vidattn.demo.shapes import parse_prompt
from vidattn.pipelines import loading
from vidattn.pipelines.clips import RATE_KEYWORDS

# A command sets these itself, and makes one video.
_RESERVED = ("generator", "output_type", "return_dict", "num_videos_per_prompt", "num_images_per_prompt")
# Diffusers annotates these more narrowly than its own examples use them.
_ANNOTATIONS = {"timesteps": list[int] | list[float] | None}
_VIDEO_SUFFIXES = (".avi", ".gif", ".mkv", ".mov", ".mp4", ".webm")
_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a JSON list",
    dict: "a JSON object",
    NoneType: "null",
    Image.Image: "an image file",
    torch.Tensor: "a .pt file",
    torch.FloatTensor: "a .pt file",
}
_VALIDATION = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)


class _Mismatch(Exception):
    """A value is not of the type that was tried. It may be of another type in the union."""


def call_keywords(pipeline: type, args: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords of a generation, from all its flags. It needs only the pipeline's class."""
    keywords: dict[str, Any] = {}
    for name, text, is_json in args.arg:
        loading.check_keyword(pipeline, name)
        if name in _RESERVED:
            raise ValueError(f"--arg cannot set {name}: the command sets it, and makes one video from --seed")
        if name in keywords:
            raise ValueError(f"--arg {name} is given twice")
        annotation = _ANNOTATIONS.get(name) or _annotation(pipeline, name)
        try:
            keywords[name] = json.loads(text) if is_json else _convert(text, annotation)
        except json.JSONDecodeError:
            raise ValueError(f"--arg {name}:= must be followed by JSON, not {text!r}") from None
        except _Mismatch:
            raise ValueError(f"--arg {name} must be {_describe(annotation)}, not {text!r}") from None
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"--arg {name}: cannot read {text!r}: {str(error)[:200]}") from None
        if name in RATE_KEYWORDS and not (isinstance(keywords[name], int | float) and keywords[name] > 0):
            raise ValueError(f"--arg {name} must be above 0, not {text}")
    flags = vars(args)
    if args.prompt is None and not gives_prompt(args.arg):
        if pipeline is not DemoPipeline:
            raise ValueError("this model needs --prompt")
        flags = flags | {"prompt": DEFAULT_PROMPT}
    call = loading.call_arguments(pipeline, flags, keywords)
    if pipeline is DemoPipeline and isinstance(call["prompt"], str):
        parse_prompt(call["prompt"])  # For its refusal.
    return call


def gives_prompt(keywords: collections.abc.Iterable[tuple[str, str, bool]]) -> bool:
    """Tells whether an `--arg` holds the prompt, as text or as embeddings."""
    return any(name == "prompt" or name.startswith("prompt_embeds") for name, _, _ in keywords)


def _annotation(pipeline: type, name: str) -> Any:
    """Returns a parameter's annotation, evaluated. Without one, the type of its default stands in."""
    parameter = loading.call_parameters(pipeline)[name]
    if parameter.annotation is parameter.empty:
        return Any if parameter.default in (None, parameter.empty) else type(parameter.default)
    if not isinstance(parameter.annotation, str):
        return parameter.annotation
    # One at a time, because some of diffusers' annotations cannot be evaluated.
    module = sys.modules[inspect.unwrap(pipeline.__call__).__module__]
    text = parameter.annotation.replace("'PIL.Image.Image'", "PIL.Image.Image")
    try:
        return get_type_hints(SimpleNamespace(__annotations__={name: text}), vars(module))[name]
    except (NameError, TypeError):
        return Any


def _members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _convert(value: Any, annotation: Any) -> Any:
    """Converts a flag's text, or a part of the JSON in it. Where the annotation allows text, text stays as it is."""
    members, readings = _members(annotation), [value]
    if isinstance(value, str):
        if str in members:
            return value
        with contextlib.suppress(ValueError):
            readings.insert(0, None if value == "None" else json.loads(value))
    for reading in readings:
        for member in members:
            with contextlib.suppress(_Mismatch):
                return _as_type(reading, member)
    raise _Mismatch


def _as_type(value: Any, kind: Any) -> Any:
    if kind is Image.Image:
        if _suffix(value) in (*_VIDEO_SUFFIXES, ".pt"):
            raise _Mismatch
        return load_image(value)
    if kind in (torch.Tensor, torch.FloatTensor):
        if _suffix(value) != ".pt":
            raise _Mismatch
        return torch.load(value, map_location=loading.default_device(), weights_only=True)
    if get_origin(kind) in (list, collections.abc.Iterable) and get_args(kind):
        return _as_list(value, get_args(kind)[0])
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _as_dataclass(value, kind)
    if isinstance(value, bool) and kind in (int, float):
        raise _Mismatch
    try:
        return pydantic.TypeAdapter(kind, config=_VALIDATION).validate_python(value)
    except (pydantic.ValidationError, pydantic.PydanticUserError):
        raise _Mismatch from None


def _as_list(value: Any, item: Any) -> list[Any]:
    of_images = Image.Image in _members(item)
    if isinstance(value, list):  # LTX-Video's conditions have gaps in their lists of images and of videos.
        return [None if each is None and of_images else _convert(each, item) for each in value]
    if not of_images:
        raise _Mismatch
    if _suffix(value) not in _VIDEO_SUFFIXES:
        return [_as_type(value, Image.Image)]
    return load_video(value, lambda frames: [frame.convert("RGB") for frame in frames])


def _as_dataclass(value: Any, kind: Any) -> Any:
    fields = {field.name: field.type for field in dataclasses.fields(kind)}
    if not isinstance(value, dict) or value.keys() - fields.keys():
        raise _Mismatch
    try:
        return kind(**{name: _convert(each, fields[name]) for name, each in value.items()})
    except TypeError:  # A field is missing.
        raise _Mismatch from None


def _suffix(value: Any) -> str:
    """Returns the suffix of the file that `value` names."""
    with contextlib.suppress(OSError):  # Text may be too long for a path.
        if isinstance(value, str) and Path(value).is_file():
            return Path(value).suffix.lower()
    raise _Mismatch


def _describe(annotation: Any) -> str:
    words = [_describe_type(member) for member in _members(annotation)]
    ways = list(dict.fromkeys(filter(None, words)))
    return "passed from Python" if ways in ([], ["null"]) else " or ".join(ways)


def _describe_type(kind: Any) -> str | None:
    """Says how to write a value of a type on the command line, if there is a way."""
    if get_origin(kind) in (list, collections.abc.Iterable) and get_args(kind):
        if Image.Image in _members(get_args(kind)[0]):
            return "a video file"
        return f"a JSON list with each item {_describe(get_args(kind)[0])}"
    if get_origin(kind) is Literal:
        return " or ".join(map(str, get_args(kind)))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return " or ".join(str(member.value) for member in kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return f"a JSON object with the keys {', '.join(field.name for field in dataclasses.fields(kind))}"
    return _WORDS.get(get_origin(kind) or kind)
