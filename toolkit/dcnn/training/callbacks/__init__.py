"""The callback that controls a run, and the handling of the user's callbacks."""
