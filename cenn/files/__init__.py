"""Format-independent file handling: atomic writes, format versions, provenance and downloads."""
