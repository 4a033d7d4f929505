"""The built-in variants. Importing one registers it."""

from vidattn.variants.bsa import BlockSparse as BlockSparse
from vidattn.variants.dense import Dense as Dense
from vidattn.variants.softpick import Softpick as Softpick
from vidattn.variants.topk import TopK as TopK
