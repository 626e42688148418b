# The four services, each in its own container, meeting at Redis. docs/deploy.md is the guide.
#
#     cd deploy
#     MODEL=HuggingFaceTB/SmolLM2-135M-Instruct docker compose up --build --wait
#     docker compose exec router cat /secrets/router/api-key
#
# Settings go into a file .env beside this one: FLAGS=--max-n 8, or BATON_MAX_N=8.
name: baton

x-container: &container
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-image: &image
  <<: *container
  # The router's entry builds it, once for all.
  image: baton:cpu
  pull_policy: never
  # It makes the secrets and claims a worker's GPU, and is then `baton` or Redis.
  entrypoint: [python, -m, baton.cli.container]
  init: true
  read_only: true
  tmpfs: [/tmp]

x-environment: &environment
  BATON_MODEL_PATH: ${BATON_MODEL_PATH:-${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}}
  HF_TOKEN: ${HF_TOKEN:-}
  BATON_HOST: 0.0.0.0
  # A secret that is left empty is made on the first start, and kept in a volume.
  SECRETS_DIR: /secrets
  BATON_CLUSTER_TOKEN: ${BATON_CLUSTER_TOKEN:-}
  REDIS_PASSWORD: ${REDIS_PASSWORD:-}
  # What .env says about these is not for every service.
  BATON_API_KEY: ""
  BATON_ADMIN_API_KEY: ""
  GRAFANA_PASSWORD: ""
  # Else a change of scale would change every container, and replace it.
  PREFILL_WORKERS: ""
  DECODE_WORKERS: ""

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 10s
  retries: 3
  # Time for a download. It ends at the first success.
  start_period: ${START_PERIOD:-1h}

x-service: &service
  <<: *image
  env_file:
    - { path: .env, required: false }
  # Longer than --drain-timeout, after which a worker still stores its last pages.
  stop_grace_period: ${STOP_GRACE_PERIOD:-45s}
  depends_on: [redis]

x-worker: &worker
  <<: *service
  environment:
    <<: *environment
    BATON_ENABLE_HIERARCHICAL_CACHE: ${BATON_ENABLE_HIERARCHICAL_CACHE:-true}
    BATON_HICACHE_RATIO: ${BATON_HICACHE_RATIO:-1}
    BATON_HICACHE_STORAGE_BACKEND: ${BATON_HICACHE_STORAGE_BACKEND:-file}
    BATON_HICACHE_STORAGE_DIR: /pages
    # Replicas cannot know their number, so memory is divided for this many. They share the cores.
    BATON_LOCAL_WORKERS: ${BATON_LOCAL_WORKERS:-4}
    BATON_TURN_FILE: ${BATON_TURN_FILE-/locks/turn}
    LOCKS_DIR: /locks
  # A worker's ranks meet in shared memory, of which Docker would give 64 MB. Only use takes any.
  shm_size: 2gb
  volumes:
    - model-cache:/home/baton/.cache
    - ${MODELS_DIR:-models}:/models:ro
    - pages:/pages
    - locks:/locks
    - cluster-secret:/secrets/cluster
    - redis-secret:/secrets/redis

services:
  router:
    <<: *service
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    command: router ${FLAGS:-}
    environment:
      <<: *environment
      BATON_PORT: 30000
      BATON_GRPC_PORT: 30001
      BATON_API_KEY: ${BATON_API_KEY:-}
      BATON_ADMIN_API_KEY: ${BATON_ADMIN_API_KEY:-}
    ports:
      - ${PUBLISH_ADDRESS:-127.0.0.1}:${HTTP_PORT:-30000}:30000
      - ${PUBLISH_ADDRESS:-127.0.0.1}:${GRPC_PORT:-30001}:30001
    networks: [default, monitoring]
    volumes:
      - ${MODELS_DIR:-models}:/models:ro
      - router-secrets:/secrets/router
      - cluster-secret:/secrets/cluster
      - redis-secret:/secrets/redis
    healthcheck:
      <<: *healthcheck
      test: [CMD, baton, health, router]
    # They may start in any order. This makes them outlast the router while it drains.
    depends_on: [tokenizer, prefill, decode, redis]

  tokenizer:
    <<: *service
    command: tokenizer ${FLAGS:-}
    environment: *environment
    volumes:
      - model-cache:/home/baton/.cache
      - ${MODELS_DIR:-models}:/models:ro
      - cluster-secret:/secrets/cluster
      - redis-secret:/secrets/redis
    healthcheck:
      <<: *healthcheck
      test: [CMD, baton, health, tokenizer]

  prefill:
    <<: *worker
    command: prefill ${FLAGS:-}
    deploy:
      replicas: ${PREFILL_WORKERS:-1}
    healthcheck:
      <<: *healthcheck
      test: [CMD, baton, health, prefill]

  decode:
    <<: *worker
    command: decode ${FLAGS:-}
    deploy:
      replicas: ${DECODE_WORKERS:-1}
    healthcheck:
      <<: *healthcheck
      test: [CMD, baton, health, decode]

  # It saves nothing: after a restart the index is written again, and stored responses are gone.
  redis:
    <<: *image
    command: [redis-server, --save, ""]
    environment:
      SECRETS_DIR: /secrets
      REDIS_PASSWORD: ${REDIS_PASSWORD:-}
    volumes:
      - redis-secret:/secrets/redis
    healthcheck:
      <<: *healthcheck
      # It answers, and wants its password.
      test: redis-cli ping | grep NOAUTH
      start_period: 1m

  prometheus:
    <<: *container
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    networks: [monitoring]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      start_period: 5m

  # compose.grafana.yaml publishes its port.
  grafana:
    <<: *container
    profiles: [monitoring]
    image: grafana/grafana:12.3.1
    # Gives `admin` a password that is made on the first start, and then runs the image's script.
    entrypoint:
      - sh
      - -ec
      - |
        file=$$GF_PATHS_DATA/admin-password
        if [ -z "$$GF_SECURITY_ADMIN_PASSWORD" ]; then
          [ -s "$$file" ] || (umask 077; od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >"$$file")
          GF_SECURITY_ADMIN_PASSWORD=$$(cat "$$file")
        fi
        exec "$$0"
    command: [/run.sh]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/baton.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    networks: [monitoring]
    volumes:
      - ./monitoring/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./monitoring/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./monitoring/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *healthcheck
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      start_period: 5m
    depends_on: [prometheus]

networks:
  # Whoever reaches a worker's NIXL ports has its memory, so these two meet only the router.
  monitoring:

volumes:
  model-cache:
  # Empty: it stands in for MODELS_DIR.
  models:
  pages:
  locks:
  router-secrets:
  cluster-secret:
  redis-secret:
  prometheus:
  grafana:
