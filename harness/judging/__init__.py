"""From runs to evidence to a verdict. Nothing here opens a file or words a sentence."""
