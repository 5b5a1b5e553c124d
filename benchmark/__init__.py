"""Scripts that measure the product. Run them as `python -m benchmark.NAME`."""
