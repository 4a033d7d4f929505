"""What a comparison times, how often it generates, and the q, k and v that it saves."""

import time

import numpy as np
import pytest
import torch

import vidattn
from tests.pipelines import CASES
from vidattn.comparing import sampler
from vidattn.comparing.comparison import Comparison
from vidattn.recording import calls, is_measuring
from vidattn.recording.samples import load_samples
from vidattn.variants.registry import VARIANTS

pytestmark = pytest.mark.no_gpu

SPARSE = {"type": "bsa", "sparsity": 0.75, "chunk": [1, 4, 4]}


def comparison_of(name="wan", changes=(), **options):
    case = CASES[name]()
    return Comparison(case.pipe, case.arguments | dict(changes), **options)


def test_only_the_forwards_are_timed_without_compiling_probes_or_copies(tmp_path, monkeypatch):
    """The clock moves by a second in each forward, and by a thousand in all that must not count."""
    comparison, clock, compiled = comparison_of(), [0.0], set()

    def tick(seconds):
        clock[0] += seconds

    def slowed(function):
        return lambda *arguments, **options: tick(1000) or function(*arguments, **options)

    class Compiling(vidattn.variants.Dense):
        def forward(self, q, k, v, **options):
            tick(1000 * (self not in compiled))
            compiled.add(self)
            return super().forward(q, k, v, **options)

    monkeypatch.setitem(VARIANTS, "compiling", Compiling)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    for owner, name in [(calls, "estimate_error"), (sampler, "_some_heads"), (comparison.pipe.vae, "decode")]:
        monkeypatch.setattr(owner, name, slowed(getattr(owner, name)))
    first = iter([1000])
    comparison.pipe.transformer.blocks[0].register_forward_hook(lambda *_: tick(next(first, 1)))
    assert comparison.stock(qkv=tmp_path / "qkv").seconds == 8
    late = {"attention": "dense", "overrides": [{"steps": {"last": 1}, "attention": "compiling"}]}
    result = comparison.run("late", late)
    assert (result.seconds, result.speedup, len(compiled)) == (8, 1, 2)


@pytest.mark.parametrize(("dense_steps", "measured"), [("20%", 5), (6, 8)])
def test_errors_come_from_a_short_run_if_that_has_every_stage(dense_steps, measured):
    comparison, forwards = comparison_of(changes={"num_inference_steps": 8, "guidance_scale": 1}, error_steps=5), []
    comparison.pipe.transformer.register_forward_pre_hook(lambda *_: forwards.append(is_measuring()))
    comparison.stock()
    rule = {"steps": {"first": dense_steps}, "attention": "dense"}
    result = comparison.run("x", {"attention": SPARSE, "overrides": [rule]})
    assert forwards == [False] * (1 + 8) + [True] * measured + [False] * 8
    assert {call.kernel for call in result.calls} == {"sdpa", "pytorch"}
    assert bool(result.notes) == (measured == 5)


def test_probes_that_run_out_of_memory_cost_only_the_errors(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    comparison = comparison_of(changes={"num_inference_steps": 1})
    comparison.stock()
    monkeypatch.setattr(calls, "estimate_error", no_room)
    result = comparison.run("x", SPARSE)
    assert result.errors is None and 10 < result.psnr < np.inf and "ran out of memory" in result.notes[0]


def test_each_seed_is_held_against_its_own_stock_video():
    scores = []
    for seeds in ([3], [4], [3, 4]):
        comparison = comparison_of("ltx_image", {"num_inference_steps": 2}, seeds=seeds)
        comparison.stock()
        scores.append(comparison.run("x", SPARSE).psnr)
    assert scores[0] != scores[1] and scores[2] == pytest.approx(np.mean(scores[:2]))
    assert comparison.run("x", "dense").psnr == np.inf


def test_the_samples_are_the_stock_runs_own_from_both_transformers(tmp_path, monkeypatch):
    comparison, seen, sdpa = comparison_of("wan_22"), [], torch.nn.functional.scaled_dot_product_attention

    def watched(query, key, value, *others, **options):
        if query.shape == key.shape:
            seen.append(torch.stack([query, key, value]).transpose(2, 3))
        return sdpa(query, key, value, *others, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
        plain = comparison.stock()
    monkeypatch.setattr(sampler, "MAX_BYTES", sampler.LAYERS * sampler.STEPS * seen[0].nbytes // 2)
    assert np.array_equal(comparison.stock(qkv=tmp_path / "qkv").clip.video, plain.clip.video)
    samples = load_samples(tmp_path / "qkv")
    assert [sample[4:7] for sample in samples] == [(0, 1, 4), (1, 1, 4), (0, 3, 4), (1, 3, 4)]
    for sample in samples:  # After the warm-up's two calls, each step has two forwards of two layers.
        assert torch.equal(torch.stack(sample[:3]), seen[2 + 4 * sample.step + sample.layer][:, :, :, 1:])
        assert sample.grid.tokens == sample.q.shape[1]


def test_wan_14bs_samples_take_at_most_a_gibibyte():
    q = torch.zeros((), dtype=torch.bfloat16).expand(1, 21 * 45 * 80, 40, 128)
    kept = sampler._some_heads(q, q, q)
    assert kept[0].shape[2] == 3 and sampler.LAYERS * sampler.STEPS * sum(x.nbytes for x in kept) <= 2**30


def test_padded_text_is_left_out_of_the_samples(tmp_path):
    comparison_of("hunyuan", {"num_inference_steps": 1}).stock(qkv=tmp_path / "qkv")
    assert {x.shape[1] - sample.grid.tokens for sample in load_samples(tmp_path / "qkv") for x in sample[:3]} == {0}
