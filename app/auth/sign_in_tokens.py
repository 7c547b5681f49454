"""Tokens for sign-in links. They are held in memory, so a restart invalidates them."""

import secrets
import time

from app.auth.service import hash_secret

LIFETIME_SECONDS = 3600


class SignInTokens:
    """Single-use tokens that map to keys. A link stays in browser history, so it can't contain the key."""

    def __init__(self) -> None:
        self._entries_by_digest: dict[str, tuple[str, float]] = {}

    def issue_token(self, secret: str, lifetime_seconds: float = LIFETIME_SECONDS) -> str:
        """Return a new sign-in token, redeemable once for the API key `secret` within `lifetime_seconds`."""
        token = secrets.token_hex(16)
        self._entries_by_digest[hash_secret(token.encode())] = secret, time.time() + lifetime_seconds
        return token

    def redeem_token(self, token: str) -> str | None:
        """Invalidate the sign-in `token` and return its API key, or None if unknown, used or expired."""
        secret, expires_at = self._entries_by_digest.pop(hash_secret(token.encode()), (None, 0.0))
        return secret if time.time() < expires_at else None
