"""The process pool that renders charts. Altair and its JavaScript engine are large and hold the GIL."""

from importlib import import_module
from typing import Annotated

from fastapi import Depends, Request

from app.core.process_pool import PoolConfig, ProcessPool


def _initialize_renderer() -> None:
    """Import Altair and start the JavaScript engine. This runs only in the pool's process."""
    import_module("app.web.charts.theme")
    import_module("vl_convert").vegalite_to_svg({"mark": "point", "data": {"values": [{}]}})


RENDER_POOL_CONFIG = PoolConfig(_initialize_renderer, 1, "Chart rendering")


async def _get_render_pool(request: Request) -> ProcessPool:
    """Return the application's process pool for chart rendering, as a FastAPI dependency."""
    render_pool: ProcessPool = request.app.state.render_pool
    return render_pool


RenderPoolDep = Annotated[ProcessPool, Depends(_get_render_pool)]
