"""Where runs run. An executor starts queued runs; each run then records its own outcome."""
