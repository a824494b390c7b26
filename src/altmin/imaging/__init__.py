"""Reconstruction of images and video, in the terms of the instruments that measure them."""

import lazy_loader

# The public names are those that __init__.pyi imports.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
