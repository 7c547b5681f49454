"""API keys, scopes and request authentication."""
