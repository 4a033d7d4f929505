# The preset `auto` at any size. It would leave a video as small as the demo's to the stock attention.
preset: auto
min_tokens: 0
