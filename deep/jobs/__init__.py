"""Applications built on `deep`, which `cenn classify` and `cenn forecast` run."""
