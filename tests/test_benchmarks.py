"""The parts of the benchmarks that run without a GPU."""

import itertools
import json
import math
import runpy
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import imageio.v2 as imageio
import pytest
import torch
from diffusers import WanTransformer3DModel
from PIL import Image
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend

import vidattn
from benchmarks import (
    calls,
    fidelity,
    footage,
    footage_train,
    older_gpus,
    peers,
    quality,
    refresh,
    rival,
    runs,
    shapes,
    timing,
    zoo,
)
from benchmarks.capture import capture
from tests.helpers import oracle, tiny_models, tiny_pipelines
from vidattn.variants import registry


@pytest.mark.parametrize("name", ["wan", "cogvideox"])
def test_capture_and_measure(name, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "VARIANTS", dict(registry.VARIANTS))
    pipe, arguments = tiny_pipelines.PIPELINES[name]()
    tensors = capture(pipe, {key: x for key, x in arguments.items() if key != "output_type"}, 1, 1, 1)
    assert tensors["q"].shape[:3] == tiny_models.GRID
    save_file(tensors, tmp_path / "tiny.safetensors")
    results = tmp_path / "results.json"
    monkeypatch.setattr(sys, "argv", ["", "error", str(tmp_path / "tiny.safetensors"), "--results", str(results)])
    quality.main()
    (column,) = json.loads(results.read_text()).values()
    # The tiny grid is one block, so every variant is exact but `cluster`, whose runs of keys are shorter.
    assert column["values"].keys() == quality.candidates(tiny_models.GRID).keys()
    assert all((error < 1e-3) != name.startswith("cluster") for name, error in column["values"].items())


def test_the_error_is_that_of_the_oracle(tmp_path, monkeypatch):
    """A grid of eight blocks, of which bsa keeps one. The second head has far less error than the first."""
    grid, results = (8, 8, 16), tmp_path / "results.json"
    q, k, v = oracle.inputs("cpu", 1024, size=16, dtype=torch.float32)
    v[:, :, 1] += 1
    save_file(
        {name: x.view(*grid, 2, 16) for name, x in zip("qkv", (q, k, v), strict=True)}, tmp_path / "x.safetensors"
    )
    monkeypatch.setattr(sys, "argv", ["", "error", str(tmp_path / "x.safetensors"), "--results", str(results)])
    quality.main()
    errors = json.loads(results.read_text())["x 8x8x16"]["values"]
    labels, exact = oracle.chunk_labels(grid, (4, 4, 8), 1024), [x.double() for x in (q, k, v)]
    dense = oracle.attention(*exact)
    for share in (0.125, 0.25):
        sparse = oracle.attention(*exact, oracle.bsa_allowed(q, k, labels, labels, 1 - share))
        by_head = [(sparse - dense)[:, :, head].norm() / dense[:, :, head].norm() for head in range(2)]
        assert errors[f"bsa @ {share}"] == pytest.approx(float(sum(by_head)) / 2, abs=1e-3)
    assert min(errors.values()) > 0.01


def test_the_kernels_beside_the_peers_compute_the_pattern():
    tensors = oracle.inputs(oracle.ANYWHERE, 256)
    keep = torch.tensor([[True, False], [True, True]], device=oracle.ANYWHERE).expand(1, 2, 2, 2)
    attend, permuted = peers.own(keep, 128, *tensors)
    allowed = keep.repeat_interleave(128, 2).repeat_interleave(128, 3)
    oracle.assert_matches(attend, partial(oracle.attention, allowed=allowed), permuted)


def test_saving_replaces_only_its_own_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "RESULTS", tmp_path)
    timing.save("x", {"a": {"ms": 1.0}, "b": {"ms": 2.0}})
    timing.save("x", {"a": {"ms": 1 / 3}})
    rows = json.loads((tmp_path / "x.json").read_text())
    assert rows == {name: {"ms": ms, "hardware": timing.hardware()} for name, ms in (("a", 0.33333), ("b", 2))}


def test_refresh_writes_every_file_of_results_and_names_what_failed(monkeypatch):
    started = []

    def run(command, cwd):
        started.append(command[2].removeprefix("benchmarks."))
        return subprocess.CompletedProcess(command, "run" in command)

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(timing, "hardware", str)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(sys, "argv", [""])
    with pytest.raises(SystemExit, match=r"not new: rival run$"):
        refresh.main()
    assert {path.stem for path in timing.RESULTS.glob("*.json")} <= set(started) == refresh.COMMANDS.keys()


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    "command",
    [
        *("cold_start", "memory", "older_gpus", "refresh", "runs", "shapes", "zoo", "tune wan"),
        *("bound time", "quality time", "peers time", "rival time"),
    ],
)
def test_a_missing_gpu_is_named(command, monkeypatch, capsys):
    module, *arguments = command.split()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["", *arguments])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module(f"benchmarks.{module}", run_name="__main__")
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan-5b", "hunyuan", "ltx", "cogvideox"])
def test_a_whole_run_takes_each_model_s_inputs_and_each_preset(name, monkeypatch):
    monkeypatch.setattr(runs, "time", SimpleNamespace(perf_counter=itertools.count(step=4).__next__))  # no repeats
    spec, small = runs.MODELS[name], dict(num_layers=1, num_attention_heads=1)
    if name == "ltx":
        small |= dict(cross_attention_dim=128, audio_num_attention_heads=1, audio_cross_attention_dim=64)
    model = runs.in_bf16(spec.build(**small))
    with vidattn.record() as recording:
        row = runs.compare(model, runs.prepared(spec.inputs(model.config, (2, 4, 4)), "cpu"), steps=2)
    assert len(recording) == 8 * len(runs.PRESETS) and {"auto ratio", "fast ratio"} < row.keys()


def test_a_peer_that_faults_leaves_our_rows_and_the_other_peer(monkeypatch):
    started = []

    def run(command):
        started.append(command[command.index("--peer") + 1 :])
        return subprocess.CompletedProcess(command, started[-1] == ["flash-attn-4"])

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(sys, "argv", ["", "time"])
    with pytest.raises(SystemExit, match="with flash-attn-4 failed"):
        peers.main()
    assert started == [["flash-attn-4"], ["flash-attn-4", "--alone"], ["fastvideo-kernel"]]


def test_the_stand_in_swaps_only_fp8_products():
    fp8, bf16 = "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32", "mma.sync.aligned.m16n8k16.row.col.f32.bf16"
    assert older_gpus.with_int8_for_fp8(f"{fp8} {bf16}") == f"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {bf16}"


def test_the_rival_gets_its_layouts_and_the_unpadded_scale(tmp_path, monkeypatch):
    """Exact attention stands in for each of its kernels, so only rounding remains."""
    seen = []

    def sol_attn(q, k, v, scale, **options):
        seen.append(options)
        return oracle.attention(q, k, v, scale=scale)

    kitchen = SimpleNamespace(int8_attention=torch.nn.functional.scaled_dot_product_attention, sol_attn=sol_attn)
    monkeypatch.setitem(sys.modules, "comfy_kitchen", kitchen)
    monkeypatch.setattr(registry, "VARIANTS", dict(registry.VARIANTS))
    monkeypatch.setattr(rival, "SETTINGS", [fidelity.Setting(steps=5, guidance=1, frames=1, seeds=1)])
    monkeypatch.setattr(timing, "RESULTS", tmp_path)
    rival.videos(footage.new_model(1, 2, 16, 16).requires_grad_(False))
    rows = json.loads((tmp_path / "rival.json").read_text())
    assert [row["PSNR"] > 100 for name, row in rows.items() if "comfy-kitchen" in name] == [True]
    assert seen == [{"tau": 1.3, "token_aug": 256}] * 4
    tensors = oracle.inputs("cpu", 64, size=16, dtype=torch.float32)
    torch.testing.assert_close(rival.Kitchen("int8_attention")(*tensors), oracle.attention(*tensors))


@pytest.mark.parametrize("name", [name for name in calls.CALLS if "dropout" not in name])
def test_a_call_that_skips_nothing_agrees_with_its_peer(name):
    """In so short a video, every variant but `cluster` keeps all keys."""
    shape = calls.Shape((4, 4, 4), heads=2, size=16, batch=2)
    call, tensors = calls.CALLS[name](shape), shape.inputs()
    ours, stock = call.ours(*tensors), call.stock(*tensors, backend=SDPBackend.MATH)
    share = calls.share_of(call, tensors)
    assert ours.shape == stock.shape and 0 < share <= 1
    if share == 1 and "softpick" not in name:
        assert (ours - stock).norm() < 0.06 * stock.norm()


def test_random_shapes_repeat_and_the_worst_come_first():
    drawn = list(shapes.cases(calls.CALLS, seed=1, draws=2))
    assert list(shapes.cases(["bsa"], seed=1, draws=2)) == [case for case in drawn if case[0] == "bsa"]
    assert all(shapes.TOKENS[scale][0] <= shape.tokens <= shapes.TOKENS[scale][1] for _, scale, shape in drawn)
    rows = {"a": {"share": 1, "forward ratio": 0.9}, "b": {"share": 0.1, "forward ratio": 8, "backward ratio": 2}}
    assert [line.split()[0] + line[-1] for line in shapes.worst(rows, 2)] == ["0.20b", "0.80b"]
    assert zoo.SHAPES.keys() <= calls.CALLS.keys()


@pytest.mark.slow
def test_the_footage_model_trains_and_its_videos_are_compared(tmp_path, monkeypatch):
    (clips := tmp_path / "clips").mkdir()
    frames = torch.randint(256, (5, 16, 16, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    imageio.mimwrite(clips / "0.mp4", list(frames.numpy()))
    for number in range(1, 8):
        (clips / f"{number}.mp4").write_bytes((clips / "0.mp4").read_bytes())
    monkeypatch.setattr(footage_train, "SCENE_SIZE", (34, 12, 16))
    monkeypatch.setattr(footage_train, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(torch, "set_float32_matmul_precision", str)
    monkeypatch.setattr(WanTransformer3DModel, "compile_repeated_blocks", lambda *_, **__: None)
    flags = ["--seconds", "3", "--batch", "1", "--sizes", "1", "2", "64", "32"]
    monkeypatch.setattr(sys, "argv", ["", str(clips), str(tmp_path / "model"), *flags])
    footage_train.main()
    assert footage.load(tmp_path / "model").proj_out.weight.any()

    monkeypatch.setattr(timing, "RESULTS", tmp_path)
    flags = f"auto dense --steps 4 --guidance 4 --frames 4 --seeds 2 --picture {tmp_path / 'x.png'}".split()
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "model"), *flags])
    fidelity.main()
    auto, dense = json.loads((tmp_path / "fidelity.json").read_text()).values()
    assert (dense["PSNR"], dense["SSIM"], dense["keys"]) == (math.inf, 1, 1)
    assert 20 < auto["worst PSNR"] <= auto["PSNR"] < math.inf and 0.2 < auto["keys"] < 0.3
    with Image.open(tmp_path / "x.png") as image:
        assert image.height == 2 * 2 * footage.SIDE
