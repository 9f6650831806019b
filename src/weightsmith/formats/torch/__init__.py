"""State dicts for `torch.load`, bare or in an envelope.

format.py is the format, and needs no torch. optimizer.py makes a fresh optimizer's state for an envelope.
"""
