"""Turn runs into statistics and a verdict. Nothing here does any I/O."""
