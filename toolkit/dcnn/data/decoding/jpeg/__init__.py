"""Partial decoding of JPEG files.

A baseline JPEG is one bit string of Huffman-coded minimum coded units (MCUs) of 8 or 16 pixels per side. The
MCUs under a crop are copied into a smaller JPEG, which libjpeg-turbo decodes to the same pixels.
"""
