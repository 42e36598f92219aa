"""The agent, its loop and its tools."""
