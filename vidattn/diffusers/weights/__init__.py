"""The variants' weights: keeping, finding, loading and saving them."""
