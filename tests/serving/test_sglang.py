"""The host in SGLang, against a stand-in. `make test-serving` runs it in the real engine."""

import functools
import gc
import weakref
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

import vidattn
from tests.serving import sglang_stand_in as stand_in
from tests.serving.cases import AUTO, BSA, DIM, LAYERS, RULES, STEPS, expected, noise
from tests.serving.sglang_stand_in import Ltx2, MiniMaxH3, Wan
from vidattn.backends import readiness
from vidattn.config.saved import CONFIG, FORMAT, WEIGHTS
from vidattn.serving import plugins
from vidattn.serving.host import current_forward
from vidattn.serving.sglang import hooks, layers
from vidattn.serving.sglang.ranks import ranks
from vidattn.variants import Cluster

pytestmark = pytest.mark.no_gpu

ALL_CALLS = LAYERS * STEPS * 2
VSA = {"type": "vsa", "sparsity": 0.5}


@pytest.fixture
def new_engine(monkeypatch):
    ranks.cache_clear()
    layers.hook_packed_attention.cache_clear()
    return functools.partial(stand_in.Engine, monkeypatch)


@pytest.fixture
def start(new_engine, configure):
    def started(config, **counts):
        configure(config)
        (engine := new_engine(**counts)).start(plugins.sglang)
        return engine

    return started


@pytest.mark.parametrize("sp", [1, 2])
@pytest.mark.parametrize("family", stand_in.FAMILIES)
def test_each_family_gets_its_layer_step_and_grid(family, sp, start, said):
    engine, x = start(RULES, sp=sp), noise(family.tokens)
    torch.testing.assert_close(engine.serve(family, x), expected(RULES, x, family.grid))
    assert engine.own_calls == 0
    assert {message.split(" from ")[0] for message in said()} == {"vidattn runs bsa"} and family.name in said()[0]


@pytest.mark.parametrize("config", [AUTO, {"type": "cluster", "reuse": 2}])
def test_guidance_branches_share_their_choices(config, start):
    torch.testing.assert_close(start(config).serve(Wan, noise()), expected(config, noise()))


@pytest.mark.slow
def test_a_compiled_model_follows_the_steps(start):
    engine = start(RULES)
    (model := engine.load(Wan)).compile(backend="eager")
    torch.testing.assert_close(engine.on_each_rank(lambda: engine.generate(model, noise())), expected(RULES, noise()))


def test_a_distilled_stage_has_steps_of_its_own(start):
    engine = start(RULES)
    engine.arguments.pipeline_config = SimpleNamespace(dmd_denoising_steps=[1000, 757, 522])
    out = engine.serve(Wan, noise(), stage="DmdDenoisingStage", timesteps=50)
    torch.testing.assert_close(out, expected(RULES, noise()))


def test_a_worker_for_comfyui_does_not_take_a_requests_one_timestep_for_the_schedule(start, said):
    engine = start(RULES)
    engine.arguments.comfyui_mode = True
    torch.testing.assert_close(engine.serve(Wan, noise()), expected("dense", noise()))
    assert "their step is unknown" in said()[-1]


def test_a_short_video_stays_with_the_engine_and_that_is_said_once(start, said):
    engine = start("auto")
    torch.testing.assert_close(engine.serve(Wan, noise()), expected("dense", noise()))
    assert engine.own_calls == ALL_CALLS
    assert said()[1:] == [
        "vidattn leaves some calls of WanTransformer3DModel to SGLang, as the config makes them dense."
    ]


def test_a_call_that_was_timed_faster_dense_goes_to_the_back_end_without_its_padding(start, monkeypatch, said):
    monkeypatch.setattr(Cluster, "_prefers_stock", lambda *arguments: True)
    engine = start(AUTO, sp=2)
    torch.testing.assert_close(engine.serve(Wan, noise()), expected("dense", noise()))
    assert engine.own_calls and "faster dense" in said()[-1]


class Masked(Ltx2):
    hidden_keys = slice(3, 5)


class Prefixed(Wan):
    def attend(self, layer, q, k, v):
        return layer(q, k, v, q_prefix=q)


class Sparse(Wan):
    def new_layer(self):
        layer = super().new_layer()
        layer.backend = SimpleNamespace(is_sparse=True, name="SOL_ATTN")
        return layer


class Unknown(Wan):
    name = "CausalWanTransformer3DModel"


@pytest.mark.parametrize(
    ("family", "counts", "options", "why"),
    [
        (Unknown, {}, {}, "does not know that model"),
        (Wan, {"ring": 2}, {}, "no rank of a ring sees all the keys"),
        (Wan, {"tp": 4}, {}, "its 2 heads do not divide among 4 ranks"),
        (Wan, {}, {"timesteps": 0}, "their step is unknown"),
        (Masked, {}, {}, "their mask hides more than padding"),
        (Prefixed, {}, {}, "the argument q_prefix"),
        (Sparse, {}, {}, "a sparse back end, sol_attn"),
    ],
)
def test_what_cannot_be_served_is_left_to_the_engine_by_name(family, counts, options, why, start, said):
    engine = start(RULES, **counts)
    torch.testing.assert_close(engine.serve(family, noise(), **options), expected("dense", noise()))
    assert engine.own_calls == ALL_CALLS and sum(why in message for message in said()) == 1


def test_a_transformer_under_another_name_is_said_to_be_left(start, said):
    start("auto").load(Unknown, "video_dit")
    assert said() == ["vidattn leaves CausalWanTransformer3DModel to SGLang, as it does not know that model."]


@pytest.mark.parametrize(("config", "warnings"), [("auto", 1), (BSA, 0)])
def test_branches_on_different_ranks_are_named_if_the_config_would_share(config, warnings, start, said):
    start(config, guidance=2).load(Wan)
    assert sum("cannot share its choices" in message for message in said()) == warnings


def test_requests_that_take_turns_or_are_cancelled_do_not_disturb_each_other(start):
    """The other requests have the same seed, and run between two branches of a step."""
    engine, x = start(config := {"type": "cluster", "reuse": 2}), noise()
    model, results = engine.load(Wan), []

    def cancel(step):
        raise KeyboardInterrupt

    def others(step):
        with pytest.raises(KeyboardInterrupt):
            engine.generate(model, x, cancel)
        results.append(engine.generate(model, x))

    results.append(engine.on_each_rank(lambda: engine.generate(model, x, others)))
    torch.testing.assert_close(results, [expected(config, x)] * (STEPS + 1))


def test_nothing_is_left_of_a_thousand_requests(start, monkeypatch, said):
    engine, runs, attend = start(AUTO), weakref.WeakSet(), Cluster._attend
    model, calls = engine.load(Wan), iter(range(10**6))

    def cancelled_within_a_forward(self, *arguments):
        runs.add(current_forward().context.run)
        if next(calls) % 100 == 0:  # Now and then, a layer has left choices for the next branch.
            return attend(self, *arguments)
        raise KeyboardInterrupt

    def tensors_after(count):
        for _ in range(count):
            with pytest.raises(KeyboardInterrupt):
                engine.generate(model, noise())
        gc.collect()
        assert current_forward() is None and hooks._CURRENT.stage is None and not runs
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    monkeypatch.setattr(Cluster, "_attend", cancelled_within_a_forward)
    before, after = engine.on_each_rank(lambda: (tensors_after(1), tensors_after(1000)))
    assert after <= before and next(calls) > 1000 and len(said()) == 1


@pytest.fixture
def saved(tmp_path):
    """A folder as `vidattn.save` writes it, with other gates for each of two experts."""
    torch.manual_seed(0)
    tensors = {
        f"{transformer}.layers.{layer}.vsa_0.to_gate_compress.{name}": torch.randn(shape) / DIM
        for transformer in ("transformer", "transformer_2")
        for layer in range(LAYERS)
        for name, shape in {"weight": (DIM, DIM), "bias": (DIM,)}.items()
    }
    safetensors.torch.save_file(tensors, tmp_path / WEIGHTS, FORMAT)
    (tmp_path / CONFIG).write_text(f"attention: {VSA}")
    return tmp_path


def test_a_saved_folder_gives_each_expert_its_weights(saved, start):
    engine, names = start(saved), ["transformer", "transformer_2"]
    results = engine.on_each_rank(lambda: [engine.generate(engine.load(Wan, name), noise()) for name in names])
    torch.testing.assert_close(results, [expected(saved / CONFIG, noise(), transformer=name) for name in names])
    assert not torch.allclose(*results)


def test_rules_select_by_expert(start):
    engine = start({"attention": "dense", "overrides": [{"transformer": "transformer_2", "attention": BSA}]})
    names = ["transformer", "transformer_2"]
    results = engine.on_each_rank(lambda: [engine.generate(engine.load(Wan, name), noise()) for name in names])
    torch.testing.assert_close(results, [expected(config, noise()) for config in ("dense", BSA)])


@pytest.mark.parametrize(
    ("family", "component", "arguments", "name"),
    [
        (Ltx2, "transformer_2", {}, "transformer"),
        (MiniMaxH3, "transformer", {"model_subfolder": "FL2VA"}, "transformer"),
        (MiniMaxH3, "transformer_2", {"model_subfolder": "FL2VA"}, "transformer_ref"),
        (MiniMaxH3, "transformer", {"model_subfolder": "Ref2VA"}, "transformer_ref"),
        (MiniMaxH3, "transformer", {"model_path": "models/toy/Ref2VA/"}, "transformer_ref"),
    ],
)
def test_rules_call_a_transformer_what_diffusers_calls_it(family, component, arguments, name, start):
    engine = start({"attention": "dense", "overrides": [{"transformer": name, "attention": BSA}]})
    vars(engine.arguments).update(arguments)
    out = engine.on_each_rank(lambda: engine.generate(engine.load(family, component), noise(family.tokens)))
    torch.testing.assert_close(out, expected(BSA, noise(family.tokens), family.grid))


def test_a_variant_that_takes_hidden_states_is_refused_on_several_ranks(saved, start):
    with pytest.raises(ValueError, match="vsa takes hidden_states"):
        start(saved, sp=2).load(Wan)


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"attention": BSA, "overrides": [{"layers": [2], "attention": "dense"}]}, vidattn.ConfigError, "no layer 2"),
        ("fastwan", ValueError, f"no {WEIGHTS} was saved"),
    ],
)
def test_a_config_that_does_not_fit_stops_the_loading(config, error, message, start):
    with pytest.raises(error, match=message):
        start(config).load(Wan)


def test_kernels_that_cannot_be_built_stop_the_loading(start, monkeypatch):
    monkeypatch.setattr(readiness, "fault", lambda device: "Triton cannot compile")
    with pytest.raises(readiness.KernelsUnavailable):
        start("auto").load(Wan)


def test_breakable_graphs_are_off_by_default_and_refused_if_asked_for(start):
    engine = start("auto")
    assert engine.find("server_args.server_args.ServerArgs")()._breakable_cuda_graph_default() is False
    engine.arguments.enable_breakable_cuda_graph = True
    with pytest.raises(ValueError, match="--enable-breakable-cuda-graph"):
        engine.load(Wan)


@pytest.mark.parametrize("config", ["atuo", {"preset": "auto", "sparsity": 3}])
def test_a_wrong_config_is_no_exception_that_the_engine_could_swallow(config, start):
    with pytest.raises(SystemExit, match=r"vidattn cannot start: .*(Did you mean|sparsity)"):
        start(config)


def test_an_engine_whose_hooks_have_changed_is_refused(new_engine, configure):
    configure("auto")
    layer = (engine := new_engine()).find("layers.attention.layer.USPAttention")
    del layer.forward_qk_filled
    with pytest.raises(SystemExit, match=r"not recognise this version of SGLang.*forward_qk_filled cannot be loaded"):
        engine.start(plugins.sglang)
    layer.forward = lambda self, q, k, v, attn_mask, attn_mask_meta: None
    with pytest.raises(SystemExit, match="forward takes no seq_lens"):
        engine.start(plugins.sglang)


def test_a_model_whose_layers_have_moved_is_refused(start):
    with pytest.raises(RuntimeError, match="its WanTransformer3DModel has changed"):
        start("auto").load(Ltx2, name=Wan.name)
