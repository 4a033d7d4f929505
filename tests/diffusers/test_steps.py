"""The step is that of the scheduler which drives the forward, in any copy of the pipeline and on any thread."""

import copy
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

import vidattn
from tests.diffusers.probes import BY_STEP, GUIDED, MARKED, recording, run, tags
from tests.helpers import tiny_models, tiny_pipelines
from tests.helpers.host_sync import no_host_sync
from tests.helpers.oracle import ANYWHERE
from tests.helpers.tiny_pipelines import PIPELINES, cancel, for_request, generate
from vidattn import ConfigError

REUSE = {"type": "cluster", "sparsity": 0.7, "reuse": 5}
LARGE = dict(height=128, width=256, num_frames=13, num_inference_steps=3, guidance_scale=1.0)


def _second_pipeline(pipe, scheduler=None):
    """Shares the transformer, and has a scheduler that is no copy of the first."""
    scheduler = scheduler or type(pipe.scheduler).from_config(pipe.scheduler.config)
    other = type(pipe)(**pipe.components | dict(scheduler=scheduler))
    other.set_progress_bar_config(disable=True)
    return other


@pytest.mark.parametrize("name", ["wan", "wan_22", "wan_ti2v", "hunyuan", "cogvideox", "mochi"])
@pytest.mark.parametrize("steps", [2, 4, 7])
@pytest.mark.parametrize("cancelled", [False, True])
def test_a_copy_for_each_request_has_its_own_steps(name, steps, cancelled):
    pipe, arguments = PIPELINES[name]()
    vidattn.apply(pipe, BY_STEP)
    if cancelled:
        cancel(pipe, arguments, after_step=1)
        tags()
    generate(for_request(pipe), arguments, num_inference_steps=steps)
    calls = 1 if name in ("hunyuan", "cogvideox") else 2
    assert tags() == "".join(calls * str(step) for step in range(steps))


@pytest.mark.parametrize("name", ["wan", "hunyuan", "cogvideox"])
def test_requests_on_two_threads_have_their_own_steps(name):
    pipe, arguments = PIPELINES[name]()
    vidattn.apply(pipe, MARKED)
    in_step = threading.Barrier(2)

    def request(steps, meet=False):
        def callback(_, step, *__):
            if meet and step < 3:
                in_step.wait(20)
            return {}

        return generate(for_request(pipe), arguments, num_inference_steps=steps, callback_on_step_end=callback)

    expected = [request(steps) for steps in (3, 5)]
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(request, (3, 5), (True, True)), expected))


@pytest.mark.parametrize("name", ["wan", "hunyuan", "cogvideox"])
@pytest.mark.parametrize("first", ["idle", "finished", "cancelled"])
def test_a_second_pipeline_gets_an_error_until_it_is_passed_to_apply(name, first):
    pipe, arguments = PIPELINES[name]()
    vidattn.apply(pipe, BY_STEP)
    if first == "finished":
        generate(pipe, arguments, num_inference_steps=7)
    if first == "cancelled":
        cancel(pipe, arguments | dict(num_inference_steps=8), after_step=1)
    other, steps = _second_pipeline(pipe), GUIDED if name == "wan" else "0123"
    tags()
    with pytest.raises(ConfigError, match=r"the step is unknown.*pass the pipeline that you run"):
        generate(other, arguments)
    assert steps.startswith(tags())
    vidattn.apply(other, BY_STEP)
    for each in (other, pipe, other):
        generate(each, arguments)
        assert tags() == steps


def test_a_pipeline_from_pipe_needs_nothing():
    pipe, arguments = tiny_pipelines.wan_pipeline()
    vidattn.apply(pipe, BY_STEP)
    generate(diffusers.WanPipeline.from_pipe(pipe).to(ANYWHERE), arguments)
    assert tags() == GUIDED


def test_a_loop_whose_timesteps_are_not_its_schedulers_gets_an_error():
    (pipe, _), (_, inputs) = tiny_pipelines.wan_pipeline(), tiny_models.wan()
    vidattn.apply(pipe, BY_STEP)
    pipe.scheduler.set_timesteps(4)
    with pytest.raises(ConfigError, match="timestep 123, which its pipeline's scheduler is not at"):
        run(pipe.transformer, inputs | dict(timestep=torch.full((2,), 123.0, device=ANYWHERE)))


@pytest.mark.parametrize("how", ["applied", "request", "unpickled", "second", "cancelled"])
def test_no_order_leaks_from_one_video_into_the_next(how):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    arguments |= LARGE
    vidattn.apply(pipe, REUSE | {"reuse": 1})
    without_reuse = generate(pipe, arguments)
    vidattn.apply(pipe, REUSE)
    expected = generate(pipe, arguments)
    assert not torch.equal(expected, without_reuse)
    if how == "second":
        with pytest.warns(UserWarning, match="reuse has no effect"):
            videos = [generate(_second_pipeline(pipe), arguments) for _ in range(2)]
        assert all(torch.equal(video, without_reuse) for video in videos)
        return
    if how == "cancelled":
        cancel(pipe, arguments, after_step=0)
    pipe = {"request": for_request, "unpickled": lambda pipe: pickle.loads(pickle.dumps(pipe))}.get(how, copy.copy)(
        pipe
    )
    assert all(torch.equal(generate(pipe, arguments), expected) for _ in range(2))


def test_the_hooked_scheduler_looks_and_saves_as_stock_and_remove_restores_it():
    pipe, _ = tiny_pipelines.wan_pipeline()
    scheduler, stock = pipe.scheduler, type(pipe.scheduler)
    attributes, methods, saved = set(vars(scheduler)), dict(vars(stock)), scheduler.to_json_string()
    vidattn.apply(pipe, BY_STEP)
    assert isinstance(scheduler, stock) and scheduler.to_json_string() == saved
    assert dict(vars(stock)) == methods
    vidattn.remove(pipe)
    assert type(scheduler) is stock and set(vars(scheduler)) == attributes


@pytest.mark.gpu
def test_wans_timestep_is_matched_without_a_host_sync():
    (pipe, _), (_, inputs) = tiny_pipelines.wan_pipeline(), tiny_models.wan()
    vidattn.apply(pipe, BY_STEP)
    pipe.scheduler.set_timesteps(4, device="cuda")
    with no_host_sync():
        for timestep in pipe.scheduler.timesteps:
            run(pipe.transformer, inputs | dict(timestep=timestep.expand(2)))
    assert tags() == "0123"


def _loop(pipe, steps, form=lambda t: t.repeat(2), places=None):
    """A hand-written loop, which yields after each step."""
    inputs = tiny_models.wan()[1]
    pipe.scheduler.set_timesteps(steps, device=ANYWHERE)
    yield
    for timestep in pipe.scheduler.timesteps[places or slice(None)]:
        noise = run(pipe.transformer, inputs | {"timestep": form(timestep)})
        yield pipe.scheduler.step(noise, timestep, inputs["hidden_states"])


def _with_scheduler(scheduler, config=BY_STEP):
    pipe = PIPELINES["wan"]()[0]
    pipe.scheduler = scheduler
    vidattn.apply(pipe, config)
    return pipe


@pytest.mark.parametrize(
    "form", [torch.round, lambda t: (t / 1000).bfloat16() * 1000, lambda t: t.long().bfloat16()], ids=range(3)
)
def test_a_loop_may_round_its_timesteps(form):
    pipe = _with_scheduler(diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0))
    list(_loop(pipe, 8, lambda t: form(t).float().repeat(2)))
    assert tags() == "01234567"


def test_a_loop_may_step_back():
    list(_loop(_with_scheduler(diffusers.CogVideoXDDIMScheduler()), 8, places=[0, 1, 2, 3, 2, 3, 4]))
    assert tags() == "0123234"


def test_runs_that_take_turns_on_one_thread_are_right_or_get_an_error():
    config = {"attention": recording("s"), "overrides": [{"steps": {"first": "20%"}, "attention": recording("d")}]}
    pipe = _with_scheduler(diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), config)
    list(itertools.zip_longest(_loop(for_request(pipe), 5), _loop(for_request(pipe), 10)))
    assert tags()[::2] == "ddsd" + 11 * "s"
    vidattn.apply(pipe, REUSE | {"reuse": 2})
    with pytest.warns(UserWarning, match="reuse has no effect"):
        list(itertools.zip_longest(_loop(for_request(pipe), 3), _loop(for_request(pipe), 3)))
    vidattn.apply(pipe, config | {"attention": REUSE})
    with pytest.raises(ConfigError, match="two runs take turns on this thread"):
        list(itertools.zip_longest(_loop(for_request(pipe), 3), _loop(for_request(pipe), 3)))


def test_a_scheduler_from_the_known_ones_from_config_is_known():
    pipe, arguments = PIPELINES["wan"]()
    vidattn.apply(pipe, BY_STEP)
    generate(_second_pipeline(pipe, pipe.scheduler.from_config(pipe.scheduler.config)), arguments)
    assert tags() == GUIDED


def test_the_first_of_two_pipelines_may_swap_its_scheduler():
    pipe, arguments = PIPELINES["wan"]()
    other = _second_pipeline(pipe)
    for each in (pipe, other):
        vidattn.apply(each, BY_STEP)
    pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config)
    generate(pipe, arguments)
    assert tags() == GUIDED


@pytest.mark.parametrize("form", [lambda t: t.expand(2), lambda t: t.repeat(2)], ids=["view", "copy"])
def test_the_step_is_found_under_a_transform(form):
    pipe, inputs = _with_scheduler(diffusers.FlowMatchEulerDiscreteScheduler(), MARKED), tiny_models.wan()[1]
    pipe.scheduler.set_timesteps(4, device=ANYWHERE)

    def loss(latents):
        given = {"hidden_states": latents, "timestep": form(pipe.scheduler.timesteps[1])}
        return pipe.transformer(**inputs | given)[0].square().sum()

    latents = inputs["hidden_states"]
    torch.testing.assert_close(
        torch.func.grad(loss)(latents), *torch.autograd.grad(loss(latents.requires_grad_()), latents)
    )
