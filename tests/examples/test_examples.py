import os
import re
import subprocess
import sys

import diffusers
import imageio.v2 as imageio
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import vidattn
from tests import ROOT
from tests.helpers.examples import example
from vidattn.config.rules import load
from vidattn.config.writer import config_text
from vidattn.demo.pipeline import WEIGHTS_FILE, DemoPipeline
from vidattn.demo.shapes import BACKGROUND, COLOURS, DIRECTIONS, PROMPTS, ClipPainter, ClipSize, parse_prompt
from vidattn.pipelines.writing import GAP
from vidattn.training.muon import BatchedMuon

generate, train = example("generate"), example("train")
KERNEL = "triton" if torch.cuda.is_available() else "pytorch"  # The demo model runs in fp32.
# 256 tokens: two blocks, so that sparse attention differs from dense.
SMALL_CLIPS = ["--frames", 4, "--height", 32, "--width", 32]
SMALL_MODEL = ["--layers", 2, "--heads", 1]
SHORT_RUN = ["--batch", 2, "--held-out", 4]
WAN_CALL = ["--frames", 13, "--height", 128, "--width", 128, "--steps", 2]


def run(script, *argv):
    script.main([str(argument) for argument in argv])


def figure(label, text):
    return float(re.search(rf"{label} (\S+)", text)[1])


def read_mp4(path):
    with imageio.get_reader(path) as reader:
        return np.stack(list(reader.iter_data()))


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    run(train, *SMALL_CLIPS, *SMALL_MODEL, *SHORT_RUN, "--steps", 30, "--output", folder)
    return folder


@pytest.fixture(scope="module")
def wan_folder(tmp_path_factory):
    torch.manual_seed(0)
    words = ["<pad>", "<unk>", "a", "cat", "dog"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    text_config = transformers.UMT5Config(vocab_size=len(words), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    pipe = diffusers.WanPipeline(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>"),
        text_encoder=transformers.UMT5EncoderModel(text_config),
        vae=diffusers.AutoencoderKLWan(
            base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
        ),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=32,
            in_channels=4,
            out_channels=4,
            text_dim=16,
            freq_dim=16,
            ffn_dim=64,
            num_layers=2,
        ),
    )
    folder = tmp_path_factory.mktemp("wan")
    pipe.save_pretrained(folder)
    return folder


def test_drawn_clips_show_their_prompts():
    painter = ClipPainter(ClipSize(3, 64, 64), torch.Generator().manual_seed(0))
    clips = painter.draw(painter.labels) / 2 + 0.5
    for prompt, clip in zip(PROMPTS, clips.permute(0, 2, 3, 4, 1).numpy(), strict=True):
        _, colour, shape, _, direction = prompt.split()
        inside = np.abs(clip - COLOURS[colour]).max(-1) < 0.3
        first, last = np.argwhere(inside[0]), np.argwhere(inside[-1])
        assert (last.mean(0) - first.mean(0))[::-1] == pytest.approx(25.6 * np.array(DIRECTIONS[direction]), abs=1)
        share_of_box = len(first) / np.prod(np.ptp(first, axis=0) + 1)
        assert share_of_box == pytest.approx({"circle": 0.79, "square": 1.0, "triangle": 0.53}[shape], abs=0.08)
        assert np.allclose(clip[:, [0, -1]], BACKGROUND, atol=1e-6)
        assert np.allclose(clip[:, :, [0, -1]], BACKGROUND, atol=1e-6)


def test_prompts_are_read_leniently_but_never_guessed():
    assert parse_prompt("Green triangle, down.") == parse_prompt("a green triangle moving down") == [1, 2, 3]
    for prompt in ("", "a red circle", "a red blue circle", "a red circle not moving up", "a pink square moving up"):
        with pytest.raises(ValueError, match=re.escape("circle|square|triangle")):
            parse_prompt(prompt)


def test_batched_muon_follows_pytorch():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(16, 48), (48, 16), (16, 48)]]
    ours, theirs = ([matrix.clone().requires_grad_() for matrix in start] for _ in range(2))
    optimizers = BatchedMuon(ours, lr=0.1), torch.optim.Muon(theirs, lr=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for our, their in zip(ours, theirs, strict=True):
            our.grad = their.grad = torch.randn_like(our)
        for optimizer in optimizers:
            optimizer.step()
    for first, our, their in zip(start, ours, theirs, strict=True):
        assert (our - their).norm() < 0.03 * (their - first).norm()


def test_batched_muon_leaves_a_matrix_that_the_step_did_not_use():
    used, idle = matrices = [torch.zeros(4, 8, requires_grad=True) for _ in range(2)]
    optimizer = BatchedMuon(matrices, lr=0.1, weight_decay=0.0)
    used.grad, idle.grad = torch.eye(4, 8), torch.eye(4, 8)
    optimizer.step()
    first = idle.detach().clone()
    idle.grad.zero_()
    optimizer.step()
    assert first.any() and torch.equal(idle, first)
    torch.testing.assert_close(used.detach(), 2 * first)


def test_training_writes_a_flat_folder(demo_folder):
    assert {path.name for path in demo_folder.iterdir()} == {WEIGHTS_FILE, "config.json", "clip.json", "samples.png"}
    assert DemoPipeline.load(demo_folder).size == (4, 32, 32)


@pytest.mark.slow
def test_fine_tuning_lowers_the_held_out_loss_under_each_config(demo_folder, tmp_path, capsys):
    sizes = ["--batch", 8, "--held-out", 32, "--steps", 32]
    before = {}
    for config in ("dense", "bsa", "bsa-warmup"):
        run(train, "--init", demo_folder, "--config", config, *sizes, "--output", tmp_path)
        printed = capsys.readouterr().out
        before[config] = figure("held-out loss before:", printed)
        assert figure("held-out loss:", printed) < before[config]
    assert len(set(before.values())) == 3


def test_held_out_loss_ignores_the_seed_and_minutes_end_the_run(demo_folder, tmp_path, capsys):
    before = set()
    for seed in (1, 2):
        run(train, "--init", demo_folder, *SHORT_RUN, "--minutes", 0.002, "--seed", seed, "--output", tmp_path)
        before.add(figure("held-out loss before:", capsys.readouterr().out))
    assert len(before) == 1


@pytest.mark.filterwarnings("ignore:the new parameters")
def test_generate_runs_the_config_that_a_folder_was_last_trained_with(demo_folder, tmp_path):
    for config, ran in (("bsa", "bsa"), ("fastwan", "vsa"), ("dense", "cluster")):
        run(train, "--init", demo_folder, *SHORT_RUN, "--steps", 1, "--config", config, "--output", tmp_path)
        with vidattn.record() as calls:
            run(generate, "--model", tmp_path, "--steps", 2, "--output", tmp_path / "video.png")
        assert {call.variant for call in calls} == {ran}


def test_the_demos_config_is_auto_without_its_size_rule():
    assert config_text(load(generate.DEMO_CONFIG)) == config_text(load("auto").without("tokens").without("pairs"))
    assert generate.parse_arguments(["--model", "owner/name"]).config is None


def test_a_saved_folder_is_a_config(demo_folder, tmp_path, capsys):
    vidattn.apply(pipe := DemoPipeline.load(demo_folder), "bsa")
    vidattn.save(pipe, tmp_path / "mine")
    run(generate, "--model", demo_folder, "--config", tmp_path / "mine", "--steps", 1, "--output", tmp_path / "a.png")
    assert f"\n{KERNEL} " in capsys.readouterr().out


def test_step_rules_follow_the_demo_pipeline(demo_folder):
    pipe = DemoPipeline.load(demo_folder)

    def video(dense_steps):
        rule = {"steps": {"first": dense_steps}, "attention": {"type": "dense"}}
        vidattn.apply(pipe, {"attention": {"type": "bsa"}, "overrides": [rule]})
        return pipe(PROMPTS[0], num_inference_steps=3, generator=torch.Generator().manual_seed(0)).frames

    stock = pipe(PROMPTS[0], num_inference_steps=3, generator=torch.Generator().manual_seed(0)).frames
    assert not np.array_equal(video(2), stock)
    assert np.array_equal(video(3), stock)


@pytest.mark.slow
def test_compare_writes_both_videos_side_by_side(demo_folder, tmp_path, capsys):
    output = tmp_path / "new" / "demo.mp4"
    run(generate, "--model", demo_folder, "--compare", "--steps", 5, "--frames", 6, "--output", output)
    printed = capsys.readouterr().out
    assert figure("dense:", printed) > 0 and figure("auto-any-size:", printed) > 0
    assert "Keys kept" in printed and "+ exact rows" in printed
    assert 10 < figure("PSNR", printed) < np.inf
    table = output.with_name("demo.errors.txt").read_text()
    assert table in printed
    assert re.search(rf"\nattention +cluster +{KERNEL} +6 +384 .*\n+Worst layers.*\n[01] ", table, re.S)
    with Image.open(output.with_name("demo.errors.png")) as picture:
        assert picture.format == "PNG"
    frames, _, width, _ = read_mp4(output).shape
    assert (frames, width) == (6, 2 * 384 + GAP)


def test_dense_against_dense_is_exact_and_png_is_a_strip(demo_folder, tmp_path, capsys):
    run(generate, "--model", demo_folder, "--compare", "--config", "dense", "--output", tmp_path / "strip.png")
    assert figure("PSNR", capsys.readouterr().out) == np.inf
    with Image.open(tmp_path / "strip.png") as strip:
        assert strip.width == 4 * 128 + 3 * GAP


@pytest.mark.slow
def test_saved_wan_pipeline_is_compared(wan_folder, tmp_path, capsys):
    run(generate, "--model", wan_folder, *WAN_CALL, "--config", "bsa", "--compare", "--output", tmp_path / "wan.mp4")
    assert 10 < figure("PSNR", capsys.readouterr().out) < np.inf
    assert len(read_mp4(tmp_path / "wan.mp4")) == 13


@pytest.mark.slow
def test_prompt_and_seed_decide_the_video_of_a_saved_wan_pipeline(wan_folder, tmp_path):
    def video(prompt, seed):
        size = ["--frames", 5, "--height", 32, "--width", 48, "--steps", 2]
        run(generate, "--model", wan_folder, *size, "--prompt", prompt, "--seed", seed, "--output", tmp_path / "v.mp4")
        return read_mp4(tmp_path / "v.mp4")

    cat = video("a cat", 0)
    assert cat.shape == (5, 256, 384, 3)
    assert np.array_equal(cat, video("a cat", 0))
    assert not np.array_equal(cat, video("a dog", 0))
    assert not np.array_equal(cat, video("a cat", 1))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--prompt", "a cat"], "does not know the prompt 'a cat'"),
        (["--config", "bsa-warmpu"], "bsa-warmup"),
        (["--model", "./missing/folder"], "neither a folder nor a hub name"),
        (["--model", "examples/missing"], "neither a folder nor a hub name"),
        (["--height", 30], "height must be a multiple of 4"),
        (["--frames", 999], "1 to 256 frames"),
        (["--output", "video.avi"], "must be an .mp4 or .png"),
        (["--offload"], "--offload needs"),
    ],
)
def test_generate_refuses_bad_arguments(demo_folder, tmp_path, monkeypatch, argv, message):
    monkeypatch.chdir(ROOT)
    with pytest.raises(ValueError, match=message):
        run(generate, "--model", demo_folder, "--output", tmp_path / "v.mp4", *argv)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--init", "missing"], "not a folder written by train.py"),
        (["--width", 30], "width"),
        (["--config", "x"], "bsa"),
    ],
)
def test_train_refuses_bad_arguments(tmp_path, argv, message):
    with pytest.raises(ValueError, match=message):
        run(train, "--output", tmp_path / "model", *argv)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_the_script_reports_an_error_in_one_line(demo_folder, tmp_path):
    command = [sys.executable, ROOT / "examples/generate.py", "--model", demo_folder, "--prompt", "a cat"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: the demo model does not know")
    assert "Traceback" not in result.stderr
