"""Files of images and raw scanner data."""
