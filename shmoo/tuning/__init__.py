"""The driver of a sweep: what to measure next, on which device, and when to stop."""
