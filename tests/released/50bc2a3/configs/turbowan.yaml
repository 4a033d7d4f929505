# For TurboDiffusion's TurboWan checkpoints, given as `weights`. No released one was run.
attention: {type: sla, sparsity: 0.9}
