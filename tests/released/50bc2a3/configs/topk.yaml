# Per-token top-k in every layer and at every step: each query token keeps its 32 best blocks of 128 keys.
attention: {type: topk, top_k: 32, chunk: [4, 4, 8]}
