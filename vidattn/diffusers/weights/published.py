"""Finds the variants' tensors in a model's checkpoint, by their publishers' names or those of our `state_dict`."""

from collections.abc import Sequence

from torch import nn

from vidattn.config.saved import PUBLISHED, Checkpoint, Stored
from vidattn.config.tensor_files import Tensors
from vidattn.core.torch_internals import WRAPPED_MODULES

# What comes before a published layer's name.
_PUBLISHED_PLACES = (
    "{block}",  # FastWan
    "{layer}",  # FastH3
    "{layer}.attn_op.local_attn",  # TurboDiffusion, converted to diffusers' names
    "{block}.self_attn.attn_op.local_attn",  # TurboDiffusion
)
_OWN_PLACES = "{layer}.processor", "{layer}.vidattn"  # These come before `variants`.
_PREFIXES = {"base_model", "diffusion_model", "model", "module", "net", "transformer"}  # of trainers and of ComfyUI


def plain_name(name: str) -> str:
    """Returns a tensor's or a module's name without the parts that wrappers add."""
    parts = [part for part in name.split(".") if part not in WRAPPED_MODULES]
    while parts and parts[0] in _PREFIXES:
        del parts[0]
    return ".".join(parts)


def variants_in(tensors: Tensors, where: str, model: nn.Module, layers: Sequence[nn.Module]) -> Checkpoint:
    """Sorts the tensors that belong to variants by layer, and refuses those that fit no layer of the model."""
    paths = {module: plain_name(path) for path, module in model.named_modules()}
    numbers = {
        place.format(block=paths[layer].rpartition(".")[0], layer=paths[layer]): number
        for number, layer in enumerate(layers)
        for place in (*_PUBLISHED_PLACES, *_OWN_PLACES)
        if layer in paths
    }
    stock = {path for path in paths.values() if "variants" not in path.split(".")}

    def spell(layer: int, variant: str, path: str) -> str:
        places = [place for place, number in numbers.items() if number == layer]
        if path.partition(".")[0] in PUBLISHED:
            return " or ".join(f"{place}.{path}" for place in places[: len(_PUBLISHED_PLACES)])
        return f"{paths[layers[layer]]}.processor.variants.{variant}.{path}"

    checkpoint, surplus = Checkpoint(where, spell=spell), []
    for name, read in tensors.items():
        # An adapter of FastVideo's holds a whole weight as `set_weight`.
        parts = ["weight" if part == "set_weight" else part for part in plain_name(name).split(".")]
        mark = next((n for n, part in enumerate(parts[:-1]) if part == "variants" or part in PUBLISHED), None)
        if mark is None or ".".join(parts[:-1]) in stock:
            continue
        layer = numbers.get(".".join(parts[:mark]))
        variant, *path = (
            [f"{PUBLISHED[parts[mark]]}_0", *parts[mark:]] if parts[mark] in PUBLISHED else parts[mark + 1 :]
        )
        if layer is None or ".".join(path) in checkpoint.variants.get((layer, variant), ()):
            surplus.append(name)
        else:
            checkpoint.variants.setdefault((layer, variant), {})[".".join(path)] = Stored(name, read)
    if surplus:
        raise checkpoint.surplus_error(surplus)
    return checkpoint
