"""Whole pipelines against stock, and the step that each forward is taken for."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import diffusers
import pytest
import torch

import vidattn
from tests.diffusers.probes import BY_STEP, GUIDED, SEEN, as_short_default, recording, run, tags
from tests.helpers import tiny_models, tiny_pipelines
from tests.helpers.oracle import ANYWHERE
from tests.helpers.tiny_models import GRID, TEXT
from tests.helpers.tiny_pipelines import PIPELINES, generate
from vidattn import ConfigError, Grid
from vidattn.config.reader import presets
from vidattn.config.rules import load
from vidattn.core.runs import Step


@pytest.mark.parametrize("name", PIPELINES)
def test_equals_stock_with_the_right_grid_and_steps(name):
    pipe, arguments = PIPELINES[name]()
    stock = generate(pipe, arguments)
    vidattn.apply(pipe, BY_STEP)
    assert torch.equal(generate(pipe, arguments), stock)
    start = TEXT if name.startswith("cogvideox") else 2 * 4 * 6 if name == "ltx_condition" else 0
    assert {seen.grid for seen in SEEN} == {Grid(*GRID, start)}
    guided = name.startswith(("wan", "mochi", "skyreels"))
    assert tags() == ("44556677" if name == "wan_video" else GUIDED if guided else "0123")
    vidattn.remove(pipe)
    assert torch.equal(generate(pipe, arguments), stock)
    assert not SEEN


def test_ltx_long_video_restarts_its_steps_in_each_window():
    pipe, arguments = tiny_pipelines.ltx_pipeline()
    pipe = diffusers.LTXI2VLongMultiPromptPipeline(**pipe.components)
    pipe.set_progress_bar_config(disable=True)
    text = arguments["prompt_embeds"], arguments["prompt_attention_mask"]
    pipe.encode_prompt = lambda **_: (*text, None, None)  # This pipeline takes no embeddings.
    arguments = dict(prompt="", height=128, width=192, num_frames=41, num_inference_steps=4)
    arguments |= dict(temporal_tile_size=32, temporal_overlap=16)
    stock = generate(pipe, arguments)
    vidattn.apply(pipe, BY_STEP)
    assert torch.equal(generate(pipe, arguments), stock)
    # The second window also holds the two frames of overlap, after its own four.
    assert {(seen.grid, seen.q.shape[1]) for seen in SEEN} == {(Grid(4, 4, 6), 4 * 24), (Grid(4, 4, 6), 6 * 24)}
    assert tags() == "012" * 2


def equals_stock(preset, **size):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    arguments |= dict(guidance_scale=1.0, **size)
    stock = generate(pipe, arguments)
    vidattn.apply(pipe, preset)
    latents = generate(pipe, arguments)
    assert latents.isfinite().all()
    return torch.allclose(latents, stock, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("preset", presets())
def test_every_preset_generates(preset):
    """A preset that keeps all three blocks of a small video must equal stock there, and differ on a longer one."""
    frames_to_skip_blocks = {"radial": 65, "tile": 65, "topk": 193}.get(preset)
    if load(preset).place_of("tokens"):
        assert equals_stock(preset, height=128, width=192)
        assert not equals_stock(load(preset, min_tokens=0), height=128, width=192)
        return
    assert equals_stock(preset, height=128, width=192) == (preset == "dense" or frames_to_skip_blocks is not None)
    if frames_to_skip_blocks:
        assert not equals_stock(preset, height=128, width=192, num_frames=frames_to_skip_blocks, num_inference_steps=1)


@pytest.mark.parametrize("preset", [name for name in presets() if load(name).place_of("pairs")])
@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_short_run_gets_one_step_of_warm_up(preset, steps):
    layer = vidattn.AttentionSchedule(preset, layers=2)[1]

    def settings(step, total):
        return repr(layer.choose(Step(step, total)).variant(75_600, 75_600))

    assert settings(0, 50) != settings(49, 50)
    assert [settings(step, steps) for step in range(steps)] == [settings(0, 50)] + [settings(49, 50)] * (steps - 1)


def test_the_default_is_stock_on_a_short_video_and_sparse_on_a_long_one():
    pipe, arguments = tiny_pipelines.wan_pipeline()
    stock = generate(as_short_default(pipe), arguments)
    vidattn.apply(pipe)
    assert torch.equal(generate(pipe, arguments), stock)
    with vidattn.record() as calls:  # 10 x 30 x 52 tokens
        generate(pipe, arguments, num_frames=37, height=480, width=832, num_inference_steps=1, guidance_scale=1.0)
    assert [round(call.kept, 2) for call in calls if call.queries == 15_600] == [0.51, 0.51]


def test_shares_count_steps_not_model_calls_under_a_scheduler_swapped_in_later():
    pipe, arguments = tiny_pipelines.cogvideox_pipeline()
    last_half = {"steps": {"last": "50%"}, "layers": [1], "attention": recording("b")}
    vidattn.apply(pipe, {"attention": recording(), "overrides": [BY_STEP["overrides"][0], last_half]})
    pipe.scheduler = diffusers.HeunDiscreteScheduler()
    generate(pipe, arguments)
    assert tags() == "00" + "00" + "bb" + "b"


def test_a_timestep_rounded_to_bf16_finds_its_step_in_a_hand_written_loop():
    pipe, _ = tiny_pipelines.cogvideox_pipeline()
    _, inputs = tiny_models.cogvideox()
    vidattn.apply(pipe, BY_STEP)
    pipe.scheduler.set_timesteps(7)
    for timestep in pipe.scheduler.timesteps.to(ANYWHERE, torch.bfloat16):
        run(pipe.transformer, inputs | dict(timestep=timestep.expand(2)))
    assert tags() == "0123456"


@pytest.mark.parametrize(
    ("name", "scheduler", "timestep"),
    [
        ("cosmos", partial(diffusers.FlowMatchEulerDiscreteScheduler, shift=3), lambda t: (t / 1000).expand(2)),
        ("minimax_h3", diffusers.MiniMaxH3Scheduler, lambda t: torch.stack([t, t.new_ones(())])),  # Time runs upward.
    ],
)
def test_the_first_step_is_found_whatever_the_model_is_given_for_a_timestep(name, scheduler, timestep):
    model, inputs = tiny_models.MODELS[name]()
    pipe = diffusers.DiffusionPipeline()
    pipe.transformer, pipe.scheduler = model, scheduler()
    vidattn.apply(pipe, BY_STEP)
    pipe.scheduler.set_timesteps(5, device=ANYWHERE)
    for t in pipe.scheduler.timesteps[:3]:
        out = run(model, inputs | dict(timestep=timestep(t)))
        pipe.scheduler.step(out, t, out)
    assert tags() == "012"


def test_a_modular_pipeline_with_only_its_reference_transformer():
    model, inputs = tiny_models.minimax_h3()
    pipe = diffusers.MiniMaxH3Blocks().init_pipeline()
    pipe.update_components(transformer_ref=model)
    vidattn.apply(pipe, recording("a"))
    run(model, inputs)
    assert tags() == "aa"


@pytest.mark.parametrize("scheduler", ["its own", "a copy", "swapped in"])
def test_a_run_clears_a_step_that_was_set_before_it(scheduler):
    pipe, arguments = tiny_pipelines.wan_22_pipeline()
    vidattn.apply(pipe, BY_STEP)
    vidattn.set_step(pipe, 6, 8)
    if scheduler == "swapped in":
        pipe.scheduler = type(pipe.scheduler).__bases__[0].from_config(pipe.scheduler.config)
    generate(tiny_pipelines.for_request(pipe) if scheduler == "a copy" else pipe, arguments)
    assert tags() == GUIDED


def test_a_pipeline_that_was_built_for_validation_follows_its_own_scheduler():
    pipe, arguments = tiny_pipelines.wan_pipeline()
    vidattn.apply(pipe.transformer, BY_STEP)
    vidattn.set_step(pipe.transformer, 6, 8)
    generate(pipe, arguments)
    assert tags() == GUIDED


def test_a_step_that_is_set_within_a_run_wins_until_it_is_cleared():
    pipe, arguments = tiny_pipelines.wan_22_pipeline()
    vidattn.apply(pipe, BY_STEP)
    generate(
        pipe,
        arguments,
        callback_on_step_end=lambda _, step, *__: vidattn.set_step(pipe, None if step > 1 else 6, 8) or {},
    )
    assert tags() == "00666633"


def test_a_run_on_another_thread_follows_its_scheduler_and_leaves_this_thread_s_step():
    (pipe, arguments), (_, inputs) = tiny_pipelines.wan_pipeline(), tiny_models.wan()
    vidattn.apply(pipe, BY_STEP)
    vidattn.set_step(pipe, 6, 8)
    with ThreadPoolExecutor() as pool:
        pool.submit(generate, pipe, arguments).result()
    run(pipe.transformer, inputs)
    assert tags() == GUIDED + "6"


def test_an_idle_scheduler_gives_no_step():
    pipe, arguments = tiny_pipelines.wan_pipeline()
    _, inputs = tiny_models.wan()
    vidattn.apply(pipe, BY_STEP)
    with pytest.raises(ConfigError, match="has not started"):
        run(pipe.transformer, inputs)
    generate(pipe, arguments)
    with pytest.raises(ConfigError, match="has finished"):
        run(pipe.transformer, inputs)


def test_a_bare_transformer_needs_its_step():
    model, inputs = tiny_models.wan()
    with pytest.raises(ValueError, match="no config applied"):
        vidattn.set_step(model, 0, 4)
    vidattn.apply(model, BY_STEP)
    with pytest.raises(ConfigError, match=r"overrides\[7\].steps: the step is unknown.*set_step"):
        run(model, inputs)
    vidattn.set_step(model, torch.tensor(3), 4)
    run(model, inputs)
    assert tags() == "3"
    for step, total, error in [(4, 4, ValueError), (-1, 4, ValueError), (0.5, 4, TypeError), (1, None, TypeError)]:
        with pytest.raises(error, match="must be"):
            vidattn.set_step(model, step, total)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_clean_run_follows_an_exception(error):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    stock = generate(pipe, arguments)
    vidattn.apply(pipe, BY_STEP)

    def fail(*_):
        if len(SEEN) > 8:
            raise error

    hook = pipe.transformer.blocks[1].attn1.to_q.register_forward_hook(fail)
    with pytest.raises(error):
        generate(pipe, arguments)
    hook.remove()
    assert tags() == "0011"
    assert torch.equal(generate(pipe, arguments), stock)
    assert tags() == GUIDED


def test_a_copied_pipeline_follows_its_own_scheduler():
    pipe, arguments = tiny_pipelines.wan_pipeline()
    vidattn.apply(pipe, BY_STEP)
    twin = copy.deepcopy(pipe)
    vidattn.remove(pipe)
    assert torch.equal(generate(twin, arguments), generate(pipe, arguments))
    assert tags() == GUIDED


def test_a_pipeline_with_only_its_second_transformer():
    pipe, arguments = tiny_pipelines.wan_22_pipeline()
    pipe.register_modules(transformer=None)
    pipe.register_to_config(boundary_ratio=1.5)
    vidattn.apply(pipe, BY_STEP)
    generate(pipe, arguments)
    assert tags() == GUIDED
