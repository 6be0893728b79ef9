"""Esper grows a neural network while it trains."""
