"""The host in SGLang Diffusion."""

from vidattn.serving.engine import Engine

ENGINE = Engine("SGLang", "sglang 1.0.1", "sglang.multimodal_gen.runtime")
