"""Each supported model through its pipelines: the grid and the step of every forward, and the result against stock."""

import contextlib
import functools
import re
from pathlib import Path

import diffusers
import pytest
import torch
from torch.nn import functional as F

import vidattn
from tests.pipelines import CASES
from vidattn.diffusers.models.families import FAMILIES
from vidattn.variants.registry import VARIANTS

pytestmark = [pytest.mark.no_gpu, pytest.mark.slow]

every_case = pytest.mark.parametrize("name", CASES)

MOST_STEPS = 8
FORWARDS = []  # For each forward so far, the set of what its layers noted.


def marks(grid):
    """Picks one token in each frame, at a place that differs from frame to frame."""
    area = grid.height * grid.width
    return F.one_hot((7 * torch.arange(grid.frames) + 1) % area, area).bool().view(grid[:3])


class Probe(vidattn.Attention):
    """Dense attention that notes its grid and its keys.

    In the forward numbered `spoil`, it spoils the context and the `marks`. With `check`, it also runs a sparse variant
    that keeps every block, and compares.
    """

    def __init__(self, step: int | None = None, left: int | None = None, spoil: int | None = None, check: bool = False):
        super().__init__()
        self.dense = vidattn.build({"type": "dense"})
        self.every_block = vidattn.build({"type": "bsa", "sparsity": 0}) if check else None
        self.notes, self.spoil = dict(step=step, left=left), spoil

    def forward(self, q, k, v, **options):
        grid, out = options["grid"], self.dense(q, k, v, **options)
        FORWARDS[-1] |= {(name, value) for name, value in (self.notes | dict(grid=grid)).items() if value is not None}
        if self.every_block is not None:
            torch.testing.assert_close(self.every_block(q, k, v, **options), out)
        if self.spoil != len(FORWARDS) - 1:
            return out
        spoiled = torch.ones(q.shape[1], dtype=torch.bool)
        spoiled[grid.start : grid.start + grid.tokens] = marks(grid).flatten()
        return out + 100 * spoiled[:, None, None]


def probe(**keys):
    return {"type": "probe", **keys}


# The first layer notes the step, and the last one how many are left. Their sum is the total.
BY_STEP = {
    "attention": probe(),
    "overrides": [
        *({"steps": {"from": n}, "layers": [0], "attention": probe(step=n)} for n in range(MOST_STEPS)),
        *({"steps": {"last": n}, "layers": [-1], "attention": probe(left=n)} for n in range(MOST_STEPS, 0, -1)),
    ],
}


@pytest.fixture(autouse=True)
def _probe(monkeypatch):
    monkeypatch.setitem(VARIANTS, "probe", Probe)


@functools.cache
def built(name):
    return CASES[name]()


@functools.cache
def stock(name):
    latents = built(name).generate()
    assert latents.isfinite().all()
    return latents


@contextlib.contextmanager
def applied(case, config):
    FORWARDS.clear()
    vidattn.apply(case.pipe, config)
    hooks = [model.register_forward_pre_hook(lambda *_: FORWARDS.append(set())) for model in case.transformers()]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        vidattn.remove(case.pipe)


def noted(name):
    """Lists the one value of `name` that the layers of each forward noted."""
    values = [[value for key, value in notes if key == name] for notes in FORWARDS]
    assert [len(each) for each in values] == [1] * len(values), f"{name}: {values}"
    return [each[0] for each in values]


@every_case
def test_the_grid_is_where_the_returned_video_comes_from(name):
    """Spoils tokens in the last layer, which no other token then sees, and finds them in the pipeline's result."""
    case, plain = built(name), stock(name)
    spoil = probe(spoil=case.traced % len(case.forwards))
    with applied(case, {"attention": probe(), "overrides": [{"layers": [-1], "attention": spoil}]}):
        spoiled = case.generate()
    assert noted("grid") == [forward.grid for forward in case.forwards]
    grid = case.forwards[case.traced].grid
    change = (case.part(spoiled) - case.part(plain)).abs().amax(0)
    change = F.max_pool2d(change, change.shape[1] // grid.height)
    # Guidance that rescales the whole video moves the other patches a little too.
    stands_out = change > change.amax((1, 2), keepdim=True) / 2
    assert stands_out.tolist() == marks(grid)[-len(change) :].tolist()


@every_case
def test_exact_attention_gives_the_stock_video(name):
    """The sparse kernel is compared call by call: Kandinsky 5 rounds to bf16 inside, which magnifies any difference."""
    case, plain = built(name), stock(name)
    config = {"attention": probe(), "overrides": [{"layers": [0], "attention": probe(check=True)}]}
    with applied(case, config), vidattn.record() as calls:
        assert torch.equal(case.generate(), plain)
    assert sum((call.kernel, call.kept) == ("pytorch", 1) for call in calls) >= len(case.forwards)


@every_case
def test_each_forward_gets_its_step_or_an_error(name):
    case = built(name)
    with applied(case, BY_STEP):
        if case.forwards[0].step is None:
            with pytest.raises(vidattn.ConfigError, match="the step is unknown"):
                case.generate()
            return
        case.generate()
    seen = [(step, step + left) for step, left in zip(noted("step"), noted("left"), strict=True)]
    assert seen == [(forward.step, forward.total) for forward in case.forwards]


@pytest.mark.parametrize(
    ("name", "steps"),
    [("cosmos_2_image", 35), ("cosmos_25", 36), ("kandinsky_5", 50), ("ltx_modular", 50), ("mochi", 64)],
)
def test_steps_are_told_apart_in_bf16_on_a_schedule_of_full_length(name, steps):
    """These pipelines round the timestep or give the model a function of it, so neighbours come close or collide."""
    case = CASES[name]()
    model = case.pipe.transformer
    for path, parameter in model.named_parameters():  # as `from_pretrained` casts them
        if set(path.split(".")).isdisjoint(model._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.bfloat16()
    arguments = {key: x.bfloat16() for key, x in case.arguments.items() if "embeds" in key}
    rules = [{"steps": {"from": n}, "layers": [0], "attention": probe(step=n)} for n in range(steps)]
    with applied(case, {"attention": probe(), "overrides": rules}):
        case.generate(**arguments, num_inference_steps=steps)
    calls = sum(forward.step == 0 for forward in case.forwards)
    assert noted("step") == [step for step in range(steps) for _ in range(calls)]


def supported_pipelines():
    """Reads diffusers' source, as importing all its pipelines is slow and some need other packages."""
    root, family = Path(diffusers.__file__).parent, "|".join(FAMILIES)
    found = set()
    for path in root.glob("pipelines/*/pipeline_*.py"):
        if re.search(rf"transformer: ({family})\b", source := path.read_text(encoding="utf-8")):
            found |= set(re.findall(r"^class (\w+Pipeline)\(", source, re.MULTILINE))
    for path in root.glob("modular_pipelines/*/modular_blocks*.py"):
        if re.search(rf"transformer \(`({family})`\)", source := path.read_text(encoding="utf-8")):
            found |= set(re.findall(r"^class (\w+Blocks)\(", source, re.MULTILINE))
    return found & set(dir(diffusers))


def test_every_pipeline_of_a_supported_model_has_a_case():
    tested = {type(getattr(built(name).pipe, "blocks", built(name).pipe)).__name__ for name in CASES}
    assert supported_pipelines() == tested | {"EasyAnimateControlPipeline"}
    assert {type(model).__name__ for name in CASES for model in built(name).transformers()} == FAMILIES.keys()


def test_the_one_pipeline_without_a_case_fails_in_stock_diffusers():
    case = built("easyanimate")
    with pytest.raises(TypeError, match="unexpected keyword argument 'text_encoder_index'"):
        case._replace(pipe=diffusers.EasyAnimateControlPipeline(**case.pipe.components)).generate()
