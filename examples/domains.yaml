# Two zones, and a model that is one tenth of the way through an upgrade.
#   backstay serve --config examples/domains.yaml
#   backstay rollback

replicas:
  - {url: "http://127.0.0.1:8001", name: a1, node: n1, zone: dc-a, region: eu, version: 2026-11}
  - {url: "http://127.0.0.1:8002", name: a2, node: n1, zone: dc-a, region: eu, version: 2026-12}
  - {url: "http://127.0.0.1:8003", name: b1, node: n2, zone: dc-b, region: eu, version: 2026-11}
  - {url: "http://127.0.0.1:8004", name: b2, node: n3, zone: dc-b, region: eu, version: 2026-12}

location:
  zone: dc-a         # the gateway's own
  far_share: 0.05    # what dc-b gets while dc-a has room

models:
  sim:
    versions:        # oldest first, so that a rollback knows where to go
      - {name: 2026-11, weight: 90}
      - {name: 2026-12, weight: 10}
