"""Opens, writes and replaces a checkpoint's files, on a local path or an fsspec URL."""
