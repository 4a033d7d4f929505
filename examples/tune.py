"""`vidattn tune` for the demo model, whose pipeline is not one that diffusers can load. It takes the same flags."""

import sys

from demo_pipeline import DEMO_MODEL
from generate import DEMO_PROMPT, load_pipeline

from vidattn.cli import commands

if __name__ == "__main__":
    defaults = ["--model", str(DEMO_MODEL), "--prompt", DEMO_PROMPT, "--output", "outputs/tuned.yaml"]
    commands.main(["tune", *defaults, *sys.argv[1:]], loader=load_pipeline)
