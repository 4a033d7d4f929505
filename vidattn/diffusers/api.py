"""The functions that users call on a pipeline or a transformer."""

import os
from collections.abc import Sequence

from torch import nn

from vidattn.config.reader import Source
from vidattn.config.rules import load
from vidattn.config.saved import CONFIG
from vidattn.config.types import TRANSFORMERS, Config
from vidattn.diffusers.extra import is_a, require
from vidattn.diffusers.forward.hooks import install, installation_of, is_awaited
from vidattn.diffusers.installation import Installation
from vidattn.diffusers.models import nabla
from vidattn.diffusers.models.families import FAMILIES, attention_layers, family_of, is_transformer
from vidattn.diffusers.weights.checkpoints import Location, saved_folder
from vidattn.diffusers.weights.files import Files
from vidattn.diffusers.weights.kept import lineage_of, move_unused_to_cpu
from vidattn.diffusers.weights.saving import write
from vidattn.diffusers.weights.transformer import Weights, warn_of_new_weights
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
            wrote. That may be on the hub, as `owner/name`. Without one, a model that was trained with a sparse
            attention runs that, and any other runs `auto`.
        weights: the file, folder or hub name of a checkpoint, for the variants' own parameters. The model's are not
            read. Without it, a variant takes those in memory, or else those in the files that the model came from.
        sparsity: the share of keys that the config's late steps skip. Earlier steps never skip more.
        max_error: the same for a config with a bound. Given with no config, it turns the preset `bounded`.
        min_tokens: calls with fewer queries run the stock attention, in place of the config's rule for short videos.

    Raises:
        ConfigError: the config is wrong, names a layer that the model lacks, or has no use for a dial.
        ValueError: the model is not supported, the weights do not fit, or they do not tell their config.
        RuntimeError: the model is on a GPU for which the config's kernels cannot be built.
        ImportError: the model or the config needs the extra `diffusers`, which is missing or too old.
    """
    transformers = transformers_of(model)
    if any(is_a(each, "diffusers.ModelMixin") for each in transformers):
        require("diffusers")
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
    pipeline, changes = _pipeline(model), [_weights_of(each, model, transformers) for each in transformers]
    dials = {"sparsity": sparsity, "max_error": max_error, "min_tokens": min_tokens}
    given, is_saved = (None, False) if isinstance(config, _Default) else _read(config, changes[0].files)
    default, installations = "bounded" if max_error is not None and sparsity is None else "auto", []
    for transformer, change in zip(transformers, changes, strict=True):
        own = given or _trained_config(change, weights) or load(default)
        rules = _rules_for(change.files, load(own, **dials), pipeline)
        installations.append(Installation(transformer, rules, pipeline, installation_of(transformer)))
        # A dial on a saved or trained config does not change what the weights were trained with.
        described = rules if given and not is_saved else _rules_for(change.files, own, pipeline)
        change.plan(described, installations[-1].variants, weights, is_saved)
    warn_of_new_weights(changes)
    for change, installation in zip(changes, installations, strict=True):
        _commit(change, installation)


def _read(config: Source, files: Files) -> tuple[Config, bool]:
    """Returns a config, and whether it is that of a saved folder."""
    folder = saved_folder(files.pinned(config) if isinstance(config, str | os.PathLike) else config)
    return load(config if folder is None else folder / CONFIG), folder is not None


def _trained_config(change: Weights, weights: Location | None) -> Config | None:
    """Returns the config that a model was trained with, as far as it, its files or the given `weights` tell."""
    found = change.trained_config() if weights is None else change.files.trained_config(weights)
    model = change.files.model
    if found is None and FAMILIES[family_of(model)].quirks.nabla and nabla.is_on(model):
        return load({"type": "nabla"})
    return found


def _rules_for(files: Files, config: Config, pipeline: object | None) -> Config:
    """Returns the rules of one transformer, whose name only its pipeline or its saved folder can tell."""
    if (place := config.place_of("transformer")) is None:
        return config
    names = _names_of(files.model, pipeline)
    if not names and config.file is not None and (name := files.name_in(config.file.parent)) is not None:
        names = [name]
    if len(names) != 1:
        cause = f"it is both {' and '.join(names)}" if names else "it was given without its pipeline"
        raise place.error(f"this rule needs the name of the {type(files.model).__name__}, but {cause}")
    return config.for_transformer(names[0])


def _commit(change: Weights, installation: Installation | None) -> None:
    change.commit()
    install(model := change.files.model, installation)
    if not is_awaited(model, change.files.layers):
        move_unused_to_cpu(model, change.files.layers)


def save(model: object, folder: Location) -> None:
    """Writes the applied config and all the variants' weights into a folder, for `apply(model, folder)` to read.

    The files are vidattn.yaml and vidattn.safetensors. If it is interrupted, any earlier ones stay as they were.
    The model's own weights are not in them: `save_pretrained` writes those, and may use the same folder.

    Raises:
        ValueError: the weights' values cannot be read, or saving would drop or overwrite weights that are not these.
    """
    transformers = transformers_of(model)
    configs = {each: _applied_config(each) for each in transformers}
    if not any(configs.values()):  # After `remove`, it is the config of the weights that were kept.
        configs = {each: lineage_of(each).config for each in transformers}
    if not any(configs.values()):
        raise ValueError(f"{type(model).__name__} has no config applied. Call vidattn.apply first.")
    saved = [each for each in transformers if configs[each] or _pipeline(model) is not None]
    if _pipeline(model) is None and len(saved) > 1:
        raise ValueError(f"{type(model).__name__} holds {len(saved)} transformers with a config. Save each by itself.")
    write({_files_of(each, model, saved): configs[each] for each in saved}, folder)


def _pipeline(model: object) -> object | None:
    return None if isinstance(model, nn.Module) else model


def _applied_config(transformer: nn.Module) -> Config | None:
    return None if (installation := installation_of(transformer)) is None else installation.config


def _files_of(transformer: nn.Module, model: object, transformers: Sequence[nn.Module]) -> Files:
    layers, names = [layer for _, layer in attention_layers(transformer)], _names_of(transformer, _pipeline(model))
    return Files(transformer, layers, next(iter(names), None), is_alone=len(transformers) == 1)


def _weights_of(transformer: nn.Module, model: object, transformers: Sequence[nn.Module]) -> Weights:
    return Weights(_files_of(transformer, model, transformers), _applied_config(transformer))


def _names_of(transformer: nn.Module, pipeline: object | None) -> list[str]:
    """Returns the names under which a pipeline holds a transformer."""
    return [name for name in TRANSFORMERS if transformer in _inside(getattr(pipeline, name, None))]


def remove(model: object) -> None:
    """Undoes `apply` on a pipeline or a transformer. The variants' weights are kept aside for the next `apply`."""
    for transformer in (transformers := transformers_of(model)):
        if (installation := installation_of(transformer)) is None:
            install(transformer, None)  # Idle hooks may be left.
            continue
        if _pipeline(model) is not None:
            installation.tracker.follow(getattr(model, "scheduler", None))  # A copy's is hooked too.
        change = Weights(Files(transformer, installation.layers, None, len(transformers) == 1), installation.config)
        change.plan_removal()
        _commit(change, None)


def set_step(model: object, step: int | None, total: int | None = None) -> None:
    """Tells the config's `steps` rules that the next forwards are step `step`, counted from 0, of `total`.

    A bare transformer needs this. A pipeline follows its scheduler, unless a step is set.
    The step holds until the next `set_step` or `apply`, or until the pipeline's scheduler starts a new run on this
    thread. `set_step(model, None)` clears it.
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
    elif is_a(model, "diffusers.DiffusionPipeline") or any(hasattr(model, name) for name in TRANSFORMERS):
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
