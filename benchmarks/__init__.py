"""Speed, memory and accuracy beside the installed peers: ``python -m benchmarks [NAME ...]``."""
