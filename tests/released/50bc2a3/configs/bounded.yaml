# Each head keeps the keys that it needs for an error bound, tighter in the first steps. Not measured on released weights.
attention: {type: cluster, max_error: 0.05, block: 64, precision: auto}
overrides:
  - {steps: {first: 20%}, attention: {type: cluster, max_error: 0.025, block: 64, precision: auto}}
  - {tokens: {below: 15000}, attention: {type: dense}}
