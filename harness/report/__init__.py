"""Renderers. Each only shows a `Comparison`; none decides anything."""
