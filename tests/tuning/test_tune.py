"""The tuner, on variants whose error and cost are known. No test reads a clock."""

import itertools
import math

import diffusers
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import vidattn
from tests.diffusers.probes import fingerprint, video
from tests.helpers import tiny_models, tiny_pipelines
from tests.helpers.tiny_pipelines import PIPELINES, generate
from vidattn import ConfigError, Grid
from vidattn.config.reader import read
from vidattn.config.rules import load
from vidattn.core.runs import Step
from vidattn.recording import heat_maps, stopwatch
from vidattn.tuning import knapsack, picture
from vidattn.tuning.candidates import DEFAULTS, DENSE, Candidate
from vidattn.tuning.observer import Observer
from vidattn.tuning.profile import Profile, step_weights
from vidattn.tuning.sensitivity import MAX_SHRINKAGE, apportion, shrink_to_mean
from vidattn.variants.dense import Dense
from vidattn.variants.registry import VARIANTS


class Off(Dense):
    """Wrong by exactly `error`. The tests' stopwatch reads `cost`."""

    def __init__(self, error: float, cost: float, note: str = ""):
        super().__init__()
        self.error, self.cost = error, cost

    def forward(self, q, k, v, **options):
        return super().forward(q, k, v, **options) * (1 + self.error)


def off(error, cost, **more):
    return {"type": "off", "error": error, "cost": cost, **more}


FINE, COARSE = off(0.1, 0.25), off(0.4, 0.125)


def cost_of(variant):
    return 1 - variant.selection.sparsity if hasattr(variant, "selection") else getattr(variant, "cost", 1.0)


@pytest.fixture(autouse=True)
def _known_costs(monkeypatch):
    monkeypatch.setitem(VARIANTS, "off", Off)
    monkeypatch.setattr(stopwatch, "timed", lambda device, work: (work(), lambda: cost_of(work.func)))


def tune(pipe, arguments, **options):
    defaults = dict(candidates=[FINE, COARSE], progress=False, generator=torch.Generator().manual_seed(0))
    return vidattn.tune(pipe, **defaults | arguments | options)


def table(config, steps, layers=2):
    """The mapping that runs in each layer, for each step."""
    by_layer = load(config).by_layer(layers, "the model")
    return [
        [next(rule.attention for rule in own if rule.steps is None or Step(n, steps) in rule.steps) for own in by_layer]
        for n in range(steps)
    ]


def made_up(steps, layers, candidates=(FINE, COARSE), kept=math.nan):
    random = np.random.default_rng(0)
    errors = np.broadcast_to([0, *(own["error"] for own in candidates)], (steps, layers, len(candidates) + 1))
    return Profile(
        (DENSE, *(Candidate(own, kept) for own in candidates)),
        np.array([1, *(own["cost"] for own in candidates)]),
        errors,
        random.uniform(0.5, 1, (steps, layers)) * np.geomspace(0.01, 0.3, layers),
        (range(steps),),
    )


@pytest.mark.parametrize("name", ["wan", "wan_22", "wan_video", "hunyuan", "cogvideox", "mochi", "ltx_condition"])
def test_each_kind_of_pipeline_is_measured_without_being_disturbed(name):
    pipe, arguments = PIPELINES[name]()
    watched = []

    def keep_latents(pipe, step, timestep, tensors):
        watched.append(tensors["latents"])
        return tensors

    stock, before = generate(pipe, arguments, callback_on_step_end=keep_latents), fingerprint(pipe.transformer)
    tuning = tune(pipe, arguments, callback_on_step_end=keep_latents)
    assert torch.equal(torch.stack(watched[:4]), torch.stack(watched[4:]))
    assert fingerprint(pipe.transformer) == before
    profile = tuning._profile
    assert profile.steps == ([4, 5, 6, 7] if name == "wan_video" else [0, 1, 2, 3])
    np.testing.assert_allclose(profile.errors[profile.steps], np.broadcast_to([0, 0.1, 0.4], (4, 2, 3)), atol=1e-5)
    assert [uniform.speedup for uniform in tuning.uniform] == [4, 8]
    vidattn.apply(pipe, tuning.within(tuning.uniform[0].error / 2))
    assert not torch.equal(generate(pipe, arguments), stock)


class OneInput:
    """The least that is a pipeline: it runs a transformer on the same input at each step."""

    def __init__(self, name):
        self.transformer, self.inputs = tiny_models.MODELS[name]()
        self.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()

    def __call__(self):
        self.scheduler.set_timesteps(3)
        for t in self.scheduler.timesteps:
            name = "timestep" if "timestep" in self.inputs else "vision_timesteps"
            out = video(self.transformer, self.inputs | {name: torch.full_like(self.inputs[name], t)})
            self.scheduler.step(out, t, out)


@pytest.mark.parametrize("name", tiny_models.MODELS)
def test_every_model_can_be_tuned(name):
    tuning = vidattn.tune(OneInput(name), candidates=[FINE, COARSE], budget=0.9, progress=False)
    assert tuning.speedup == pytest.approx(8) and tuning.error > 0


@pytest.mark.parametrize(("cost", "forwards"), [(0.5, 12 + 9), (1.5, 12 + 5), (1.9, 12 + 3), (30, 12 + 1)])
def test_slow_candidates_get_fewer_reruns(cost, forwards):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    calls = []
    pipe.transformer.register_forward_hook(lambda *_: calls.append(1))
    candidates = [off(0.1, cost), off(0.4, cost)]
    tuning = tune(pipe, arguments, num_inference_steps=12, guidance_scale=1.0, candidates=candidates, budget=0.9)
    assert len(calls) == forwards
    assert tuning.speedup == max(1, 1 / cost) and all(0 < uniform.error < 1 for uniform in tuning.uniform)


def test_the_estimate_is_the_error_of_the_transformers_output():
    pipe, arguments = tiny_pipelines.wan_pipeline()
    with torch.no_grad():
        pipe.transformer.blocks[0].attn1.to_out[0].weight.zero_()
    forwards = []
    hook = pipe.transformer.register_forward_pre_hook(lambda _, args, kwargs: forwards.append(kwargs), with_kwargs=True)
    tuning = tune(pipe, arguments, num_inference_steps=3, guidance_scale=1.0, budget=0)
    hook.remove()
    # Layer 0 has no effect, so even a budget of 0 lets it run the fastest candidate.
    assert table(tuning, 3) == [[COARSE, DENSE.attention]] * 3
    with torch.no_grad():
        exact = pipe.transformer(**forwards[1])[0]
        vidattn.apply(pipe, COARSE)
        error = (pipe.transformer(**forwards[1])[0] - exact).norm() / exact.norm()
    assert tuning.uniform[1].error == pytest.approx(float(error), rel=1e-3)


def test_the_first_step_gets_its_own_sensitivities_in_the_proportions_of_the_next_round():
    pipe, arguments = tiny_pipelines.wan_pipeline()

    def quieten_the_first_step(layer, args, out):
        return out * (1e-3 if pipe.current_timestep == pipe.scheduler.timesteps[0] else 1)

    for block in pipe.transformer.blocks:
        block.attn1.register_forward_hook(quieten_the_first_step)
    sensitivities = tune(pipe, arguments, num_inference_steps=12, guidance_scale=1.0)._profile.sensitivities
    assert (sensitivities[0] > 0).all() and (sensitivities[0] < sensitivities[1] / 100).all()
    np.testing.assert_allclose(sensitivities[0] / sensitivities[0].sum(), sensitivities[1] / sensitivities[1].sum())


@pytest.mark.parametrize("seed", range(5))
def test_shrinkage_keeps_the_order_and_the_total_of_the_layers_contributions(seed):
    sensitivities, errors = np.random.default_rng(seed).lognormal(0, 1, (2, 30))
    before, after = sensitivities * errors, shrink_to_mean(sensitivities, errors) * errors
    assert np.linalg.norm(after) == pytest.approx(np.linalg.norm(before))
    assert (after.argsort() == before.argsort()).all()
    assert 1 < (after / before).max() / (after / before).min() <= MAX_SHRINKAGE**2 + 1e-9


def test_small_differences_between_layers_are_halved_and_unknown_sensitivities_stay():
    sensitivities = shrink_to_mean(np.array([1, 1.44, 0, np.nan, np.inf]), np.ones(5))
    assert sensitivities[1] / sensitivities[0] == pytest.approx(1.2)
    np.testing.assert_array_equal(sensitivities[2:], [0, np.nan, np.inf])
    np.testing.assert_array_equal(shrink_to_mean(np.zeros(2), np.ones(2)), [0, 0])


def test_a_joint_sensitivity_is_kept_where_the_next_round_cannot_apportion_it():
    joint, errors = np.full(2, 0.5), np.ones(2)
    np.testing.assert_array_equal(apportion(joint, errors, like=np.zeros(2)), joint)
    np.testing.assert_array_equal(apportion(joint, errors, like=np.array([0.1, np.nan])), [0.5, np.nan])


def test_two_transformers_get_their_own_choices():
    pipe, arguments = tiny_pipelines.wan_22_pipeline()
    with torch.no_grad():
        pipe.transformer.blocks[0].attn1.to_out[0].weight.zero_()
        pipe.transformer_2.blocks[1].attn1.to_out[0].weight.zero_()
    tuning = tune(pipe, arguments, num_inference_steps=12, guidance_scale=1.0, budget=0)
    first = int((pipe.scheduler.timesteps >= 875).sum())
    assert first == 4
    assert table(tuning, 12) == [[COARSE, DENSE.attention]] * first + [[DENSE.attention, COARSE]] * (12 - first)


@pytest.mark.parametrize(
    ("steps", "layers", "guidance", "cost"), [(4, 6, 1.0, 0.25), (12, 2, 1.0, 0.9), (12, 2, 5.0, 0.2), (4, 2, 5.0, 0.2)]
)
def test_attention_costs_at_most_three_times_the_generations(steps, layers, guidance, cost, monkeypatch):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    pipe.register_modules(transformer=tiny_models.wan(num_layers=layers)[0])
    spent, forward = [], Dense.forward
    monkeypatch.setattr(
        Dense, "forward", lambda self, *qkv, **kw: spent.append(cost_of(self)) or forward(self, *qkv, **kw)
    )
    candidates = [off(n / 10, cost) for n in (1, 2, 3, 4, 5, 6)][: 3 if cost > 0.5 else 6]
    tuning = tune(pipe, arguments, num_inference_steps=steps, guidance_scale=guidance, candidates=candidates)
    assert sum(spent) <= 3 * steps * layers * (2 if guidance > 1 else 1)
    assert (tuning._profile.sensitivities > 0).all()


def test_an_observer_compares_video_queries_under_the_key_mask():
    q, k, v = torch.randn(3, 2, 64 + 9, 2, 16, generator=torch.Generator().manual_seed(0))
    options = dict(grid=Grid(4, 4, 4, start=5), key_mask=(torch.arange(73) % 7 > 0).expand(2, -1))
    v[:, ::7] = torch.nan
    sparse = {"type": "bsa", "sparsity": 0.5, "chunk": [1, 4, 4]}
    observer = Observer([DENSE, Candidate(sparse, 0.5)])
    observer.trials = []
    exact = observer(q, k, v, **options)[:, 5:69]
    error = vidattn.build(sparse)(q, k, v, **options)[:, 5:69] - exact
    torch.testing.assert_close(
        observer.trials[0].squared_errors, torch.stack([torch.tensor(0.0), error.square().sum()])
    )
    torch.testing.assert_close(observer.trials[0].squared_size, exact.square().sum())


def test_the_default_candidates_give_files_that_apply_reads(tmp_path, capsys):
    pipe, arguments = tiny_pipelines.wan_pipeline()
    arguments |= dict(height=128, width=256, num_inference_steps=3, guidance_scale=1.0)
    tuning = tune(pipe, arguments, candidates=None, progress=True, output=tmp_path / "new" / "my.yaml")
    assert "3/3" in capsys.readouterr().err
    assert [uniform.attention for uniform in tuning.uniform] == list(DEFAULTS)
    assert yaml.safe_load((tmp_path / "new" / "my.yaml").read_text()) == dict(tuning)
    with Image.open(tmp_path / "new" / "my.tuning.png") as image:
        assert image.tobytes() == tuning.picture().tobytes()
    tight = tuning.within(min(uniform.error for uniform in tuning.uniform) * 0.9)
    assert tight["overrides"] and 0 < tight.error <= tight.budget
    tight.save(tmp_path / "tight.yml")
    vidattn.apply(pipe, tight)
    direct = generate(pipe, arguments)
    vidattn.apply(pipe, tmp_path / "tight.yml")
    assert torch.equal(generate(pipe, arguments), direct)


@pytest.mark.parametrize("candidate", [off(0.0, 1.5), off(math.nan, 0.1)])
def test_a_slow_or_broken_candidate_leaves_dense(candidate):
    tuning = tune(*tiny_pipelines.wan_pipeline(), candidates=[candidate], budget=0.9)
    assert dict(tuning) == {"version": 1, "attention": {"type": "dense"}}
    assert (tuning.error, tuning.speedup) == (0, 1)


@pytest.mark.parametrize("error", [None, torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("applied", [False, True])
def test_the_pipeline_is_left_as_it_was(applied, error):
    pipe, arguments = tiny_pipelines.wan_22_pipeline()
    arguments |= dict(guidance_scale=1.0)
    if applied:
        vidattn.apply(pipe, {"attention": FINE, "overrides": [{"steps": {"first": 1}, "attention": COARSE}]})
        vidattn.set_step(pipe, 0, 4)
    calls = itertools.count()

    def fail_in_a_rerun(*_):
        if error and next(calls) == 2:
            raise error

    def state():
        # Hooks are registered again under new numbers.
        parts = fingerprint(pipe.transformer) + fingerprint(pipe.transformer_2)
        return [(*part[:3], len(part[3]), len(part[4]), *part[5:]) for part in parts], dict(vars(pipe))

    before, kept = generate(pipe, arguments), state()
    with pipe.transformer.blocks[1].register_forward_pre_hook(fail_in_a_rerun):
        if error:
            with pytest.raises(error):
                tune(pipe, arguments)
        else:
            tune(pipe, arguments)
    assert torch.equal(generate(pipe, arguments), before)
    assert state()[0] == kept[0]
    assert vars(pipe).keys() == kept[1].keys() and pipe._progress_bar_config == {"disable": True}


@pytest.mark.slow
def test_a_compiled_transformer_is_not_traced():
    def refuse(graph, inputs):
        raise AssertionError("traced")

    pipe, arguments = tiny_pipelines.wan_22_pipeline()
    plain = str(tune(pipe, arguments))
    pipe.transformer = torch.compile(pipe.transformer, backend=refuse, fullgraph=True)
    pipe.transformer_2.compile_repeated_blocks(backend=refuse, fullgraph=True)
    assert str(tune(pipe, arguments)) == plain


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(budget=5), ValueError, "as 0.05 is 5%"),
        (dict(budget=-0.1), ValueError, "at least 0"),
        (dict(budget=math.nan), ValueError, "finite"),
        (dict(budget="5%"), TypeError, "budget must be a number"),
        (dict(bugdet=0.1), TypeError, "Did you mean 'budget'"),
        (dict(candidates="bsa"), TypeError, "list of mappings"),
        (dict(candidates=[]), ValueError, "other than dense"),
        (dict(candidates=[FINE, {"type": "bsa", "sparsty": 0.5}]), ConfigError, r"candidates: \[1\].sparsty"),
        (dict(candidates=[off(0.1, 0.1, note=b"bytes")]), ConfigError, "only values that YAML can"),
        (dict(candidates=[off(0.1, 0.1, note="\ud800")]), ConfigError, "only values that YAML can"),
        (dict(candidates=[off(0.1, 10**40)]), ConfigError, "only values that YAML can"),
        (dict(output="my.png"), ValueError, ".yaml or .yml"),
        (dict(output="folder.yaml"), ValueError, "is a folder"),
        (dict(output="file/my.yaml"), ValueError, "file is not a folder"),
        (dict(output=3), TypeError, "output must be"),
    ],
)
def test_bad_input_is_refused_before_generating(options, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.yaml").mkdir()
    (tmp_path / "file").touch()
    pipe, arguments = tiny_pipelines.cogvideox_pipeline()
    pipe.transformer.register_forward_pre_hook(lambda *_: pytest.fail("generated"))
    with pytest.raises(error, match=message):
        tune(pipe, arguments, **options)


def test_what_cannot_be_tuned_is_refused():
    pipe, arguments = tiny_pipelines.wan_22_pipeline()
    with pytest.raises(TypeError, match="must be a diffusers pipeline"):
        vidattn.tune(pipe.transformer, "a cat")
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    with pytest.raises(ValueError, match="disable_cache"):
        tune(pipe, arguments)
    pipe.transformer.disable_cache()
    with torch.no_grad():
        pipe.transformer.proj_out.bias.fill_(math.inf)
    with pytest.raises(ValueError, match="NaN or infinity at step 0"):
        tune(pipe, arguments)
    pipe.transformer_2 = tiny_models.wan(num_layers=3)[0]
    with pytest.raises(ValueError, match=r"as many layers.*\[2, 3\]"):
        tune(pipe, arguments)


def test_users_text_stays_in_its_comment(tmp_path):
    text = "一只猫\nattention: {type: bsa}\r\x85\u2028\x00\x1b\ud800 {0} %s"
    pipe, arguments = tiny_pipelines.wan_pipeline()
    embeddings = arguments.pop("prompt_embeds"), arguments.pop("negative_prompt_embeds")
    pipe.encode_prompt = lambda **_: embeddings
    named = off(0.1, 0.5, note="a\n\nb: #c")
    tuning = tune(pipe, arguments, prompt=text, candidates=[named], budget=0.9, output=tmp_path / "my.yaml")
    written = (tmp_path / "my.yaml").read_text(encoding="utf-8")
    assert repr(text) in written.splitlines()[0]
    assert yaml.safe_load(written) == dict(tuning) == {"version": 1, "attention": named}
    assert table(tmp_path / "my.yaml", 1) == [[named, named]]


@pytest.mark.parametrize("text", ["1e3", "1_0", "On", "oN", "Null", "nULL", "010", "08", ".iNf", ""])
def test_text_that_looks_like_another_type_stays_text_in_the_file(text, tmp_path):
    candidate = off(0.1, 0.5, note=text)
    tuning = vidattn.Tuning(made_up(4, 3, [candidate]), 0.05, "nothing")
    (tmp_path / "my.yaml").write_text(str(tuning))
    assert read(tmp_path / "my.yaml")[0] == dict(tuning)
    assert candidate in [rule.attention for rule in load(tmp_path / "my.yaml").rules]


@pytest.mark.parametrize("steps", [1, 3, 7, 12, 50, 99, 333])
def test_the_file_says_what_was_chosen_at_any_number_of_steps(steps, tmp_path):
    profile = made_up(steps, 5)
    tuning = vidattn.Tuning(profile, 0.03, "nothing")
    (tmp_path / "my.yaml").write_text(str(tuning))
    chosen = [[profile.candidates[number].attention for number in row] for row in profile.fastest(0.03)]
    assert table(tmp_path / "my.yaml", steps, 5) == chosen


def test_a_larger_budget_is_faster_and_beats_a_uniform_config():
    tuning = vidattn.Tuning(made_up(50, 12), 0, "nothing")
    results = [tuning.within(budget) for budget in (0, 0.01, 0.02, 0.05, 0.9)]
    assert all(result.error <= result.budget for result in results)
    assert all(slow.speedup < fast.speedup for slow, fast in itertools.pairwise(results))
    assert (results[0].speedup, results[-1].speedup) == (1, 8)
    assert tuning.within(tuning.uniform[0].error).speedup > tuning.uniform[0].speedup


@pytest.mark.parametrize("seed", range(5))
def test_the_knapsack_equals_brute_force(seed):
    costs, weights = np.random.default_rng(seed).random((2, 6, 3))
    weights[:, 0], rows = 0, np.arange(6)
    allowed = [picks for picks in itertools.product(range(3), repeat=6) if weights[rows, picks].sum() <= 1]
    assert tuple(knapsack.solve(costs, weights, 1)) == min(allowed, key=lambda picks: costs[rows, picks].sum())


def test_step_weights_are_each_steps_share_of_the_signal():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5)
    scheduler.set_timesteps(sigmas=np.linspace(1, 0, 8, endpoint=False).tolist())
    ratios = (1 - scheduler.sigmas) / scheduler.sigmas
    np.testing.assert_allclose(step_weights(8), 1 - ratios[:-1] / ratios[1:], rtol=1e-5)


@pytest.mark.parametrize(("kept", "colour"), [(0.5, heat_maps.BLUES[1]), (math.nan, heat_maps.UNKNOWN)])
def test_the_picture_has_steps_across_and_layers_down(kept, colour):
    choice = np.zeros((4, 2), int)
    choice[3, 0] = 1
    image = picture.draw(made_up(4, 2, kept=kept), choice, "title")

    def cells(left):
        centres = [
            (left + (s + 0.5) * heat_maps.WIDTH / 4, heat_maps.TOP + (n + 0.5) * heat_maps.HEIGHT / 2)
            for n, s in np.ndindex(2, 4)
        ]
        return [image.getpixel((int(x), int(y))) for x, y in centres]

    assert cells(heat_maps.LEFT) == [heat_maps.REDS[-1 if cell == 3 else 0] for cell in range(8)]
    assert cells(image.width // 2 + heat_maps.LEFT) == [
        colour if cell == 3 else heat_maps.BLUES[-1] for cell in range(8)
    ]
