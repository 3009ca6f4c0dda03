# Limits and lanes that keep one caller from hurting another.
#   backstay serve --config examples/isolation.yaml

replicas:
  - url: http://127.0.0.1:8001
  - url: http://127.0.0.1:8002

limits:
  max_input_tokens: 8192     # a longer prompt gets 413 and reaches no engine
  max_output_tokens: 1024    # clamps, and the reply says so in a header
  max_batch_tokens: 16384    # tokens in flight on one replica
  request_timeout: 30s
  global_concurrency: 32
  per_user_concurrency: 4    # one user's fifth request at once gets 429
  per_session_turns: 50

failover: {stall_timeout: 2s}  # well under the short lane's timeout, so that its requests can move

# A prompt takes the smallest lane that fits it. Each lane queues 256 requests by default.
lanes:
  - {name: short, max_input_tokens: 2048, concurrency: 16, timeout: 8s}
  - {name: long, max_input_tokens: 8192, concurrency: 4, timeout: 30s, pool: default}
