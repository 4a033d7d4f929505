# Radial attention in every layer and at every step: the first frame, and a band that narrows with distance in time.
attention: {type: radial, band: 1.0, chunk: [4, 4, 8]}
