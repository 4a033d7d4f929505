# Exact attention by PyTorch's own kernels: the baseline for speed and quality.
attention: {type: dense}
