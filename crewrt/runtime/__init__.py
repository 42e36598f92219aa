"""Runs, steps, the journal, streams and pauses."""
