# The preset `auto` without its size rule, which would leave a video as small as the demo's dense.
attention: {type: cluster, sparsity: 0.86, block: 64, precision: auto}
overrides:
  - {steps: {first: 20%}, attention: {type: dense, precision: auto}}
  - {layers: [0], attention: {type: dense, precision: auto}}
