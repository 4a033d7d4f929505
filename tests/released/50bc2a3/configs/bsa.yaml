# 3D block-sparse attention in every layer and at every step: each query block keeps an eighth of the key blocks.
attention: {type: bsa, sparsity: 0.875, chunk: [4, 4, 8]}
