"""The functions that users call on a pipeline or a transformer."""

from diffusers import DiffusionPipeline
from torch import nn

from vidattn.config.reader import Source
from vidattn.config.rules import load
from vidattn.config.types import TRANSFORMERS, Config
from vidattn.diffusers.forward.hooks import install, installation_of
from vidattn.diffusers.installation import Installation
from vidattn.diffusers.models.families import FAMILIES, is_transformer
from vidattn.diffusers.weights.checkpoints import Location
from vidattn.diffusers.weights.loading import WEIGHTS, Part, load_own, load_weights, own_weights, warn_of_new_weights
from vidattn.diffusers.weights.saving import CONFIG, saved_folder, write
from vidattn.diffusers.weights.variants import keep_weights
from vidattn.schedule import as_step


class _Default(str):
    """The name of a preset that the caller did not choose."""


def apply(
    model: object,
    config: Source = _Default("auto"),  # noqa: B008
    *,
    weights: Location | None = None,
    sparsity: float | str | None = None,
    max_error: float | str | None = None,
    min_tokens: int | None = None,
) -> None:
    """Makes the self-attention layers of a diffusers pipeline or transformer run as `config` says.

    It replaces any config applied before. If it raises, the model is as it was.

    Args:
        model: a pipeline, or a bare transformer. A transformer may be inside any wrapper.
        config: a preset's name, the path of a YAML file, a mapping with the contents of one, or a folder that `save`
            wrote. That may be on the hub, as `owner/name`.
        weights: the file, folder or hub name of a checkpoint, for the variants' own parameters. The model's are not
            read. Without it, a variant that stays keeps those that it has.
        sparsity: the share of keys that the config's late steps skip. Earlier steps never skip more.
        max_error: the same for a config with a bound. Given with no config, it turns the preset `bounded`.
        min_tokens: calls with fewer queries run the stock attention, in place of the config's rule for short videos.

    Raises:
        ConfigError: the config is wrong, names a layer that the model lacks, or has no use for a dial.
        ValueError: the model is not supported, or the weights do not fit.
    """
    transformers = transformers_of(model)
    if not transformers:
        raise ValueError(
            f"{type(model).__name__} is not supported: it has no transformer loaded. "
            f"The supported models are: {', '.join(FAMILIES)}."
        )
    if isinstance(model, nn.Module) and len(transformers) > 1:
        raise ValueError(
            f"{type(model).__name__} holds {len(transformers)} transformers, such as a student and its teacher. "
            "Pass the one that the config is for."
        )
    if isinstance(config, _Default) and max_error is not None and sparsity is None:
        config = "bounded"
    folder, pipeline = saved_folder(config), None if isinstance(model, nn.Module) else model
    dials = {"sparsity": sparsity, "max_error": max_error, "min_tokens": min_tokens}
    rules = load(config if folder is None else folder / CONFIG, **dials)
    parts = [
        _part(each, pipeline, Installation(each, _rules_for(each, rules, pipeline), pipeline, installation_of(each)))
        for each in transformers
    ]
    if weights is not None:
        load_weights(parts, weights, bare=pipeline is None)
    elif folder is None:
        warn_of_new_weights(parts, {x for part in parts for x in _keep_weights(part)})
    elif (folder / WEIGHTS).exists() or any(map(own_weights, parts)):
        load_own(parts, folder / WEIGHTS)
    for part in parts:
        install(part.model, part.installation)


def save(model: object, folder: Location) -> None:
    """Writes the applied config and its variants' weights into a folder, for `apply(model, folder)` to read.

    The files are vidattn.yaml and vidattn.safetensors. If it is interrupted, any earlier ones stay as they were.
    The model's own weights are not in them: `save_pretrained` writes those, and may use the same folder.
    """
    transformers, pipeline = transformers_of(model), None if isinstance(model, nn.Module) else model
    parts = [_part(each, pipeline, found) for each in transformers if (found := installation_of(each))]
    if not parts:
        raise ValueError(f"{type(model).__name__} has no config applied. Call vidattn.apply first.")
    if len({part.name for part in parts}) < len(parts):
        raise ValueError(f"{type(model).__name__} holds {len(parts)} transformers with a config. Save each by itself.")
    stock = [name for each in transformers if installation_of(each) is None for name in _names_of(each, pipeline)]
    write(parts, stock, folder)


def _part(transformer: nn.Module, pipeline: object | None, installation: Installation) -> Part:
    return Part(next(iter(_names_of(transformer, pipeline)), TRANSFORMERS[0]), transformer, installation)


def _keep_weights(part: Part) -> list[nn.Parameter]:
    """Hands the weights of the installed variants to the new ones. Returns the parameters of the installed ones."""
    if (previous := installation_of(part.model)) is None:
        return []
    earlier = dict(zip(previous.layers, previous.variants, strict=True))
    layers = zip(part.installation.layers, part.installation.variants, strict=True)
    keep_weights([(earlier[layer], variants) for layer, variants in layers if layer in earlier])
    return [x for variants in previous.variants for x in variants.parameters()]


def _rules_for(transformer: nn.Module, config: Config, pipeline: object | None) -> Config:
    """Returns the rules of one transformer, whose name only a pipeline can tell."""
    if (place := config.place_of("transformer")) is None:
        return config
    names = _names_of(transformer, pipeline)
    if len(names) != 1:
        cause = f"it is both {' and '.join(names)}" if names else "it was given without its pipeline"
        raise place.error(f"this rule needs the name of the {type(transformer).__name__}, but {cause}")
    return config.for_transformer(names[0])


def _names_of(transformer: nn.Module, pipeline: object | None) -> list[str]:
    """Returns the names under which a pipeline holds a transformer."""
    return [name for name in TRANSFORMERS if transformer in _inside(getattr(pipeline, name, None))]


def remove(model: object) -> None:
    """Undoes `apply` on a pipeline or a transformer. Does nothing where no config is applied."""
    for transformer in transformers_of(model):
        if (installation := installation_of(transformer)) is not None and not isinstance(model, nn.Module):
            installation.tracker.follow(getattr(model, "scheduler", None))  # A copy's is hooked too.
        install(transformer, None)


def set_step(model: object, step: int | None, total: int | None = None) -> None:
    """Tells the config's `steps` rules that the next forwards are step `step`, counted from 0, of `total`.

    A bare transformer needs this. A pipeline follows its scheduler, unless a step is set.
    The step holds until the next `set_step` or `apply`. `set_step(model, None)` clears it.
    Each thread has its own, and one that has set none takes the last that any thread set.
    """
    explicit = None if step is None else as_step(step, total, "total")
    installations = [found for transformer in transformers_of(model) if (found := installation_of(transformer))]
    if not installations:
        raise ValueError(f"{type(model).__name__} has no config applied. Call vidattn.apply first.")
    for installation in installations:
        installation.tracker.set(explicit)


def transformers_of(model: object) -> list[nn.Module]:
    """Returns the transformers of a pipeline, or the model itself, each once and unwrapped."""
    if isinstance(model, nn.Module):
        parts: list[object] = [model]
    elif isinstance(model, DiffusionPipeline) or any(hasattr(model, name) for name in TRANSFORMERS):
        parts = [getattr(model, name, None) for name in TRANSFORMERS]
    elif _inside(model):
        parts = [model]
    else:
        raise TypeError(f"model must be a diffusers pipeline or transformer, got {type(model).__name__}")
    # A module with no known transformer in it is returned as it is, for `apply` to refuse by name.
    found = (
        _inside(part) or ([getattr(part, "_orig_mod", part)] if isinstance(part, nn.Module) else []) for part in parts
    )
    return list(dict.fromkeys(transformer for each in found for transformer in each))


def _inside(wrapper: object) -> list[nn.Module]:
    """Returns the outermost known transformers in a module, or among the attributes of any other object."""
    if not isinstance(wrapper, nn.Module):
        children = [value for value in getattr(wrapper, "__dict__", {}).values() if isinstance(value, nn.Module)]
    elif is_transformer(wrapper):
        return [wrapper]
    else:
        children = list(wrapper.children())
    return [transformer for child in children for transformer in _inside(child)]
