# Only for LoRAs distilled with SLA's choice of blocks, such as lightx2v's for MiniMax H3. No released one was run.
attention: {type: sla, linear: false, sparsity: 0.85, precision: auto}
