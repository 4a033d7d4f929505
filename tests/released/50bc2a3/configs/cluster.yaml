# Blocks of similar tokens in every layer and at every step: an eighth of them exact, and centroids for the rest.
attention: {type: cluster, sparsity: 0.875}
