# For Wan 2.1 and 2.2. Not measured on its released weights.
# The dense steps and layer follow the schedules published for sparse attention on it.
attention: {type: cluster, sparsity: 0.86, block: 64, precision: auto}
overrides:
  - {steps: {first: 20%}, attention: {type: dense, precision: auto}}
  - {layers: [0], attention: {type: dense, precision: auto}}
  - {tokens: {below: 10000}, attention: {type: dense}}
