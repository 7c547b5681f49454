"""Session cookie routes. A browser can't add a header to a link, an image or an event stream."""

from fastapi import APIRouter, Request, Response

from app.auth.authentication import COOKIE_NAME, parse_bearer_token

router = APIRouter(tags=["Browser sessions"])


def set_key_cookie(request: Request, response: Response, secret: str | None) -> None:
    """Store the API key `secret` in an HttpOnly, SameSite=Strict session cookie on `response`.

    None deletes the cookie. `request` determines its path and its Secure attribute.
    """
    response.set_cookie(
        COOKIE_NAME,
        secret or "",
        max_age=None if secret else 0,
        path=request.scope["root_path"] or "/",
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="strict",
    )


@router.post("/session", status_code=204)
async def sign_in(request: Request, response: Response) -> None:
    """Store the key from the `Authorization` header in a cookie, which authenticates later requests."""
    secret = parse_bearer_token(request.headers.get("authorization", "").encode("latin-1"))
    if secret and "key_id" in request.scope:
        set_key_cookie(request, response, secret.decode())


@router.delete("/session", status_code=204)
async def sign_out(request: Request, response: Response) -> None:
    """Delete the session cookie. The key remains valid."""
    set_key_cookie(request, response, None)
