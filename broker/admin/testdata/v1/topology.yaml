version: 1
x-team: &team payments
topics:
  - name: shop.orders
    owner: *team
    partitions: 12
    replicas: 3
    min_in_sync: 2
    retention: 7d12h
    max_length: 1_000_000
    groups:
      - name: billing
        owner: finance
        unordered: true
        start: latest
        filter: ["eu.*", "us.>"]
        retry_tiers: [5s, 1m]
        dead_letter_topic: shop.failures
        dead_letter_owner: support
      - name: audit
        dead_letter_topic: none
  - name: shop.ledger
    retention: forever
