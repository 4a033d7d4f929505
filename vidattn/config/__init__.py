"""Reading configs: from a preset's name, a file or a mapping to the variant of each layer and step."""
