"""One package for each public solver, and the methods and validation that several share."""
