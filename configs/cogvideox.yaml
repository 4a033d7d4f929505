# For CogVideoX: more keys than `auto`, for its shorter sequences. Not measured on its released weights.
preset: auto
sparsity: 0.82
