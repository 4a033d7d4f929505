# Tuned on DemoPipeline, cpu, 4 steps, prompt 'a red circle moving up'
# Estimated error 5.95% of a budget of 6.00%. Self-attention is 1.82x as fast as dense.
# Each candidate, if it ran everywhere:
#   error  3.94%,  1.52x: {type: bsa, sparsity: 75%, chunk: 4x4x4}
#   error 14.50%,  4.15x: {type: bsa, sparsity: 0.9375}
version: 1
attention: {type: dense}
overrides:
- steps: {from: 0%, to: 25%}
  attention: {type: bsa, sparsity: 75%, chunk: 4x4x4}
- steps: {from: 25%, to: 50%}
  layers: [1, 2, 3, 4]
  attention: {type: bsa, sparsity: 75%, chunk: 4x4x4}
- steps: {from: 25%, to: 50%}
  layers: [0]
  attention: {type: bsa, sparsity: 0.9375}
- steps: {from: 50%, to: 75%}
  layers: [2, 4]
  attention: {type: bsa, sparsity: 75%, chunk: 4x4x4}
- steps: {from: 50%, to: 75%}
  layers: [0, 1, 3]
  attention: {type: bsa, sparsity: 0.9375}
- steps: {from: 75%, to: 100%}
  layers: [2, 3]
  attention: {type: bsa, sparsity: 75%, chunk: 4x4x4}
- steps: {from: 75%, to: 100%}
  layers: [0, 1]
  attention: {type: bsa, sparsity: 0.9375}
