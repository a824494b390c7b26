"""The files that altmin stores: models and checkpoints."""
