# The four services, each in its own container, meeting at Redis:
#
#     export BATON_CLUSTER_TOKEN=$(openssl rand -hex 32)
#     MODEL=HuggingFaceTB/SmolLM2-135M-Instruct docker compose -f deploy/compose.yaml up --build
name: baton

x-service: &service
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  stop_grace_period: 35s
  depends_on: [redis]
  volumes:
    - cache:/home/baton/.cache
  environment:
    BATON_MODEL_PATH: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    BATON_REDIS_URL: redis://redis:6379
    BATON_HOST: 0.0.0.0
    BATON_CLUSTER_TOKEN: ${BATON_CLUSTER_TOKEN:?set it to a secret of 16 characters or more}
    BATON_API_KEY: ${BATON_API_KEY:-}
    HF_TOKEN: ${HF_TOKEN:-}

services:
  router:
    <<: *service
    command: [router]
    ports:
      - 127.0.0.1:30000:30000
      - 127.0.0.1:30001:30001
  tokenizer:
    <<: *service
    command: [tokenizer]
  prefill:
    <<: *service
    command: [prefill, --local-workers, "2"]
  decode:
    <<: *service
    command: [decode, --local-workers, "2"]
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""]

volumes:
  cache:
