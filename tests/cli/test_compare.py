"""`vidattn compare`, through its command line."""

import json
import re
import shlex
import sys
from pathlib import Path

import imageio.v2 as imageio
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import vidattn
from tests.helpers.loras import merge, write_lora
from tests.helpers.saved_pipelines import offloading_to_the_cpu, with_text_encoder
from tests.pipelines import CASES
from vidattn import scripting
from vidattn.cli import main
from vidattn.pipelines.writing import GAP
from vidattn.recording.samples import load_samples
from vidattn.variants.registry import VARIANTS

DEMO = ["--model=demo", "--frames=2", "--height=32", "--width=64", "--steps=2"]
WAN = ["--prompt=cat", "--frames=5", "--height=128", "--width=192", "--steps=4", "--arg=max_sequence_length=4"]
FOLDER = Path("outputs/compare-1")
no_gpu = pytest.mark.no_gpu


@pytest.fixture(autouse=True)
def _in_an_empty_folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.node.get_closest_marker("no_gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def wan():
    """Saves a toy Wan 2.2 as `wan`, with a LoRA for each transformer. Returns it and what they add to its weights."""
    (pipe := with_text_encoder(CASES["wan_22"]().pipe)).save_pretrained("wan")
    return pipe, [
        write_lora(f"{name}.safetensors", pipe.transformer, seed) for seed, name in enumerate(["high", "low"])
    ]


def compare(*argv):
    main(["compare", *argv])


def report(folder=FOLDER):
    return (folder / "report.md").read_text(encoding="utf-8")


def table(folder=FOLDER):
    lines = [line.strip("| ").split(" | ") for line in report(folder).splitlines() if line.startswith("| ")]
    return {row[0].strip("`"): dict(zip(lines[0], row, strict=True)) for row in lines[2:]}


def number(cell):
    return float(re.match(r"[\d.]+", cell)[0])


@no_gpu
@pytest.mark.slow
def test_the_demo_model_runs_sparse_and_every_file_is_written(capsys):
    compare(*DEMO)
    printed, rows = capsys.readouterr(), table()
    assert list(rows) == ["stock", "auto", "fast"] and "fast, seed 0: 100%" in printed.err
    assert all(cell in printed.out for row in rows.values() for cell in list(row.values())[1:])
    for name in ("auto", "fast"):
        assert 10 < number(rows[name]["PSNR"]) < 80 and 0 < number(rows[name]["SSIM"]) <= 1
        assert number(rows[name]["Keys kept"]) < 100 and number(rows[name]["Denoising"]) > 0
        assert "Worst layers" in (FOLDER / f"{name}.errors.txt").read_text()
        assert Image.open(FOLDER / f"{name}.errors.png").format == "PNG" and (FOLDER / f"{name}.mp4").is_file()
    assert sys.platform != "linux" or number(rows["auto"]["Peak memory"]) > 0.1
    with imageio.get_reader(FOLDER / "side-by-side.mp4") as video:
        assert [frame.shape[1] for frame in video.iter_data()] == 2 * [3 * 384 + 2 * GAP]
    assert f"torch {torch.__version__}" in report() and "GPU: none" in report()

    main(shlex.split(re.search("Command: vidattn (.*)", report())[1]))
    assert table(Path("outputs/compare-2"))["fast"]["PSNR"] == rows["fast"]["PSNR"]


@no_gpu
def test_a_short_video_is_said_to_have_run_no_sparse_call(wan):
    compare("auto", "dense", "--model=wan", *WAN, "--steps=1")
    assert "\nauto: No sparse call ran: this video has 192 tokens" in report()
    assert table()["dense"]["PSNR"] == "identical"


@no_gpu
def test_wan_22_with_offload_and_loras_and_no_ffmpeg(wan, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    loras = ["--lora=high.safetensors:0.5", "--lora=low.safetensors:-1", "--lora-2=low.safetensors"]
    with offloading_to_the_cpu():
        compare("auto", "--model=wan", *WAN, *loras, "--offload", "--min-tokens=0", "--save-qkv")
    assert len(load_samples(FOLDER / "qkv.safetensors")) == 4 and "shared" in (FOLDER / "auto.errors.txt").read_text()
    assert Image.open(FOLDER / "side-by-side.webp").n_frames == 5

    pipe, (high, low) = wan
    for model, changes, strength in [
        (pipe.transformer, high, 0.5),
        (pipe.transformer, low, -1),
        (pipe.transformer_2, low, 1),
    ]:
        merge(model, changes, strength)
    call = dict(prompt="cat", num_frames=5, height=128, width=192, num_inference_steps=4, max_sequence_length=4)
    stock = scripting.generate(pipe, call, 0).video
    vidattn.apply(pipe, min_tokens=0)
    wanted = scripting.psnr(scripting.generate(pipe, call, 0).video, stock)
    assert number(table()["auto"]["PSNR"]) == pytest.approx(wanted, abs=0.1)


@pytest.mark.gpu
def test_on_a_gpu_with_offload_and_loras(wan):
    loras = ["--lora=high.safetensors", "--lora-2=low.safetensors"]
    ballast = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    torch.empty(2**32, dtype=torch.uint8, device="cuda")  # A peak before the run must not count.
    compare("auto", "dense", "--model=wan", *WAN, *loras, "--offload", "--min-tokens=0", "--save-qkv")
    rows = table()
    assert rows["dense"]["PSNR"] == "identical" and 10 < number(rows["auto"]["PSNR"]) < 100
    assert re.match("hopper|triton", rows["auto"]["Kernels"]) and number(rows["auto"]["Keys kept"]) < 100
    assert all(ballast.nbytes / 2**30 <= number(row["Peak memory"]) < 4 for row in rows.values())
    assert 0 < number(rows["auto"]["Denoising"]) < 3, "compiling takes longer than that"
    assert torch.cuda.get_device_name() in report() and any(FOLDER.glob("side-by-side.*"))
    assert {sample.q.dtype for sample in load_samples(FOLDER / "qkv.safetensors")} == {torch.bfloat16}


@pytest.fixture
def failing(monkeypatch):
    """Returns a function that writes a config, which raises an error in the middle of its timed run."""

    def write(error):
        class Failing(vidattn.variants.Dense):
            calls = 0

            def forward(self, q, k, v, **options):
                self.calls += 1
                if self.calls == 4:
                    raise error
                return super().forward(q, k, v, **options)

        monkeypatch.setitem(VARIANTS, "failing", Failing)
        Path("failing.yaml").write_text("attention: failing")
        return "failing.yaml"

    return write


@no_gpu
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("no room")], ids=repr)
def test_a_failure_loses_none_of_the_other_results(failing, error):
    Path("deep.yaml").write_text("{attention: bsa, overrides: [{layers: [40], attention: dense}]}")
    with pytest.raises(SystemExit, match="error: failing, deep did not finish"):
        compare("deep.yaml", failing(error), "dense", *DEMO)
    assert table()["dense"]["PSNR"] == "identical" and table()["failing"]["Denoising"] == "failed"
    assert f"failing: {type(error).__name__}: no room" in report() and "has no layer 40" in report()
    assert (FOLDER / "side-by-side.mp4").is_file()


@no_gpu
def test_ctrl_c_keeps_what_was_finished(failing, capsys):
    with pytest.raises(SystemExit) as stop:
        compare("dense", failing(KeyboardInterrupt), "fast", *DEMO)
    assert stop.value.code == 130 and "identical" in capsys.readouterr().out
    assert list(table()) == ["stock", "dense", "failing"] and "failing: Interrupted." in report()
    assert (FOLDER / "side-by-side.mp4").is_file()


@no_gpu
def test_prompts_and_file_names_stay_text_and_no_config_overwrites_another(wan):
    configs = ["stock.yaml", "a/Stock.yaml", "a/<b>|`x`.yaml"]
    Path("a").mkdir()
    for config in configs:
        Path(config).write_text("attention: dense")
    compare(*configs, "--model=wan", *WAN, "--steps=1", "--frames=1", "--prompt=````\n# <img> @you\x1b\udce9 猫")
    assert list(table()) == ["stock", "stock-2", "Stock-3", "_b_x_"]
    outside, code = re.fullmatch(r"(.*)\n`````text\n(.*)\n`````\n", report(), re.DOTALL).groups()
    assert not set("<@") & set(outside) and "````\\n# <img> @you\\x1b\\udce9 猫" in code and "`````" not in code


@no_gpu
@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["atuo", "--prompt=a"], "Did you mean 'auto'"),
        ([], "needs --prompt"),
        (["--prompt=a", "--arg=guidance=5"], "Did you mean --arg guidance_scale"),
        (["--prompt=a", "--output=."], "new or empty folder"),
        (["--prompt=a", "--output=other.safetensors/x"], "Not a directory"),
        (["--prompt=a", "--offload"], "needs a GPU"),
        (["--prompt=a", "--lora=missing.safetensors:0.5"], "missing.safetensors: no such file"),
        (["--prompt=a", "--lora=model_index.json"], "cannot be read"),
        (["--prompt=a", "--lora=other.safetensors"], "holds no LoRA"),
        (["--prompt=a", "--lora=owner/name"], "name the LoRA's file"),
        (["--prompt=a", "--lora-2=other.safetensors"], "this model has none"),
        (["--prompt=a cat", "--model=demo"], "does not know the prompt"),
    ],
)
def test_wrong_input_is_refused_before_the_model_loads(argv, message):
    """The model's folder has no weights."""
    Path("model_index.json").write_text(json.dumps({"_class_name": "WanPipeline"}))
    save_file({"weight": torch.zeros(1)}, "other.safetensors")
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        compare("--model=.", *argv)
    assert not [path for path in FOLDER.parent.rglob("*") if path.is_file()]


@no_gpu
def test_a_lora_for_another_model_and_a_wrong_size_stop_the_command(wan):
    save_file({"unet.up.lora_A.weight": torch.zeros(4, 4)}, "unet.safetensors")
    narrow = {f"transformer.blocks.0.attn1.to_q.lora_{part}.weight": torch.zeros(4, 4) for part in "AB"}
    save_file(narrow, "narrow.safetensors")
    for flags, message in [
        (["--model=wan", *WAN, "--lora=unet.safetensors"], "knows none of its keys"),
        (["--model=wan", *WAN, "--lora=narrow.safetensors"], "does not fit the transformer"),
        ([*DEMO, "--lora=high.safetensors"], "cannot load a LoRA into DemoPipeline"),
        (["--model=wan", *WAN, "--height=30"], "divisible by 16"),
    ]:
        with pytest.raises(SystemExit, match=f"^error: .*{message}"):
            compare(*flags)
    assert not any(FOLDER.iterdir())
