# For FastVideo's FastWan checkpoints, given as `weights`. The 14B ones use sparsity 0.9. No released one was run.
attention: {type: vsa, sparsity: 0.8}
