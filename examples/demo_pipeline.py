"""Generate with the demo model from Python. It needs no network and no GPU."""

from pathlib import Path

import vidattn
from vidattn.demo import DemoPipeline
from vidattn.scripting import clip_of, write_video

if __name__ == "__main__":
    pipe = DemoPipeline.load()
    vidattn.apply(pipe, min_tokens=0)  # Without that, `auto` leaves so short a video to the stock attention.
    write_video(Path("outputs/circle.mp4"), {"auto": clip_of(pipe, pipe("a red circle moving up"))})
    print("wrote outputs/circle.mp4")
