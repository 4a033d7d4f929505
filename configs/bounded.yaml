# Each head keeps the keys that it needs for an error bound, tighter in the first steps. Not measured on released weights.
preset: auto
attention: {type: cluster, max_error: 0.05, block: 64, correction: true, precision: auto}
warmup:
  - {first: 20%, max_error: 0.025}
overrides:
  - {pairs: {below: 225_000_000}, attention: {type: dense}}
