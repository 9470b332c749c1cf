"""A small harness with nvbench's conventions: define, select, measure, store and report."""
