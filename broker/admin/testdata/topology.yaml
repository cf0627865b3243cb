version: 1
topics:
  - name: orders
    owner: payments
    partitions: 12
    replicas: 3
    min_in_sync: 2
    retention: 7d
    max_length: 1000000
    groups:
      - name: billing
        dead_letter_owner: on-call
      - name: emails
        owner: café
        unordered: true
        filter: [eu.*]
        start: latest
        retry_tiers: [5s, 1m, 15m]
        dead_letter_topic: failed-emails
      - name: ledger
        dead_letter_topic: none
