# Faster than `auto`, with more error in each call and a shorter warm-up. Not measured on released weights.
attention: {type: cluster, sparsity: 0.94, block: 64, precision: auto}
overrides:
  - {steps: {first: 1}, attention: {type: dense, precision: auto}}
  - {steps: {first: 10%}, attention: {type: dense, precision: auto}}
  - {tokens: {below: 10000}, attention: {type: dense}}
