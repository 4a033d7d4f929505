# For HunyuanVideo. Not measured on its released weights.
preset: auto
