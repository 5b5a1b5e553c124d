"""Every sentence and figure. Nothing here decides anything."""
