# For Wan 2.1 and 2.2. Not measured on its released weights.
preset: auto
