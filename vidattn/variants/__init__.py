"""The built-in variants. Importing one registers it."""

from vidattn.variants.bsa import BlockSparse as BlockSparse
from vidattn.variants.dense import Dense as Dense
