"""The selectors `tokens` and `transformer`, through pipelines and transformers."""

import pytest
import torch
from torch.nn import functional as F

import vidattn
from tests.diffusers.probes import SEEN, SPARSE, as_short_default, fingerprint, marking, recording, run, tags
from tests.helpers import tiny_models
from tests.helpers.tiny_pipelines import PIPELINES, generate
from vidattn.diffusers.forward.sdpa import ReplaceSdpa


def dense_below(tokens, attention):
    return {"attention": attention, "overrides": [{"tokens": {"below": tokens}, "attention": "dense"}]}


@pytest.mark.parametrize("name", ["wan", "cogvideox", "hunyuan_15"])
def test_tokens_counts_the_call_s_queries_with_their_context(name):
    model, inputs = tiny_models.MODELS[name]()
    vidattn.apply(model, recording())
    run(model, inputs)
    queries = SEEN[0].q.shape[1]
    for limit, expected in ((queries, {"a"}), (queries + 1, set())):
        SEEN.clear()
        vidattn.apply(model, dense_below(limit, recording("a")))
        run(model, inputs)
        assert set(tags()) == expected


@pytest.mark.parametrize("name", ["wan", "cogvideox"])
def test_a_short_video_runs_as_stock_unless_it_is_recorded(name, monkeypatch):
    """Intercepting SDPA costs the host time, which a short video would show."""
    (model, inputs), intercepted, attend = tiny_models.MODELS[name](), [], ReplaceSdpa.attend
    stock = run(as_short_default(model), inputs)
    monkeypatch.setattr(ReplaceSdpa, "attend", lambda *args, **kwargs: intercepted.append(1) or attend(*args, **kwargs))
    vidattn.apply(model)
    vidattn.set_step(model, 5, 10)
    assert torch.equal(run(model, inputs), stock) and not intercepted
    with vidattn.record() as calls:
        assert torch.equal(run(model, inputs), stock)
    assert len(calls) == len(intercepted) > 0


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_short_video_compiles_to_stock_graphs_unless_it_is_recorded(whole):
    (model, inputs), targets = tiny_models.wan(), set()

    def backend(graph, _):
        targets.update(str(node.target) for node in graph.graph.nodes)
        return graph

    stock = run(model, inputs)
    vidattn.apply(model)
    vidattn.set_step(model, 5, 10)
    torch.compiler.reset()
    (model.compile if whole else model.compile_repeated_blocks)(backend=backend)
    assert torch.equal(run(model, inputs), stock)
    assert targets and not any("vidattn" in target for target in targets)
    with vidattn.record() as calls:
        assert torch.equal(run(model, inputs), stock)
    assert [call.kernel for call in calls] == ["sdpa"] * len(model.blocks)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(run(model, inputs), stock)


@pytest.mark.slow
def test_compiled_blocks_change_their_variant_with_the_size():
    model, inputs = tiny_models.wan()
    vidattn.apply(model, dense_below(100, marking(0.5)))
    x = inputs["hidden_states"]
    videos = [inputs | {"hidden_states": torch.cat([x] * count, 2)} for count in (1, 2, 3, 1)]
    expected = [run(model, each) for each in videos]
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    for each, result in zip(videos, expected, strict=True):
        torch.testing.assert_close(run(model, each), result)


@pytest.mark.parametrize("calls_sdpa", [False, True])
def test_a_size_rule_s_dense_runs_a_replaced_sdpa_once(calls_sdpa, monkeypatch):
    (model, inputs), sdpa = tiny_models.wan(), F.scaled_dot_product_attention

    def replacement(query, key, value, *arguments, **options):
        return 2 * sdpa(query, key, value, *arguments, **options) if calls_sdpa else query

    monkeypatch.setattr(F, "scaled_dot_product_attention", replacement)
    stock = run(model, inputs)
    vidattn.apply(model, dense_below(100, SPARSE))
    assert torch.equal(run(model, inputs), stock)


BY_TRANSFORMER = {
    "attention": recording("a"),
    "overrides": [{"transformer": "transformer_2", "layers": [0], "attention": recording("b")}],
}


def test_transformer_picks_one_of_wan_22_s_two():
    pipe, arguments = PIPELINES["wan_22"]()
    order = []
    pipe.transformer.register_forward_pre_hook(lambda *_: order.append("aa"))
    pipe.transformer_2.register_forward_pre_hook(lambda *_: order.append("ba"))
    pipe.transformer_2 = torch.nn.Sequential(inner := pipe.transformer_2)  # Any wrapper.
    vidattn.apply(pipe, BY_TRANSFORMER)
    pipe.transformer_2 = inner
    generate(pipe, arguments)
    assert set(order) == {"aa", "ba"} and tags() == "".join(order)


def test_a_transformer_that_the_pipeline_lacks_matches_nothing():
    pipe, arguments = PIPELINES["wan"]()
    vidattn.apply(pipe, BY_TRANSFORMER)
    generate(pipe, arguments)
    assert set(tags()) == {"a"}


def test_a_transformer_with_no_name_or_two_is_refused():
    pipe, _ = PIPELINES["wan_22"]()
    before = fingerprint(pipe.transformer)
    with pytest.raises(vidattn.ConfigError, match=r"overrides\[0\].transformer: .* without its pipeline"):
        vidattn.apply(pipe.transformer, BY_TRANSFORMER)
    pipe.transformer_2 = pipe.transformer
    with pytest.raises(vidattn.ConfigError, match="both transformer and transformer_2"):
        vidattn.apply(pipe, BY_TRANSFORMER)
    assert fingerprint(pipe.transformer) == before
