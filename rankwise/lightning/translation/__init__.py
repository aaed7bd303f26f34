"""From what Lightning projects pass to their Trainer, to the arguments of ``rankwise.connect``."""
