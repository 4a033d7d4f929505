import subprocess

import numpy as np
import pytest
import torch
from PIL import Image

import vidattn
from tests.helpers.examples import example
from tests.helpers.processes import TORCHRUN, cpu_environment
from vidattn.demo import DEFAULT_PROMPT, DemoPipeline
from vidattn.pipelines.writing import write_strips

generate = example("generate")
pytestmark = [pytest.mark.slow, pytest.mark.no_gpu]


def pictures(path):
    """The two rows of frames, without their labels."""
    image = np.asarray(Image.open(path), dtype=int)
    return np.stack([image[24:152], image[-128:]])


def test_generate_under_torchrun_draws_what_one_process_draws(tmp_path):
    flags = ["--config=bsa", "--ring=2", "--compare", "--frames=4", "--height=32", "--width=32", "--steps=2"]
    command = [*TORCHRUN, generate.__file__, *flags, "--output", tmp_path / "ranks.png"]
    done = subprocess.run(command, env=cpu_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"wrote {tmp_path}/ranks.png") == 1

    pipe, videos = DemoPipeline.load(), {}
    for config in ("dense", "bsa"):
        vidattn.apply(pipe, config)
        videos[config] = pipe(DEFAULT_PROMPT, 32, 32, 4, 2, torch.Generator().manual_seed(0)).frames[0]
    write_strips(tmp_path / "alone.png", videos)
    found, wanted = pictures(tmp_path / "ranks.png"), pictures(tmp_path / "alone.png")
    assert abs(found - wanted).max() <= 1 < abs(wanted[0] - wanted[1]).max()


def test_a_ring_must_divide_the_processes(tmp_path):
    with pytest.raises(ValueError, match="--ring must divide the number of processes, 1, got 2"):
        generate.main(["--ring", "2", "--output", str(tmp_path / "video.mp4")])
