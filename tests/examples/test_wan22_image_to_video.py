"""`examples/wan22_image_to_video.py`, through diffusers' own pipeline with toy weights."""

import contextlib
import copy

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import vidattn
from tests.helpers import tiny_models
from tests.helpers.examples import example
from tests.helpers.loras import merge, write_lora
from tests.helpers.saved_pipelines import offloading_to_the_cpu, with_text_encoder
from tests.pipelines.parts import assemble, picture, unipc, wan_vae
from vidattn import scripting
from vidattn.diffusers.weights import checkpoints
from vidattn.pipelines import loading

pytestmark = pytest.mark.no_gpu

script = example("wan22_image_to_video")
LEVELS = [1.0, 0.9375, 5 / 6, 0.625, 0.0]  # 1, 0.75, 0.5 and 0.25 under a shift of 5


@pytest.fixture
def wan(tmp_path, monkeypatch):
    """Stores a toy Wan 2.2 and two LoRAs where the hub's would be, and returns the pipeline with them merged."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    first, second = (tiny_models.wan(in_channels=2 * tiny_models.CHANNELS + 4)[0].cpu() for _ in range(2))
    parts = dict(transformer=first, transformer_2=second, vae=wan_vae(), scheduler=unipc(3.0), boundary_ratio=0.9)
    pipe = with_text_encoder(assemble(diffusers.WanImageToVideoPipeline, **parts))
    pipe.save_pretrained("model")
    owner, name, subfolder = script.LIGHTNING.split("/")
    (folder := tmp_path / "hub" / subfolder).mkdir(parents=True)
    monkeypatch.setattr(checkpoints, "snapshot_download", lambda repo, **_: {f"{owner}/{name}": folder.parent}[repo])
    for seed, (model, noise) in enumerate([(first, "high"), (second, "low")]):
        merge(model, write_lora(folder / f"{noise}_noise_model.safetensors", model, seed))
    picture().resize((300, 200)).save("cat.png")
    return pipe.to("cpu")


class Euler(diffusers.FlowMatchEulerDiscreteScheduler):
    def set_timesteps(self, num_inference_steps, device=None):
        super().set_timesteps(sigmas=LEVELS[:-1], device=device)


@pytest.mark.parametrize(("config", "offload"), [("auto", False), ("any-size.yaml", True)])
def test_it_takes_four_euler_steps_with_a_lora_in_each_transformer(wan, tmp_path, monkeypatch, config, offload):
    (tmp_path / "any-size.yaml").write_text("{preset: auto, min_tokens: 0}")
    seen, generate = {}, scripting.generate

    def watched(pipe, call, seed):
        seen.update(pipe=pipe, call=call, clip=generate(pipe, call, seed))
        return seen["clip"]

    monkeypatch.setattr(scripting, "generate", watched)
    flags = ["--model=model", f"--config={config}", f"--pixels={128 * 192}", "--frames=5", "--output=out.webp"]
    with offloading_to_the_cpu() if offload else contextlib.nullcontext(), vidattn.record() as calls:
        script.main(["cat.png", "cat", *flags, *["--offload"] * offload])
    assert hasattr(seen["pipe"].transformer_2, "_hf_hook") == offload
    main = [(call.step, call.kernel) for call in calls if call.side is None]
    assert main == [(step, "pytorch" if offload else "sdpa") for step in range(4) for _ in range(2)]
    with Image.open("out.webp") as video:
        assert (video.n_frames, video.size) == (5, (384, 256))

    assert seen["pipe"].scheduler.sigmas.tolist() == pytest.approx(LEVELS)
    wan.scheduler = Euler()
    vidattn.apply(wan, config)
    wanted = generate(wan, seen["call"], 0).video
    wan.transformer_2 = copy.deepcopy(wan.transformer)
    with_one_lora = generate(wan, seen["call"], 0).video
    assert np.abs(seen["clip"].video - wanted).mean() < 0.05 * np.abs(with_one_lora - wanted).mean()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["dog.png", "cat"], "dog.png"),
        (["cat.png", "cat", "--lora=missing.safetensors"], "no such file"),
        (["cat.png", "cat", "--config=atuo"], "Did you mean 'auto'"),
        (["cat.png", "cat", "--offload"], "needs a GPU"),
    ],
)
def test_wrong_input_is_refused_before_the_model_loads(wan, monkeypatch, argv, message):
    monkeypatch.delattr(loading, "_from_pretrained")
    with pytest.raises((ValueError, OSError), match=message):
        script.main([*argv, "--model=model"])
