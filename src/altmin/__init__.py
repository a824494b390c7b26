"""Recover low-rank matrices and sparse signals from too few measurements.

Every name loads on first use, so that importing the package costs nothing.
"""

import lazy_loader

__version__ = "0.2.0.dev0"

# The public names are those that __init__.pyi imports.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
