"""What runs inside a run's own Python, from a copy of this folder.

That Python may be any from 3.8 on and need not have curvediff, and a module imported here would
hide a project's of the same name: so these files start with what every interpreter has loaded.
"""
