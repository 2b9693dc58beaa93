"""The backends that read, decode and crop batches on the host: the native one and FFCV."""
