"""`examples/generate.py` and the README on the pipelines of released models, at toy size."""

import json
import re
import subprocess
import warnings
from unittest import mock

import diffusers
import imageio.v2 as imageio
import imageio_ffmpeg
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from PIL import Image

from tests import ROOT
from tests.helpers import tiny_models
from tests.helpers.examples import example
from tests.helpers.saved_pipelines import run_generate, saved
from tests.pipelines import CASES
from tests.pipelines.parts import SIZE
from vidattn.pipelines import loading

pytestmark = pytest.mark.no_gpu

generate = example("generate")
WORDS = "a cat walks through tall grass"


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(loading, "default_device", lambda: "cpu")


def brief(name, **changes):
    case = CASES[name]()
    steps = {"num_inference_steps": 2} if "num_inference_steps" in case.arguments else {}
    return case._replace(arguments=case.arguments | steps | changes)


def mp4(path):
    """Returns the frame rate and the number of frames."""
    with imageio.get_reader(path) as reader:
        return reader.get_meta_data()["fps"], len(list(reader.iter_data()))


def track(path, rate):
    """Returns the sound of an mp4 at this sample rate, as [2, length]."""
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", path, "-ar", str(rate), "-ac", "2", "-f", "f32le", "-"]
    return np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, np.float32).reshape(-1, 2).T


def save_with_t5(case, folder, encoder):
    """Saves a case with a text encoder, and a tokenizer that has only a SentencePiece model."""
    sizes = dict(vocab_size=128, d_model=tiny_models.TEXT_DIM, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    case.pipe.register_modules(text_encoder=encoder(encoder.config_class(**sizes)))
    case.pipe.save_pretrained(folder)
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"tokenizer": ["transformers", "T5Tokenizer"]}))
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer"}')
    options = dict(vocab_size=17, pad_id=0, eos_id=1, unk_id=2, bos_id=-1, minloglevel=2)
    with (folder / "tokenizer/spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([WORDS]), model_writer=file, **options)


def test_a_tokenizer_with_only_a_spiece_model_loads(tmp_path):
    save_with_t5(CASES["cogvideox"](), tmp_path, transformers.T5EncoderModel)
    strips = []
    for prompt in ("a cat", "tall grass"):
        size = [f"--{flag}={SIZE[name]}" for name, flag in loading.FLAGS.items() if name in SIZE]
        flags = [f"--arg=max_sequence_length={tiny_models.TEXT}", f"--output={tmp_path / 'strip.png'}"]
        generate.main([f"--model={tmp_path}", f"--prompt={prompt}", *size, *flags])
        strips.append(np.asarray(Image.open(tmp_path / "strip.png"))[-64:])
    assert not np.array_equal(*strips)


def test_kandinsky_5s_tokenizer_loads(tmp_path):
    """It is Qwen's processor, whose parts for images and videos need torchvision."""
    tokenizer = transformers.Qwen2Tokenizer(vocab={"<|endoftext|>": 0, "a": 1, "b": 2}, merges=[])
    parts = transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
    case = CASES["kandinsky_5"]()
    case.pipe.register_modules(tokenizer=transformers.Qwen2VLProcessor(*parts))
    with saved(case.pipe, tmp_path):
        pipe = loading.load_pipeline(str(tmp_path), offload=False)
    assert pipe.tokenizer(text=["ba"])["input_ids"] == [[2, 1]]


def test_the_readmes_first_example_runs_with_the_vae_in_fp32(tmp_path):
    save_with_t5(CASES["wan"](), tmp_path, transformers.UMT5EncoderModel)
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    code = re.sub(r'"Wan-AI/[^"]*"', repr(str(tmp_path)), code).replace('"cuda"', '"cpu"')
    call, names = diffusers.WanPipeline.__call__, {}
    with (
        mock.patch.object(diffusers.WanPipeline, "__call__", lambda *given: call(*given, **SIZE)),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*torch_dtype")
        exec(code, names)
    assert (names["pipe"].vae.dtype, names["pipe"].transformer.dtype) == (torch.float32, torch.bfloat16)
    assert names["video"].shape == (9, 64, 96, 3) and np.isfinite(names["video"]).all()


@pytest.mark.parametrize(
    ("name", "flags", "tiled"),
    [
        ("hunyuan_15", [], True),
        ("hunyuan_15", ["--no-tiling"], False),
        ("cogvideox", [], True),
        ("wan", [], False),
        ("wan", ["--tiling"], True),
    ],
)
def test_a_vae_decodes_in_tiles_unless_it_is_wans(tmp_path, name, flags, tiled):
    case = brief(name, num_frames=1 if name != "cogvideox" else 5, height=32, width=384)
    vae = type(case.pipe.vae)
    with mock.patch.object(vae, "tiled_decode", autospec=True, side_effect=vae.tiled_decode) as tiled_decode:
        run_generate(case, tmp_path, *flags, output="strip.png")
    assert tiled_decode.call_count == tiled


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "fps"),
    [
        ("cogvideox", [], 8),
        ("cogvideox", ["--fps=12.5"], 12.5),
        ("cogvideox_15", [], 16),
        ("cosmos_1", [], 30),
        ("cosmos_3", [], 24),
        ("hunyuan", [], 24),
        ("ltx_condition", [], 25),
        ("ltx", ["--arg=frame_rate=30"], 30),
        ("wan_video", [], 16),
        ("wan_ti2v", [], 24),
    ],
)
def test_the_file_has_every_frame_at_the_models_own_rate(tmp_path, name, flags, fps):
    case = brief(name)
    if name == "cosmos_1":  # Its padding mask needs torchvision.
        case.pipe.safety_checker.check_video_safety = lambda video: video
    frames = case.arguments.get("num_frames") or len(case.arguments["video"])
    assert mp4(run_generate(case, tmp_path, *flags)[1]) == (fps, frames)


def test_an_image_is_a_video_of_one_frame(tmp_path):
    case = brief("cosmos_2_still")
    case.pipe.safety_checker.check_video_safety = lambda video: video
    assert Image.open(run_generate(case, tmp_path, output="strip.png")[1]).width == 2 * case.arguments["width"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["helios_pyramid", "ltx_condition"])
def test_compare_needs_no_number_of_steps(tmp_path, capsys, name):
    case = CASES[name]()
    if name == "ltx_condition":  # It takes a number of steps, but these overrule it.
        case.arguments["timesteps"] = [1000, 500.5, 0.03]
        del case.arguments["num_inference_steps"]
    else:
        case.pipe.scheduler.register_to_config(gamma=0.3)  # At a third, the noise's covariance is singular.
        case.arguments.update(pyramid_num_inference_steps_list=[1, 1, 2], num_frames=9)
    config = tmp_path / "sparse.yaml"
    config.write_text("attention: {type: bsa, sparsity: 0.75, chunk: [1, 4, 4]}")
    run_generate(case, tmp_path, "--compare", f"--config={config}", output="strip.png")
    assert 5 < float(re.search(r"PSNR (\S+)", capsys.readouterr().out)[1]) < np.inf


def _ltx_2():
    case = brief("ltx_2")
    sizes = dict(upsample_kernel_sizes=[16, 15], upsample_factors=[16, 15], resnet_kernel_sizes=[3])
    home = diffusers.pipelines.ltx2 if tiny_models.OLDEST_DIFFUSERS else diffusers
    vocoder = home.LTX2Vocoder(in_channels=32, hidden_channels=8, resnet_dilations=[[1]], **sizes)
    case.pipe.register_modules(vocoder=vocoder)
    case.pipe.vae.register_to_config(temporal_compression_ratio=8)  # As its decoder has.
    return case, (type(vocoder), "forward"), 24_000


def _kandinsky_6():
    case = brief("kandinsky_6")
    sizes = dict(upsample_rates=(32, 16), upsample_kernel_sizes=(32, 16), resblock_kernel_sizes=(3,))
    vocoder = diffusers.MMAudioVocoder(num_mels=8, upsample_initial_channel=8, resblock_dilation_sizes=((1,),), **sizes)
    audio_vae = diffusers.MMAudioVAE(mel_bins=8, latent_channels=20, hidden_channels=8, layers_per_block=1)
    case.pipe.register_modules(vocoder=vocoder, audio_vae=audio_vae)
    return case, (type(vocoder), "forward"), 44_100


def _cosmos_3():
    case = brief("cosmos_3", enable_sound=True)
    sizes = dict(vocoder_input_dim=4, dec_dim=2, dec_c_mults=(1, 1), dec_strides=(40, 48), encoder_enabled=False)
    tokenizer = diffusers.Cosmos3AVAEAudioTokenizer(**sizes)
    transformer = tiny_models.cosmos_3(sound_gen=True, sound_dim=4)[0].cpu()
    case.pipe.register_modules(sound_tokenizer=tokenizer, transformer=transformer)
    return case, (type(tokenizer), "decode"), 48_000


@pytest.mark.slow
@pytest.mark.parametrize(("build", "speed"), [(_ltx_2, 1), (_kandinsky_6, 1), (_cosmos_3, 1), (_cosmos_3, 0.5)])
def test_the_sound_is_in_the_file_and_as_long_as_the_video(tmp_path, build, speed):
    """A toy decoder makes noise, which compression changes. So a tone for each channel takes its place."""
    case, (decoder, method), rate = build()
    decode, pitches = getattr(decoder, method), [440, 660]

    def tones(*arguments, **options):
        result = decode(*arguments, **options)
        samples = result[0] if isinstance(result, tuple) else result
        seconds = torch.arange(samples.shape[2]) / rate
        samples[:] = 0.5 * torch.sin(2 * torch.pi * torch.tensor(pitches[: samples.shape[1]])[:, None] * seconds)
        return result

    with mock.patch.object(decoder, method, tones):
        _, path = run_generate(case, tmp_path, *([] if speed == 1 else [f"--fps={24 * speed}"]))
    (fps, frames), sound = mp4(path), track(path, rate)
    assert (fps, frames) == (24 * speed, case.arguments["num_frames"])
    assert sound.shape[1] / rate == pytest.approx(frames / fps, abs=0.08)
    heard = np.abs(np.fft.rfft(sound)).argmax(1) * rate / sound.shape[1]
    assert heard / speed == pytest.approx([440, 440] if build is _kandinsky_6 else pitches, abs=4)


def index_alone(folder, name, **entries):
    """A pipeline's folder with no weights, so that loading it would fail with another message."""
    (folder / "model_index.json").write_text(json.dumps({"_class_name": name, **entries}))
    return [f"--model={folder}", f"--output={folder / 'video.mp4'}"]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("WanPipeline", ["--arg=guidance=5"], "does not take guidance. Did you mean --arg guidance_scale="),
        ("WanPipeline", ["--arg=guidance_scale=high"], "must be a number, not 'high'"),
        ("WanPipeline", ["--arg=generator=1"], "cannot set generator"),
        ("WanPipeline", ["--arg=height=32", "--height=64"], "give --height or --arg height, not both"),
        ("WanImageToVideoPipeline", [], "needs image: pass --arg image="),
        ("WanImageToVideoPipeline", ["--arg=image=missing.png"], "must be an image file"),
        ("HeliosPyramidPipeline", ["--steps=4"], "Did you mean --arg pyramid_num_inference_steps_list="),
        ("LTXPipeline", ["--arg=frame_rate=0"], "must be above 0"),
        ("FuturePipeline", [], "not a DiffusionPipeline of diffusers"),
        ("WanModularPipeline", [], "load it from Python"),
    ],
)
def test_a_wrong_argument_is_refused_before_loading(tmp_path, name, flags, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        generate.main([*index_alone(tmp_path, name), *flags])


def test_a_model_that_cannot_run_is_refused_before_its_download(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="linear attention"):
        generate.main(
            index_alone(tmp_path, "SanaVideoPipeline", transformer=["diffusers", "SanaVideoTransformer3DModel"])
        )
    monkeypatch.setattr(loading, "is_cosmos_guardrail_available", lambda: False)
    monkeypatch.setattr(diffusers.DiffusionPipeline, "load_config", lambda _: {"_class_name": "Cosmos3OmniPipeline"})
    with pytest.raises(ImportError, match="pip install cosmos_guardrail"):
        loading.pipeline_class("owner/model")
