"""Two recipes: distilling a dense model into a sparse one, and training the demo model. They need `examples`."""

from vidattn.training.demo import held_out_loss, save_demo, train_demo, use_attention, write_samples
from vidattn.training.distillation import Distillation, distil

__all__ = ["Distillation", "distil", "held_out_loss", "save_demo", "train_demo", "use_attention", "write_samples"]
