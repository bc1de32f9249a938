"""Learning rules: the published ones, and the guided and whitened variants."""
