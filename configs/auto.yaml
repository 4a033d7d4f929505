# The default: `cluster` wherever it saves time, with more keys in the first steps. Not measured on released weights.
attention: {type: cluster, sparsity: 0.86, budget: call, block: 64, correction: true, precision: auto}
fuse_norm_rope: true
never_slower: true
warmup:
  - {first: 30%, sparsity: 0.75}
  - {first: 10%, sparsity: 0.49}
overrides:
  - {pairs: {below: 100_000_000}, attention: {type: dense}}
  - {tokens: {below: 4000}, attention: {type: dense}}
