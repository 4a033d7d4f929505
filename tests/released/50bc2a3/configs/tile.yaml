# Sliding tile attention in every layer and at every step: each chunk sees the 27 chunks around it.
attention: {type: tile, window: [3, 3, 3], chunk: [4, 4, 8]}
