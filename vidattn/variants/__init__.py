"""The built-in variants. Importing one registers it."""

from vidattn.variants.dense import Dense as Dense
