# Two zones, each of which can carry 4,000 output tokens a second.
#   backstay plan tiers --config examples/tiers.yaml --load 4000
#   backstay plan tiers --config examples/tiers.yaml --load 5000

replicas:
  - {url: "http://127.0.0.1:8001", name: a1, node: n1, zone: dc-a, region: eu, tokens_per_second: 2000}
  - {url: "http://127.0.0.1:8002", name: a2, node: n2, zone: dc-a, region: eu, tokens_per_second: 2000}
  - {url: "http://127.0.0.1:8003", name: b1, node: n3, zone: dc-b, region: eu, tokens_per_second: 2000}
  - {url: "http://127.0.0.1:8004", name: b2, node: n4, zone: dc-b, region: eu, tokens_per_second: 2000}

slos:
  - {name: completion, target: 99.9%}

costs: {gpu_hour: 2.50}

planning:
  failures:          # made up; write your own
    - {kind: node, mtbf: 240d, repair: 20h}
    - {kind: zone, mtbf: 365d, repair: 4h}
    - {kind: region, mtbf: 1460d, repair: 4h}
