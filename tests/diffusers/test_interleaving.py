"""Whatever was done to a pipeline before, it gives the videos and gradients of a fresh one with its config.

And no trained value is ever lost.
"""

import contextlib
import copy
import functools
import itertools
import pickle
import random
import re

import accelerate
import peft
import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import vidattn
from tests.diffusers.probes import MARKED, SPARSE, VSA, marking, run, video
from tests.helpers import tiny_models, tiny_pipelines
from tests.helpers.tiny_pipelines import cancel, for_request, generate

CONFIGS = [
    None,
    MARKED,
    {"attention": SPARSE, "overrides": [{"steps": {"last": "50%"}, "layers": [0], "attention": marking(2)}]},
    {"attention": marking(-1), "overrides": [{"steps": {"first": "34%"}, "attention": "dense"}]},
    {**MARKED, "overrides": [*MARKED["overrides"], {"tokens": {"below": 20}, "attention": "dense"}]},
]
GRIDS = [(2, 4, 6), (2, 6, 4), (1, 4, 4)]


def _configure(pipe, config):
    if CONFIGS[config] is None:
        vidattn.remove(pipe)
    else:
        vidattn.apply(pipe, CONFIGS[config])
    return pipe


def _arguments(grid, steps):
    sizes = dict(num_frames=4 * grid[0] - 3, height=16 * grid[1], width=16 * grid[2], num_inference_steps=steps)
    return _pipeline()[1] | sizes


_pipeline = functools.cache(tiny_pipelines.wan_pipeline)
_inputs = functools.cache(lambda grid: tiny_models.wan(grid)[1])


def _fresh(config):
    return _configure(copy.deepcopy(_pipeline()[0]), config)


@functools.cache
def _fresh_video(config, grid, steps):
    return generate(_fresh(config), _arguments(grid, steps))


def _mean_square(model, grid):
    return video(model, _inputs(grid)).square().mean()


def _loss(pipe, config, grid, step, call=lambda work: work()):
    if config:
        vidattn.set_step(pipe, step, 3)
    loss = call(functools.partial(_mean_square, pipe.transformer, grid))
    if config:
        vidattn.set_step(pipe, None)
    return loss


@functools.cache
def _fresh_gradient(config, grid, step):
    pipe = _fresh(config)
    return torch.autograd.grad(_loss(pipe, config, grid, step), pipe.transformer.patch_embedding.weight)[0]


class _User:
    """Each public method is one thing that a user does."""

    def __init__(self, seed):
        self.choose, self.config, self.pipe = random.Random(seed).choice, 1, _fresh(1)
        self.waiting = []  # For each forward without its backward: the loss, the weight and a fresh model's gradient.
        self.whole = False  # One of them may be in a checkpoint of the whole model.

    def _request(self):
        return self.choose(GRIDS), self.choose([2, 3])

    def configure(self):
        self.config = self.choose(range(len(CONFIGS)))
        _configure(self.pipe, self.config)

    def fail_to_apply(self):
        with pytest.raises(vidattn.ConfigError):
            vidattn.apply(self.pipe, {"attention": "dense", "overrides": [{"layers": [9], "attention": "dense"}]})

    def generate(self):
        request, pipe = self._request(), self.choose([self.pipe, for_request(self.pipe)])
        assert torch.equal(generate(pipe, _arguments(*request)), _fresh_video(self.config, *request))

    def cancel_between_steps(self):
        cancel(self.choose([self.pipe, for_request(self.pipe)]), _arguments(*self._request()), self.choose([0, 1]))

    def interrupt_a_forward(self):
        error, calls = self.choose([KeyboardInterrupt, torch.OutOfMemoryError]), iter(range(self.choose([0, 1, 3])))

        def fail(*_):
            if next(calls, None) is None:
                raise error

        with self.pipe.transformer.blocks[1].attn1.to_q.register_forward_hook(fail), contextlib.suppress(error):
            generate(self.pipe, _arguments(*self._request()))

    def copy(self):
        self.pipe = self.choose([for_request, copy.deepcopy])(self.pipe)

    def unpickle(self):
        self.pipe = pickle.loads(pickle.dumps(self.pipe))

    def swap_the_scheduler(self):
        self.pipe.scheduler = type(self.pipe.scheduler).from_config(self.pipe.scheduler.config)
        _configure(self.pipe, self.config)

    def _before_a_change_of_structure(self):
        """A checkpoint of the whole model would recompute the changed one, in stock too."""
        while self.whole and self.waiting:
            self.backward()
        self.whole = False

    def checkpoint(self):
        self._before_a_change_of_structure()
        self.pipe.transformer.enable_gradient_checkpointing(_checkpoint)

    def wrap_a_block(self):
        self._before_a_change_of_structure()
        blocks, number = self.pipe.transformer.blocks, self.choose([0, 1])
        blocks[number] = checkpoint_wrapper(blocks[number])

    def forward(self):
        grid, step = self.choose(GRIDS), self.choose([0, 2])
        call = self.choose([lambda work: work(), _checkpoint])
        self.whole |= call is _checkpoint
        loss, weight = _loss(self.pipe, self.config, grid, step, call), self.pipe.transformer.patch_embedding.weight
        self.waiting.append((loss, weight, _fresh_gradient(self.config, grid, step)))

    def backward(self):
        if self.waiting:
            loss, weight, expected = self.waiting.pop(self.choose(range(len(self.waiting))))
            torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], expected, atol=1e-5, rtol=1e-4)


def _checkpoint(block, *args):
    """As diffusers' own function, which cannot be pickled."""
    return torch.utils.checkpoint.checkpoint(block, *args, use_reentrant=False)


ACTIONS = [name for name in vars(_User) if name[0] != "_"] + 2 * ["configure", "generate", "forward"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_history_gives_the_results_of_a_fresh_model(seed):
    user = _User(seed)
    for _ in range(30):
        print(action := user.choose(ACTIONS))  # Pytest shows the history if the test fails.
        getattr(user, action)()
    user.generate()
    while user.waiting:
        user.backward()


SLA = {"type": "sla", "sparsity": 0.5, "block": 16, "key_block": 16}
WITH_WEIGHTS = [
    VSA,
    VSA | {"sparsity": 0.7},
    SLA,
    {"attention": VSA, "overrides": [{"layers": [0], "attention": "dense"}]},
    {"attention": SLA, "overrides": [{"layers": [1], "attention": VSA}]},
    "dense",
    SPARSE,
]


class _Trainer:
    """Each public method is one thing that a user does. `values` has what each weight must be, kept apart."""

    def __init__(self, seed, folder):
        self.choose, self.folder, self.count = random.Random(seed).choice, folder, itertools.count()
        self.model, self.inputs = tiny_models.wan()
        self.model.requires_grad_(False)
        self.values, self.saves, self.config, self.can_train = {}, {}, None, True
        self.parameters = {}  # as an optimizer has them
        self._apply(VSA)
        self.train()

    def _weights(self, model=None):
        named = (model or self.model).named_parameters()
        return {name.replace("base_layer.", ""): x for name, x in named if ".variants." in name and "lora" not in name}

    def _apply(self, config):
        vidattn.apply(self.model, config)
        self.config = config
        for name, x in self._weights().items():
            assert self.parameters.setdefault(name, x) is x or not self.can_train, f"{name} was replaced"

    def _check(self, model, config, values):
        """Compares outputs, so that it sees through any offload."""
        vidattn.apply(fresh := tiny_models.wan()[0], config)
        for name, x in self._weights(fresh).items():
            x.detach().copy_(values.get(name, 0))
        assert torch.equal(run(model, self.inputs), run(fresh, self.inputs))

    def configure(self):
        self._apply(self.choose(WITH_WEIGHTS))
        self._check(self.model, self.config, self.values)

    def remove(self):
        vidattn.remove(self.model)
        self.config = None
        assert not self._weights()

    def train(self):
        if self.can_train and (weights := self._weights()):
            optimizer = torch.optim.SGD([self.parameters[name].requires_grad_() for name in weights], 1.0)
            video(self.model, self.inputs).square().mean().backward()
            optimizer.step()
            self.model.zero_grad()
            self.values |= {name: x.detach().clone() for name, x in weights.items()}

    def fail_to_apply(self):
        with pytest.raises(ValueError, match="no such file"):
            vidattn.apply(self.model, self.choose(WITH_WEIGHTS), weights=self.folder / "missing")

    def copy(self):
        if self.can_train:
            self.model, self.parameters = copy.deepcopy((self.model, self.parameters))

    def save(self):
        if self.config is None:
            return
        folder = self.folder / self.choose("ab")
        try:
            vidattn.save(self.model, folder)
        except ValueError as error:
            assert re.search("adapter|would drop|another transformer", str(error))
        else:
            self.saves[folder] = self.config, dict(self.values)

    def open_a_save(self):
        """Every save that was not replaced by its own model still has all that it had."""
        for folder, (config, values) in self.saves.items():
            vidattn.apply(model := tiny_models.wan()[0], folder)
            self._check(model, config, values)
            vidattn.apply(model, other := self.choose(WITH_WEIGHTS))
            self._check(model, other, values)

    def load_a_save(self):
        if self.saves:
            config, values = self.saves[folder := self.choose(list(self.saves))]
            self._apply(folder)
            self.config, self.values = config, self.values | values
            # A weight that was still at 0 when it was saved has been loaded too.
            stored = load_file(folder / "vidattn.safetensors")
            for name in self.values.keys() - values.keys():
                if (
                    "transformer.layers." + name.removeprefix("blocks.").replace("attn1.processor.variants.", "")
                    in stored
                ):
                    del self.values[name]
            self._check(self.model, config, self.values)

    def start_again_from_files(self):
        if self.can_train and self.config is not None and not hasattr(self.model, "peft_config"):
            self.model.save_pretrained(folder := self.folder / str(next(self.count)))
            vidattn.save(self.model, folder)
            self.model, self.parameters = WanTransformer3DModel.from_pretrained(folder).to(self.model.device), {}
            vidattn.apply(self.model)
            self._check(self.model, self.config, self.values)
            self._apply(self.config)

    def add_an_adapter(self):
        """It starts at 0, and so changes no result."""
        if self.can_train and not hasattr(self.model, "peft_config"):
            self.model.add_adapter(peft.LoraConfig(r=2, target_modules=self.choose(["all-linear", ["to_q"]])))

    def offload(self):
        if self.can_train and self.choose([False, True]):
            self.can_train, device = False, self.model.device
            if self.choose([False, True]):
                accelerate.cpu_offload(self.model, device)
                return
            kind = self.choose([{"offload_type": "leaf_level"}, {"num_blocks_per_group": 1}])
            where = self.choose([{"low_cpu_mem_usage": True}, {"offload_to_disk_path": str(self.folder / "disk")}])
            self.model.enable_group_offload(device, **kind, **where)


TRAINER_ACTIONS = [name for name in vars(_Trainer) if name[0] != "_"] + 3 * ["configure", "train"] + ["save"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the new parameters")
@pytest.mark.parametrize("seed", range(16))
def test_no_history_loses_a_trained_value(seed, tmp_path):
    user = _Trainer(seed, tmp_path)
    for _ in range(30):
        print(action := user.choose(TRAINER_ACTIONS))
        getattr(user, action)()
    user.open_a_save()
    for config in (VSA, SLA):
        user._apply(config)
        user._check(user.model, config, user.values)
