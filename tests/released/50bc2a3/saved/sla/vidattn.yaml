version: 1
attention: {type: sla, sparsity: 0.6, block: 16, key_block: 16}
overrides:
- steps: {first: 1}
  attention: {type: sla, sparsity: 0.3, block: 16, key_block: 16}
