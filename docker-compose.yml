# echo "POSTGRES_PASSWORD=$(openssl rand -hex 24)" > .env
# docker compose up -d --build
# KEY=$(docker compose run --rm -T api fitwell keys create --scope write)

x-fitwell: &fitwell
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 20s
  environment:
    # The driver reads the password from PGPASSWORD, where no character needs escaping.
    FITWELL_DATABASE_URL: postgresql://fitwell@postgres/fitwell
    PGPASSWORD: ${POSTGRES_PASSWORD:?put POSTGRES_PASSWORD in .env}
    FITWELL_PUBLIC_URL: ${FITWELL_PUBLIC_URL:-}
    FITWELL_JOB_MEMORY_MB: ${FITWELL_JOB_MEMORY_MB:-}
    FITWELL_DASK_ADDRESS: ${FITWELL_DASK_ADDRESS:-}
  volumes:
    - data:/data
  depends_on:
    postgres:
      condition: service_healthy

# Whoever reaches a Dask port can run code there, so none is published.
x-dask: &dask
  profiles: [dask]
  build: .
  init: true
  restart: unless-stopped
  healthcheck:
    disable: true

services:
  api:
    <<: *fitwell
    command: [fitwell, serve, --workers, "0"]
    ports:
      - "${FITWELL_PUBLISH:-127.0.0.1:8000}:8000"

  worker:
    <<: *fitwell
    command: [fitwell, worker]
    deploy:
      replicas: ${FITWELL_WORKERS:-2}
    healthcheck:
      disable: true  # the image's check asks the API

  # With COMPOSE_PROFILES=dask and FITWELL_DASK_ADDRESS=tcp://dask-scheduler:8786 in .env.
  dask-scheduler:
    <<: *dask
    command: [dask, scheduler, --no-dashboard]

  dask-worker:
    <<: *dask
    command: [dask, worker, "tcp://dask-scheduler:8786", --no-dashboard]
    volumes:
      - data:/data:ro
    deploy:
      replicas: ${FITWELL_DASK_WORKERS:-2}

  postgres:
    # A later major version can't open a volume that this one wrote without a dump and restore.
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: fitwell
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put POSTGRES_PASSWORD in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that sets up a new database listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, fitwell]
      interval: 2s
      retries: 30

volumes:
  data:
  postgres:
