"""Readers for each on-disk data set format."""
