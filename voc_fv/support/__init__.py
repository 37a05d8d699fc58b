"""General utilities that are independent of images: files, progress bars, settings and YAML."""
