"""Toy pipelines as folders, and their arguments as flags, for the tests of the commands and the examples."""

import contextlib
import json
from unittest import mock

import diffusers
import PIL.Image
import tokenizers
import torch
import transformers

from tests.helpers import tiny_models
from tests.helpers.examples import example
from vidattn.pipelines import loading
from vidattn.pipelines.loading import FLAGS


def flags_of(arguments, folder):
    """Spells a pipeline's arguments as a user would, with tensors and images in files."""

    def spelt(name, value):
        if isinstance(value, torch.Tensor):
            torch.save(value, path := folder / f"{name}.pt")
        elif isinstance(value, PIL.Image.Image):
            value.save(path := folder / f"{name}.png")
        elif isinstance(value, list) and isinstance(value[0], PIL.Image.Image) and name == "image":
            return json.dumps([str(spelt(f"{name}{index}", each)) for index, each in enumerate(value)])
        elif isinstance(value, list) and isinstance(value[0], PIL.Image.Image):
            value[0].save(path := folder / f"{name}.gif", save_all=True, append_images=value[1:])
        else:
            return value if isinstance(value, str) else json.dumps(value)
        return path

    def flag(name, value):
        if value is None:
            return f"--arg={name}:=null"
        return f"--{FLAGS[name]}={value}" if name in FLAGS else f"--arg={name}={spelt(name, value)}"

    return [flag(name, value) for name, value in arguments.items() if name != "output_type"]


@contextlib.contextmanager
def saved(pipe, folder):
    """Saves a pipeline, and gives a list that receives each pipeline loaded within the block.

    Loading is diffusers' own. It is handed only what no folder can hold: None for the text encoders that a toy
    pipeline lacks, and the stand-in for Cosmos's safety checker.
    """
    pipe.save_pretrained(folder)
    handed = {name: part for name, part in pipe.components.items() if not hasattr(part, "save_pretrained")}
    load, loaded = diffusers.DiffusionPipeline.from_pretrained.__func__, []

    @classmethod
    def from_pretrained(cls, model, **options):
        loaded.append(load(cls, model, **options, **handed))
        return loaded[-1]

    with mock.patch.object(diffusers.DiffusionPipeline, "from_pretrained", from_pretrained):
        yield loaded


def run_generate(case, folder, *flags, output="video.mp4"):
    """Runs the script on a case of `tests.pipelines`. Returns the pipeline that it loaded, and the file it wrote."""
    with saved(case.pipe, folder / "model") as loaded:
        paths = [f"--model={folder / 'model'}", f"--output={folder / output}"]
        example("generate").main([*paths, *flags_of(case.arguments, folder), *flags])
    return loaded[0], folder / output


@contextlib.contextmanager
def offloading_to_the_cpu():
    """Diffusers' and accelerate's own hooks, with the CPU in the place of the GPU."""
    enable_offload = diffusers.DiffusionPipeline.enable_model_cpu_offload

    def on_cpu(pipe, gpu_id=None, device=None):
        enable_offload(pipe, device="cpu")

    with (
        mock.patch.object(diffusers.DiffusionPipeline, "enable_model_cpu_offload", on_cpu),
        mock.patch.object(loading, "check_offload"),
        mock.patch("torch.cuda.current_device", return_value=0),
    ):
        yield


def with_text_encoder(pipe):
    """Gives a toy Wan pipeline a text encoder that knows two words, so that its folder loads as it is."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<unk>": 1, "cat": 2, "dog": 3}, "<unk>"))
    sizes = dict(vocab_size=4, d_model=tiny_models.TEXT_DIM, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    torch.manual_seed(0)
    pipe.register_modules(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)).eval(),
    )
    return pipe
