"""`--arg`, against the signatures of diffusers' own pipelines."""

import argparse
import json
import re

import diffusers
import pytest
import torch
from PIL import Image

from vidattn.cli import commands
from vidattn.cli.flags import add_generation_flags
from vidattn.pipelines.keywords import call_keywords

pytestmark = pytest.mark.no_gpu


def keywords(pipeline, *pairs):
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_generation_flags(parser)
    args = parser.parse_args([f"--arg={pair}" for pair in pairs], argparse.Namespace(prompt="a cat"))
    return call_keywords(getattr(diffusers, f"{pipeline}Pipeline"), args)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = [Image.new("RGB", (8, 4), colour) for colour in ("red", "green", "blue")]
    frames[0].save("red.png")
    frames[0].save("clip.gif", save_all=True, append_images=frames[1:])
    torch.save(torch.arange(3), "three.pt")
    torch.save(argparse.Namespace(), "object.pt")
    for name in ("broken.png", "broken.pt"):
        (tmp_path / name).write_text("neither")


@pytest.mark.parametrize("text", ["no", "null", "None", "1e3", "007", "[blurry], text: a=b", '"a"', " ", "", "猫\n#"])
@pytest.mark.parametrize("pipeline", ["Wan", "Cosmos3Omni", "LTXI2VLongMultiPrompt"])
def test_text_stays_text(pipeline, text):
    assert keywords(pipeline, f"negative_prompt={text}")["negative_prompt"] == text


@pytest.mark.parametrize(
    ("pipeline", "pair", "value"),
    [
        ("Wan", "guidance_scale=6", 6.0),
        ("Wan", "guidance-scale=-.5e1", -5.0),
        ("Wan", "guidance_scale_2=None", None),
        ("Wan", "max_sequence_length=64", 64),
        ("Wan", 'attention_kwargs={"scale": 0.5}', {"scale": 0.5}),
        ("Allegro", "negative_prompt:=null", None),
        ("Cosmos3Omni", "enable_sound=True", True),
        ("Cosmos3Omni", "add_duration_template=false", False),
        ("Cosmos3Omni", "condition_video_keep=last", "last"),
        ("Cosmos3Omni", "condition_frame_indexes_vision=[0]", [0]),
        ("HeliosPyramid", "pyramid_num_inference_steps_list=[2, 2, 2]", [2, 2, 2]),
        ("LTX", "timesteps=[1000, 500]", [1000, 500]),
        ("LTX", "timesteps=[1000, 0.03]", [1000.0, 0.03]),
        ("LTX", "decode_timestep=0.05", 0.05),
        ("LTXI2VLongMultiPrompt", "sigmas=[1, 0.5]", [1.0, 0.5]),
    ],
)
def test_a_value_takes_the_type_of_its_parameter(pipeline, pair, value):
    (found,) = (each for name, each in keywords(pipeline, pair).items() if name != "prompt")
    assert repr(found) == repr(value)


@pytest.mark.usefixtures("files")
def test_files_become_images_videos_and_tensors():
    found = keywords("WanVACE", "video=clip.gif", "reference_images=red.png", "latents=three.pt")
    assert [frame.getpixel((0, 0)) for frame in found["video"]] == [(255, 0, 0), (0, 128, 0), (0, 0, 255)]
    assert [image.size for image in found["reference_images"]] == [(8, 4)]
    assert found["latents"].tolist() == [0, 1, 2]
    assert len(keywords("Helios", "video=clip.gif")["video"]) == 3
    assert keywords("LTXI2VLongMultiPrompt", "cond_image=red.png")["cond_image"].size == (8, 4)
    (condition,) = keywords("LTX2Condition", 'conditions=[{"frames": "red.png", "index": 2}]')["conditions"]
    assert (condition.frames.size, condition.index, condition.strength) == ((8, 4), 2, 1.0)
    found = keywords("HunyuanVideoFramepack", "image=red.png", "sampling_type=vanilla")
    assert found["sampling_type"].value == "vanilla"


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("pipeline", "pairs", "message"),
    [
        ("Wan", ["max_sequence_length=1.5"], "must be a whole number, not '1.5'"),
        ("Wan", ["guidance_scale=nan"], "must be a number"),
        ("Wan", ["guidance_scale=true"], "must be a number"),
        ("Wan", ["guidance_scale=1", "guidance_scale=2"], "given twice"),
        ("Wan", ["guidance_scale:=six"], "must be followed by JSON"),
        ("Wan", ["num_videos_per_prompt=2"], "makes one video"),
        ("Wan", ["xyz=1"], "It takes prompt, negative_prompt,"),
        ("Wan", ["latents=red.png"], "must be a .pt file or null"),
        ("Wan", ["latents=broken.pt"], "cannot read 'broken.pt'"),
        ("Wan", ["latents=object.pt"], "cannot read 'object.pt'"),
        ("Wan", ["callback_on_step_end=print"], "must be passed from Python"),
        ("WanImageToVideo", ["image=broken.png"], "cannot read 'broken.png'"),
        ("Cosmos3Omni", ["enable_sound=maybe"], "must be true or false"),
        ("Cosmos3Omni", ["condition_video_keep=middle"], "must be first or last"),
        ("LTX2", ["sigmas=1,0.5"], "a JSON list with each item a number"),
        ("LTX2Condition", ['conditions={"index": 2}'], "with the keys frames, index"),
    ],
)
def test_a_wrong_value_is_refused(pipeline, pairs, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        keywords(pipeline, *pairs)


def test_a_pair_needs_a_name_and_a_value():
    for pair in ("guidance_scale", "=6", "guidance scale=6"):
        with pytest.raises(argparse.ArgumentError, match="expected NAME=VALUE"):
            keywords("Wan", pair)


def test_tune_refuses_a_wrong_argument_before_loading(tmp_path):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "WanPipeline"}))
    with pytest.raises(SystemExit, match="error: --arg guidance_scale must be a number"):
        commands.main(["tune", f"--model={tmp_path}", "--prompt=a cat", "--arg=guidance_scale=high"])
