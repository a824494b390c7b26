"""Image priors, as denoisers."""
