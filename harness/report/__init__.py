"""Turn results into sentences, tables and figures. Nothing here affects a verdict."""
