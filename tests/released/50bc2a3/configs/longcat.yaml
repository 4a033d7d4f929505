# The setting of LongCat-Video's released model, whose weights were trained for it.
attention: {type: bsa, sparsity: 0.9375, chunk: [4, 4, 4]}
