"""What a script needs around a diffusers pipeline: flags, loading, several GPUs, comparing, and writing videos.

It needs the extra `examples`. The scripts in examples/ show its use.
"""

from vidattn.cli.errors import one_line_errors
from vidattn.cli.flags import add_generation_flags, add_lora_flags, positive_float, positive_int
from vidattn.comparing.comparison import Comparison
from vidattn.comparing.fidelity import psnr, ssim
from vidattn.comparing.result import Result
from vidattn.pipelines.clips import Clip, clip_of, generate
from vidattn.pipelines.configs import check_config
from vidattn.pipelines.keywords import call_keywords, gives_prompt
from vidattn.pipelines.loading import (
    check_offload,
    default_device,
    demo_folder,
    enable_offload,
    load_pipeline,
    pipeline_class,
    read_weights,
    set_tiling,
)
from vidattn.pipelines.ranks import is_first_rank, process_group, rank_count, share_tokens
from vidattn.pipelines.writing import check_video_path, write_video

__all__ = [
    "Clip",
    "Comparison",
    "Result",
    "add_generation_flags",
    "add_lora_flags",
    "call_keywords",
    "check_config",
    "check_offload",
    "check_video_path",
    "clip_of",
    "default_device",
    "demo_folder",
    "enable_offload",
    "generate",
    "gives_prompt",
    "is_first_rank",
    "load_pipeline",
    "one_line_errors",
    "pipeline_class",
    "positive_float",
    "positive_int",
    "process_group",
    "psnr",
    "rank_count",
    "read_weights",
    "set_tiling",
    "share_tokens",
    "ssim",
    "write_video",
]
