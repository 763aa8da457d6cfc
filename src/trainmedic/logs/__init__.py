"""Text to evidence: finds and reads logs, parses what is in them, and keeps the catalogue of error signatures."""
