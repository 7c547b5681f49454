"""Chart data: loaded by the API process and parsed by the render process."""
