"""`stand_in` puts this folder on its child processes' PYTHONPATH. It must hold no other module."""
