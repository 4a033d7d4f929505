version: 1
attention:
  type: vsa
  sparsity: 0.6
  chunk: [2, 2, 4]
overrides:
- steps: {first: 1}
  attention:
    type: vsa
    sparsity: 0.3
    chunk: [2, 2, 4]
