"""Whatever was done to a pipeline before, it gives the videos and gradients of a fresh one with its config."""

import contextlib
import copy
import functools
import pickle
import random

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import vidattn
from tests.diffusers.probes import MARKED, SPARSE, marking, video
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
