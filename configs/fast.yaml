# As `auto`, on little over half as many keys. Not measured on released weights.
preset: auto
sparsity: 0.93
warmup:
  - {first: 30%, sparsity: 0.85}
  - {first: 10%, sparsity: 0.65}
