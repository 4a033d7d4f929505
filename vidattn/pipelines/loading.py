"""Loads a pipeline for a command line, and refuses beforehand what would fail only after a download."""

import difflib
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import AutoencoderKLWan, DiffusionPipeline
from diffusers.utils import DummyObject, is_accelerate_available, is_cosmos_guardrail_available

from vidattn.config.tensor_files import read_file
from vidattn.demo.pipeline import DEMO_MODEL, DemoPipeline, is_demo_folder
from vidattn.diffusers.models.families import REFUSED
from vidattn.pipelines.loras import find_loras, load_loras

# The pipelines' keywords that have a flag of their own.
FLAGS = {
    "prompt": "prompt",
    "height": "height",
    "width": "width",
    "num_frames": "frames",
    "num_inference_steps": "steps",
}


def default_device() -> str:
    """Returns `cuda` if there is a GPU, and `cpu` otherwise."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def demo_folder(model: str) -> Path | None:
    """Returns the folder of the demo model that `model` names: the word `demo`, or a folder that was trained."""
    if is_demo_folder(model):
        return Path(model)
    return DEMO_MODEL if model == "demo" and not Path(model, DiffusionPipeline.config_name).is_file() else None


def _model_index(model: str) -> dict[str, Any]:
    """Reads the file that names a pipeline's class and components. It fetches nothing else."""
    folder = Path(model)
    could_be_hub_name = len(folder.parts) == 2 and not folder.parent.exists() and model[0] not in ".~"
    if not folder.is_dir() and not could_be_hub_name:
        raise ValueError(f"--model {model} is neither a folder nor a hub name of the form owner/model, nor demo")
    if folder.is_dir() and not (folder / DiffusionPipeline.config_name).is_file():
        if (folder / "modular_model_index.json").is_file():
            raise ValueError(f"--model {model} is a modular pipeline: load it from Python, and call vidattn.apply")
        raise ValueError(f"--model {model} is not a diffusers pipeline: it has no {DiffusionPipeline.config_name}")
    return DiffusionPipeline.load_config(model)


def pipeline_class(model: str) -> type[DiffusionPipeline]:
    """Returns the class that `load_pipeline` would load, without reading any weights."""
    if demo_folder(model):
        return DemoPipeline
    index = _model_index(model)
    name = str(index.get("_class_name"))
    found: Any = getattr(diffusers, name, None)
    if isinstance(found, DummyObject):
        found()  # It raises an ImportError that names the missing package.
    if not (isinstance(found, type) and issubclass(found, DiffusionPipeline)):
        raise ValueError(
            f"--model {model} is a {name}, which is not a DiffusionPipeline of diffusers {diffusers.__version__}: "
            "load it from Python, and call vidattn.apply"
        )
    if (transformer := index.get("transformer", [None])[-1]) in REFUSED:
        raise ValueError(f"{transformer} is not supported: {REFUSED[transformer]}.")
    guarded = name.startswith("Cosmos") and index.get("enable_safety_checker", True)
    if guarded and not Path(model).is_dir() and not is_cosmos_guardrail_available():
        raise ImportError(f"{name} needs NVIDIA's safety checker: pip install cosmos_guardrail")
    return found


def check_offload() -> None:
    """Refuses offloading on a machine with no GPU."""
    if default_device() == "cpu":
        raise ValueError("--offload needs a GPU")


def enable_offload(pipe: DiffusionPipeline) -> None:
    """Keeps each component on this process's GPU only while it runs. By default, all ranks would use GPU 0."""
    pipe.enable_model_cpu_offload(gpu_id=torch.cuda.current_device())


def load_pipeline(
    model: str, offload: bool = False, loras: Sequence[str] = (), loras_2: Sequence[str] = ()
) -> DiffusionPipeline:
    """Loads a pipeline onto the GPU in bf16, with its VAE tiled. On a CPU, and for the demo model, it is in fp32.

    Args:
        model: a hub name, a folder, or `demo`.
        offload: keep each component on the GPU only while it runs.
        loras: each a file, or `owner/name/file.safetensors` on the hub, perhaps followed by `:STRENGTH`.
        loras_2: the same, for Wan 2.2's second transformer.
    """
    pipeline, demo = pipeline_class(model), demo_folder(model)
    if offload and demo:
        raise ValueError("--offload needs a --model other than the demo's")
    if offload:
        check_offload()
    index = {} if demo else _model_index(model)
    found = find_loras(pipeline, loras, loras_2, has_second=index.get("transformer_2", [None])[-1] is not None)
    pipe = DemoPipeline.load(demo) if demo else _from_pretrained(model, index)
    load_loras(pipe, found)
    if offload:
        enable_offload(pipe)
        return pipe
    return pipe.to(default_device())


def _from_pretrained(model: str, index: Mapping[str, Any]) -> DiffusionPipeline:
    dtypes = {"default": torch.bfloat16 if default_device() == "cuda" else torch.float32}
    # Wan's VAE loses visible quality in 16 bits. It decodes a few frames at a time, and so needs no tiles.
    wan_vae = AutoencoderKLWan.__name__ in index.get("vae", ())
    if wan_vae:
        dtypes["vae"] = torch.float32
    try:
        pipe = DiffusionPipeline.from_pretrained(model, dtype=dtypes)
    except ValueError as error:
        if is_accelerate_available():
            raise
        raise ImportError(f"{error} Most pipelines need accelerate, which vidattn's extra `examples` has.") from error
    set_tiling(pipe, not wan_vae)
    return pipe


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """Reads a safetensors file, or one that `torch.save` wrote, without running any code in it."""
    return {name: read() for name, read in read_file(path).items()}


def set_tiling(pipe: DiffusionPipeline, tiled: bool) -> None:
    """Makes the VAE work in tiles or on whole frames, if the pipeline has one that can do both."""
    vae: Any = getattr(pipe, "vae", None)
    if not hasattr(vae, "use_tiling"):
        return
    if tiled:
        vae.enable_tiling()
    else:
        vae.disable_tiling()


def call_parameters(pipe: DiffusionPipeline | type[DiffusionPipeline]) -> dict[str, inspect.Parameter]:
    """Returns the named parameters of the call of a pipeline, or of its class."""
    _, *parameters = inspect.signature(_class_of(pipe).__call__).parameters.values()
    return {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def check_keyword(pipe: DiffusionPipeline | type[DiffusionPipeline], name: str) -> None:
    """Refuses a keyword that the pipeline lacks, and names the nearest that it has."""
    if name not in (accepted := call_parameters(pipe)):
        nearest = difflib.get_close_matches(name, accepted, 1)
        hint = f"Did you mean --arg {nearest[0]}=VALUE?" if nearest else f"It takes {', '.join(accepted)}."
        raise ValueError(f"{_class_of(pipe).__name__} does not take {name}. {hint}")


def call_arguments(
    pipe: DiffusionPipeline | type[DiffusionPipeline], flags: Mapping[str, Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the pipeline's keywords for the flags that were given, and the other `keywords`."""
    given = {name: flags[flag] for name, flag in FLAGS.items() if flags[flag] is not None}
    for name, value in keywords.items():
        if name in given:
            raise ValueError(f"give --{FLAGS[name]} or --arg {name}, not both")
        given[name] = value
    for name in given:
        check_keyword(pipe, name)
    for name, parameter in call_parameters(pipe).items():
        if parameter.default is parameter.empty and name not in given:
            raise ValueError(f"{_class_of(pipe).__name__} needs {name}: pass --arg {name}=VALUE")
    return given


def with_output_type(
    pipe: DiffusionPipeline | type[DiffusionPipeline], call: Mapping[str, Any], kind: str
) -> dict[str, Any]:
    """Returns a call that asks for `np` or `latent`, if the pipeline can be asked."""
    return {**call, "output_type": kind} if "output_type" in call_parameters(pipe) else dict(call)


def _class_of(pipe: DiffusionPipeline | type[DiffusionPipeline]) -> type[DiffusionPipeline]:
    return pipe if isinstance(pipe, type) else type(pipe)
