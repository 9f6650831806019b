"""Layer files and activation dumps for the tkDNN inference engine."""
