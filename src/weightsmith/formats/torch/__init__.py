"""State dicts for `torch.load`, bare or in an envelope."""
