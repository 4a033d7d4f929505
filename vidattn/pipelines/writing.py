"""Writes labelled videos side by side, or their frames as a picture. A video is `[T, H, W, 3]` in 0..1."""

import importlib
import math
import tempfile
import wave
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vidattn.pipelines.clips import Clip, Sound

GAP = 4
PAPER, INK = "white", "black"
STRIP_FRAMES = 6
COLUMNS = 4


def has_ffmpeg() -> bool:
    try:
        importlib.import_module("imageio")
        importlib.import_module("imageio_ffmpeg").get_ffmpeg_exe()
    except (ImportError, RuntimeError):
        return False
    return True


def check_video_path(path: Path) -> None:
    """Refuses a path that `write_video` could not write, and makes its folder. Call it before generating."""
    if path.suffix.lower() not in (".mp4", ".png", ".webp") or path.is_dir():
        raise ValueError(f"--output must be an .mp4 or .png file, or an animated .webp, not {path}")
    if path.suffix.lower() == ".mp4" and not has_ffmpeg():
        raise ImportError("an .mp4 needs ffmpeg: pip install imageio imageio-ffmpeg, or write a .webp")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_video(path: Path, clips: Mapping[str, Clip], fps: float | None = None) -> None:
    """Writes clips side by side, under their labels if there are several. An interruption leaves the earlier file.

    Args:
        path: an .mp4, which gets the last clip's sound, an animated .webp, or a .png for a strip of frames.
        clips: by label.
        fps: in place of the clips' own frame rate. The sound keeps up with the picture.
    """
    check_video_path(path)
    videos, last = {label: clip.video for label, clip in clips.items()}, [*clips.values()][-1]
    fps = fps or last.fps
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        aside = Path(folder, f"video{path.suffix.lower()}")
        if aside.suffix == ".png":
            write_strips(aside, videos)
        elif aside.suffix == ".webp":
            first, *others = _side_by_side(videos)
            first.save(aside, save_all=True, append_images=others, duration=round(1000 / fps), quality=95)
        else:
            sound = last.sound and last.sound._replace(rate=round(last.sound.rate * fps / last.fps))
            _write_mp4(aside, videos, fps, sound)
        aside.replace(path)


def _side_by_side(videos: Mapping[str, np.ndarray]) -> Iterator[Image.Image]:
    for frames in zip(*videos.values(), strict=True):
        panels = [_enlarged(frame, at_least=384) for frame in frames]
        if len(videos) > 1:
            panels = [_labelled(panel, label) for panel, label in zip(panels, videos, strict=True)]
        rows = [_joined(panels[start : start + COLUMNS], across=True) for start in range(0, len(panels), COLUMNS)]
        yield _joined(rows, across=False)


def _write_mp4(path: Path, videos: Mapping[str, np.ndarray], fps: float, sound: Sound | None) -> None:
    import imageio.v2 as imageio

    options: dict[str, Any] = {"fps": fps, "quality": 8, "macro_block_size": 2}
    if sound is not None:
        options |= {"audio_path": _write_wav(path.parent, sound), "audio_codec": "aac"}
    with imageio.get_writer(path, **options) as writer:
        for frame in _side_by_side(videos):
            writer.append_data(np.asarray(frame))


def _write_wav(folder: Path, sound: Sound) -> str:
    path = str(folder / "sound.wav")
    with wave.open(path, "wb") as file:
        file.setnchannels(len(sound.samples))
        file.setsampwidth(2)
        file.setframerate(sound.rate)
        file.writeframes((sound.samples.T.clip(-1, 1) * 32767).round().astype(np.int16).tobytes())
    return path


def write_strips(path: Path, videos: Mapping[str, np.ndarray]) -> None:
    """Draws one labelled row of evenly spaced frames for each video."""
    rows = []
    for label, video in videos.items():
        chosen = np.linspace(0, len(video) - 1, min(STRIP_FRAMES, len(video))).round().astype(int)
        rows.append(_labelled(_joined([_enlarged(video[i], at_least=128) for i in chosen], across=True), label))
    _joined(rows, across=False).save(path)


def _enlarged(frame: np.ndarray, at_least: int) -> Image.Image:
    image = Image.fromarray((np.nan_to_num(frame).clip(0, 1) * 255).round().astype(np.uint8))
    factor = math.ceil(at_least / max(image.size))
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


def _labelled(image: Image.Image, label: str) -> Image.Image:
    half_line = max(12, image.height // 32)
    canvas = Image.new("RGB", (image.width, image.height + 2 * half_line), PAPER)
    canvas.paste(image, (0, 2 * half_line))
    font = ImageFont.load_default(size=1.3 * half_line)
    ImageDraw.Draw(canvas).text((GAP, half_line), label, fill=INK, font=font, anchor="lm")
    return canvas


def _joined(images: list[Image.Image], across: bool) -> Image.Image:
    width, height = images[0].size
    step_x, step_y = (width + GAP, 0) if across else (0, height + GAP)
    canvas = Image.new("RGB", (width + step_x * (len(images) - 1), height + step_y * (len(images) - 1)), PAPER)
    for index, image in enumerate(images):
        canvas.paste(image, (index * step_x, index * step_y))
    return canvas
