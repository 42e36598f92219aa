"""Tasks, and the crews that run them."""
