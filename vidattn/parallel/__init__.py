"""Attention over a sequence that is split among processes. The public name is `vidattn.parallel_attention`.

With P ranks, and T the bytes of the whole sequence's q, a rank sends 4T(P - 1)/P^2 each way under Ulysses. On a ring it
sends 2T(P - 1)/P forward and twice that backward, beside the kernel. There `bsa` adds at most 4T/P each way, to move
the tokens into block order and back, and the means of the key blocks.
"""
