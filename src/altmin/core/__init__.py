"""What all solvers share: the context, the driver, validation, assessment and results."""
