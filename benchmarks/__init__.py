"""crewrt beside its peers and a bare floor. docs/performance.md gives the method."""
