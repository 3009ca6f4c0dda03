# A fleet that passes every drill. No engine need be running.
#   backstay drill --config examples/drills.yaml

replicas:
  - {url: "http://127.0.0.1:8001", name: a1, node: n1, zone: dc-a, region: eu}
  - {url: "http://127.0.0.1:8002", name: b1, node: n2, zone: dc-b, region: eu}
  - {url: "http://127.0.0.1:8003", name: c1, node: n3, zone: dc-c, region: us}

limits: {max_input_tokens: 8192, per_user_concurrency: 4}
lanes:
  - {name: short, max_input_tokens: 2048}
  - {name: long, max_input_tokens: 8192, concurrency: 3}

failover: {stall_timeout: 2s}
canary: {interval: 10s}

drills:
  recover_within: 10s
  each: {wrong-answers: {recover_within: 20s}}   # these last until the next canary
