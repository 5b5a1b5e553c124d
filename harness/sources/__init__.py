"""Readers that turn what people have (a store, logs, tables, W&B) into a `Side`."""
