# A router, a prefill worker and a decode worker on CPUs:
#   BATON_CLUSTER_TOKEN=$(openssl rand -hex 16) docker compose up --build
name: baton

x-environment: &environment
  BATON_MODEL_PATH: &model ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  BATON_CLUSTER_TOKEN: ${BATON_CLUSTER_TOKEN:?give the cluster a secret, such as the output of openssl rand -hex 16}
  BATON_HOST: 0.0.0.0
  HF_TOKEN: ${HF_TOKEN:-}
  # The latency targets are passed on only if they are set.
  BATON_TTFT_TARGET:
  BATON_ITL_TARGET:
  # Baton ignores this variable. It makes Compose replace every container when the revision changes.
  REVISION: ${REVISION:-}

x-service: &service
  environment: *environment
  volumes: [cache:/var/cache/baton]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  restart: unless-stopped
  depends_on:
    revision: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:30000/health')"]
    interval: 5s
    start_period: 30m

x-worker: &worker
  <<: *service
  shm_size: 256m
  # A worker drains for 10 s.
  stop_grace_period: 20s
  build: {context: ., dockerfile: docker/worker-cpu.Dockerfile}

services:
  # This service resolves the model's branch once, so that a restart loads the same commit.
  revision:
    build: {context: ., dockerfile: docker/router.Dockerfile}
    entrypoint: [python3, -m, baton_router.deploy.revision]
    command: [*model, "${REVISION:-}", --config-file, &pinned /var/cache/baton/revision.yaml]
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: [cache:/var/cache/baton]
    read_only: true
    cap_drop: [ALL]
  router:
    <<: *service
    environment:
      <<: *environment
      # These two are passed on only if they are set. A blank one stops the router.
      BATON_API_KEY:
      BATON_ADMIN_API_KEY:
    build: {context: ., dockerfile: docker/router.Dockerfile}
    command: [router, --config, *pinned, --discovery, "static://prefill:30001,decode:30001"]
    ports: ["127.0.0.1:30000:30000"]
    # A router gives its accepted requests up to 600 s.
    stop_grace_period: 610s
    # Compose then stops the router first, so that it drains while the workers are still running.
    depends_on: [prefill, decode]
  prefill:
    <<: *worker
    command: [worker, --config, *pinned, --role, prefill, --max-total-tokens, "16384"]
  decode:
    <<: *worker
    command: [worker, --config, *pinned, --role, decode, --max-total-tokens, "16384"]

volumes:
  cache:
