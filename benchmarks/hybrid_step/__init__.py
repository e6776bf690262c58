"""A whole S5 training step, beside the same model in plain PyTorch."""
