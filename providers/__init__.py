"""One module for each wire protocol or back end. The registry finds them by name."""
