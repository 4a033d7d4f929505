"""What one attention gave in a comparison."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from vidattn.pipelines.clips import Clip
from vidattn.recording import Call, Recording


@dataclass
class Result:
    """Figures are means over the seeds, and None where they were not measured.

    Attributes:
        clip: the video of the first seed.
        seconds: in the transformers, for one video.
        peak: the most bytes in use while a transformer ran.
        speedup, psnr, ssim: against the stock run.
        errors: each call's error and share of keys, from a generation of its own.
        notes: what a reader of the figures must know.
        failure: why there are no figures.
    """

    name: str
    clip: Clip | None = None
    seconds: float | None = None
    peak: int | None = None
    speedup: float | None = None
    psnr: float | None = None
    ssim: float | None = None
    errors: Recording | None = None
    notes: list[str] = field(default_factory=list)
    failure: str | None = None

    @property
    def label(self) -> str:
        """Returns the name with the main figures, to stand above the video."""
        time = "" if self.seconds is None else f": {self.seconds:.2f} s"
        return self.name + time + ("" if self.psnr is None else f" ({self.speedup:.2f}x), PSNR {self.psnr:.1f} dB")

    @property
    def calls(self) -> list[Call]:
        """Returns the main pass of each measured call."""
        return [call for call in self.errors or () if call.side is None]

    @property
    def kept(self) -> float | None:
        return statistics.fmean(call.kept for call in self.calls) if self.calls else None

    def write_errors(self, stem: Path) -> None:
        """Writes the table of errors as STEM.errors.txt, and their picture as STEM.errors.png."""
        if self.errors:
            Path(f"{stem}.errors.txt").write_text(f"{self.errors}\n", encoding="utf-8")
            self.errors.picture().save(f"{stem}.errors.png")
