"""The benchmark behind scripts/benchmark. docs/performance.md gives the method."""
