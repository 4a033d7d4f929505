# The default: `cluster` wherever it saves time, after dense first steps. Not measured on released weights.
attention: {type: cluster, sparsity: 0.86, block: 64, precision: auto}
overrides:
  - {steps: {first: 20%}, attention: {type: dense, precision: auto}}
  - {layers: [0], attention: {type: dense, precision: auto}}
  - {tokens: {below: 10000}, attention: {type: dense}}
