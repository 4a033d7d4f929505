# Softpick in place of softmax, over all keys. Weights trained with softmax need fine-tuning for it.
attention: {type: softpick}
