# See docs/operating.md. To serve agent files, mount them and add them to both commands.
x-reinlog: &reinlog
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 45s
  environment:
    REINLOG_STORE: postgresql://reinlog@postgres/reinlog
    REINLOG_TEMPORAL: temporal:7233
    PGPASSWORD: ${POSTGRES_PASSWORD:?}
    REINLOG_API_KEY: ${REINLOG_API_KEY:?}
    ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
  volumes: [workspaces:/workspaces]
  depends_on:
    postgres: { condition: service_healthy }
    temporal: { condition: service_healthy }
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8400/health')"]

services:
  server:
    <<: *reinlog
    command: serve --host 0.0.0.0 --port 8400 --workspaces /workspaces
    ports: ["127.0.0.1:8400:8400"]
  worker:
    <<: *reinlog
    command: worker --host 0.0.0.0 --port 8400 --workspaces /workspaces
  postgres:
    image: pgvector/pgvector:pg18
    restart: unless-stopped
    environment:
      POSTGRES_USER: reinlog
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, reinlog]
      interval: 2s
      retries: 30
  temporal:
    image: temporalio/temporal
    restart: unless-stopped
    command: server start-dev --headless --ip 0.0.0.0 --db-filename /home/temporal/temporal.db
    volumes: [temporal:/home/temporal]
    healthcheck:
      test: [CMD, temporal, operator, cluster, health]
      interval: 2s
      retries: 30

volumes:
  postgres:
  temporal:
  workspaces:
