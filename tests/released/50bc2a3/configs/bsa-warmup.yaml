# For weights trained with dense attention: the early steps, which settle the layout, and the first layer stay exact.
attention: {type: bsa, sparsity: 0.875, chunk: [4, 4, 8]}
overrides:
  - {steps: {first: 20%}, attention: {type: dense}}
  - {layers: [0], attention: {type: dense}}
