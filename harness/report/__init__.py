"""Renderers. Each only shows a `Comparison`; none decides anything."""

# In report.md. Whoever posts the text elsewhere replaces it, since the file does not travel.
PICTURE = "![Learning curves before and after](summary.png)"
