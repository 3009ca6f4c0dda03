# Two tenants, each with its own key, priority and limits.
#   export CHAT_KEY=$(openssl rand -hex 24) BATCH_KEY=$(openssl rand -hex 24)
#   backstay serve --config examples/tenants.yaml

replicas:
  - url: http://127.0.0.1:8001
  - url: http://127.0.0.1:8002

tenants:
  chat:
    keys: ["${CHAT_KEY}"]    # or sha256:HEX, from: printf %s "$CHAT_KEY" | sha256sum
    priority: high
    rate: {per_second: 20, burst: 40}
  batch:
    keys: ["${BATCH_KEY}"]
    priority: low            # waits behind chat, and is shed first
    concurrency: 8
    tokens_per_minute: 200000
