"""The sparse model under training: its parameters, its loss, one step of its optimizer, and its files."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
from accelerate import Accelerator
from diffusers import DiffusionPipeline
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from vidattn.config.arguments import keys_of
from vidattn.config.build import build_example
from vidattn.config.types import Config, Rule
from vidattn.diffusers.api import apply, save, set_step
from vidattn.diffusers.forward.hooks import temporarily_installed
from vidattn.diffusers.internals import supports_checkpointing
from vidattn.pipelines.forwards import applied, named_transformers
from vidattn.training.muon import BatchedMuon, adamw
from vidattn.training.teacher import Sample, predictions
from vidattn.variants.base import Attention

# The default learning rates at a width of 256. They fall in inverse proportion to it, as in µP (Yang et al., 2022).
LORA_LR, FULL_LR, BASE_WIDTH = 2e-3, 3e-4, 256
MAX_GRAD_NORM = 1.0
MOMENTUM = 0.7  # of Muon
RECOMPUTE_ABOVE = 10**8  # parameters, from which a transformer's activations are checkpointed


def check_trainable(config: Config) -> None:
    """Refuse the keys that are for inference alone."""
    for rule in config.rules:
        variant = build_example(rule.attention, rule.place)
        if getattr(variant, "precision", None) == "8bit":
            raise rule.place.error("precision 8bit has no gradient. Train with `precision: auto`")
        if isinstance(variant, Attention) and variant._reuses_orders():
            raise rule.place.error("reuse is for inference alone. Train without it")


def eased(config: Config, strength: float) -> Config:
    """Return the config with each share of kept keys raised to the power `strength`: 0 is dense, 1 is as written."""

    def ease(rule: Rule) -> Rule:
        variant = build_example(rule.attention, rule.place)
        sparsity = getattr(getattr(variant, "selection", variant), "sparsity", None)
        if not sparsity or "sparsity" not in keys_of(type(variant)):
            return rule
        return replace(rule, attention={**rule.attention, "sparsity": 1 - (1 - sparsity) ** strength})

    return config if strength == 1 else Config(tuple(map(ease, config.rules)))


class Student:
    """Prepares a pipeline's transformers for training, in place: as LoRA of that `rank`, or with None in full.

    They stay in eval mode, as the teacher was. So a step draws no random numbers, and has none to restore.
    """

    def __init__(self, pipe: DiffusionPipeline, config: Config, rank: int | None, accelerator: Accelerator) -> None:
        self.pipe, self.config, self.rank, self.accelerator = pipe, config, rank, accelerator
        self.models = named_transformers(pipe)
        for model in self.models.values():
            model.eval().requires_grad_(rank is None)
            if rank is not None:
                layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
                model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers))
            if supports_checkpointing(model) and model.num_parameters() > RECOMPUTE_ABOVE:
                model.enable_gradient_checkpointing()
        self.strength = 1.0
        apply_anew(pipe, config)  # After the adapter, which would freeze the variants' parameters.
        self.parameters = self._trainable()
        for parameter in self.parameters.values():
            parameter.data = parameter.data.float()  # 16 bits would round most updates away.
        self.optimizers = self._new_optimizers()

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: x for name, x in nn.ModuleDict(self.models).named_parameters() if x.requires_grad}

    def _new_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Return Muon for the weights of linear layers, and AdamW for any others, by their keys in a checkpoint."""
        linear = {each.weight for each in nn.ModuleDict(self.models).modules() if isinstance(each, nn.Linear)}
        matrices = [x for x in self.parameters.values() if x in linear]
        others = [x for x in self.parameters.values() if x not in linear]
        muon = BatchedMuon(matrices, lr=0.0, momentum=MOMENTUM, weight_decay=0.0)
        return {"muon": muon, "adamw": adamw(others, lr=0.0)} if others else {"muon": muon}

    def default_lr(self) -> float:
        layers = [layer for model in self.models.values() for layer in applied(model).layers]
        width = max(each.in_features for layer in layers for each in layer.modules() if isinstance(each, nn.Linear))
        return (FULL_LR if self.rank is None else LORA_LR) * min(1.0, BASE_WIDTH / width)

    def set_strength(self, strength: float) -> None:
        """Apply the config as `eased` changes it."""
        if strength == self.strength:
            return
        self.strength = strength
        apply_anew(self.pipe, eased(self.config, strength))
        if renewed := [name for name, x in self._trainable().items() if x is not self.parameters.get(name)]:
            raise ValueError(f"{renewed[0]} starts anew when the sparsity changes, so it cannot be trained")

    def loss(self, sample: Sample) -> Tensor:
        """Return the squared distance from the teacher's output, over that output's squared norm."""
        model, device = self.models[sample["transformer"]], self.accelerator.device
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(device, copy=True), sample["inputs"])
        if sample["step"] is not None:
            set_step(model, *sample["step"])
        with self.accelerator.autocast():
            outputs = predictions(model(*args, **kwargs))
        targets = [x.to(device).float() for x in sample["outputs"]]
        errors = [(x.float() - target).square().sum() for x, target in zip(outputs, targets, strict=True)]
        return torch.stack(errors).sum() / sum(target.square().sum() for target in targets)

    @torch.no_grad()
    def mean_loss(self, samples: Sequence[Sample]) -> float:
        """Return the mean loss of the samples, which the processes share among them."""
        own = samples[self.accelerator.process_index :: self.accelerator.num_processes]
        total = sum(map(self.loss, own), torch.zeros((), device=self.accelerator.device))
        return self.accelerator.reduce(total, "sum").item() / len(samples)

    def step(self, samples: Sequence[Sample], lr: float) -> float:
        """Take one step of the optimizer on this process's samples, and return the mean loss of all processes."""
        total = torch.zeros((), device=self.accelerator.device)
        for sample in samples:
            loss = self.loss(sample) / len(samples)
            loss.backward()
            total += loss.detach()
        # Not DDP, which wraps one module for good: here the variants are replaced, and `steps` rules leave some idle.
        for x in self.parameters.values():
            x.grad = torch.zeros_like(x) if x.grad is None else x.grad
            if self.accelerator.num_processes > 1:
                x.grad = self.accelerator.reduce(x.grad, "mean")
        if not nn.utils.clip_grad_norm_(self.parameters.values(), MAX_GRAD_NORM).isfinite():
            raise ValueError("the gradient is not finite. Start a new run with a lower --lr")
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
        return self.accelerator.reduce(total, "mean").item()

    def state_dict(self) -> dict[str, Any]:
        parameters = {name: x.detach() for name, x in self.parameters.items()}
        return {"parameters": parameters, **{name: each.state_dict() for name, each in self.optimizers.items()}}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        if list(state["parameters"]) != list(self.parameters):
            raise ValueError("the checkpoint has other parameters than the model, which has changed since")
        for name, x in self.parameters.items():
            x.copy_(state["parameters"][name])
        if "optimizer" in state:  # A run that began with AdamW for all parameters ends with it.
            self.optimizers = {"optimizer": adamw(self.parameters.values(), lr=0.0)}
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state[name])

    def save(self, folder: Path) -> None:
        """Write each transformer or its adapter into a subfolder, and last of all the files of `vidattn.save`."""
        for name, model in self.models.items():
            if self.rank is not None:
                model.save_lora_adapter(folder / name)
            else:
                with temporarily_installed(model, None):  # So that the variants' tensors are not among the stock ones.
                    model.save_pretrained(folder / name)
        save(self.pipe, folder)


def apply_anew(pipe: DiffusionPipeline, config: Config) -> None:
    """Apply a config, without the warning that its parameters are untrained."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the new parameters of")
        apply(pipe, config)  # type: ignore[arg-type]
