"""`topk`: every query token chooses its own key blocks (Native Sparse Attention, Yuan et al., 2025)."""
