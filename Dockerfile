FROM python:3.14-slim AS build
RUN python -m venv /opt/fitwell
COPY . /source
RUN /opt/fitwell/bin/pip install --no-cache-dir --only-binary :all: -c /source/constraints.txt "/source[dask]"

FROM python:3.14-slim
COPY --from=build /opt/fitwell /opt/fitwell
RUN useradd --uid 10001 --create-home fitwell && install -d -o fitwell -m 700 /data
USER 10001
WORKDIR /home/fitwell
ENV PATH=/opt/fitwell/bin:$PATH \
    NUMBA_CACHE_DIR=/home/fitwell/kernels \
    FITWELL_DATA_DIR=/data \
    FITWELL_HOST=0.0.0.0

# Compiles the kernels for this processor. On another kind, a worker compiles them again when it starts.
RUN python -m app.worker.warmup

VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=40s \
    CMD ["python", "-c", "import http.client as h, os; p = os.environ.get('FITWELL_PORT', ''); c = h.HTTPConnection('127.0.0.1', int(p) if p.isdigit() else 8000, timeout=4); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
CMD ["fitwell", "serve"]
