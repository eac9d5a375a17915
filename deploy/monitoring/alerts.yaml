# docs/monitoring.md explains each alert. A group whose engine you do not run stays quiet.
groups:
  - name: disagg-vllm
    rules:
      - alert: DisaggLoadsFailing
        expr: |
          rate(vllm:disagg_failed_loads_total[5m])
            / (rate(vllm:disagg_failed_loads_total[5m]) + rate(vllm:disagg_load_seconds_count[5m])) > 0.05
        for: 5m
        labels: {severity: critical, exporter: vllm}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the cache loads on {{ $labels.instance }} fail"
          description: Its log says why, after "was not loaded".

      - alert: DisaggOffersFailing
        expr: increase(vllm:disagg_failed_offers_total[5m]) > 0
        for: 10m
        labels: {severity: warning, exporter: vllm}
        annotations:
          summary: "{{ $labels.instance }} keeps failing to send its caches"
          description: Its log says why, after "was not sent".

      - alert: DisaggLeasesExpiring
        expr: increase(vllm:disagg_expired_leases_total[5m]) > 0
        for: 10m
        labels: {severity: warning, exporter: vllm}
        annotations:
          summary: "{{ $labels.instance }} keeps prefilling prompts that no decode server claims"
          description: Check the router, and that the decode servers can reach this one.

      - alert: DisaggLinkFellBack
        expr: increase(vllm:disagg_fallbacks_total[1h]) > 0
        labels: {severity: warning, exporter: vllm}
        annotations:
          summary: "{{ $labels.instance }} has made a link that is slower than it should be"
          description: Its log says why, after "is a fallback".

      - alert: DisaggLoadsSlow
        expr: histogram_quantile(0.9, rate(vllm:disagg_load_seconds_bucket[5m])) > 1
        for: 15m
        labels: {severity: warning, exporter: vllm}
        annotations:
          summary: "One in ten cache loads on {{ $labels.instance }} takes over {{ $value | humanizeDuration }}"
          description: See "The link is slow" in docs/troubleshooting.md.

      - alert: DisaggBlocksStuck
        expr: |
          vllm:disagg_held_blocks > 0
            unless ignoring (direction, path) rate(vllm:disagg_bytes_total[5m]) > 0
        for: 10m
        labels: {severity: warning, exporter: vllm}
        annotations:
          summary: "{{ $labels.instance }} holds {{ $value }} blocks, but moves nothing"
          description: Look for a frozen server on the same node.

  - name: disagg-sglang
    rules:
      - alert: DisaggTransfersFailing
        expr: increase(sglang:disagg_failed_transfers_total[5m]) > 0
        for: 10m
        labels: {severity: critical, exporter: sglang}
        annotations:
          summary: "Transfers keep failing on {{ $labels.instance }}"
          description: The failed requests' errors say why.

      - alert: DisaggLeasesExpiring
        expr: increase(sglang:disagg_expired_leases_total[5m]) > 0
        for: 10m
        labels: {severity: warning, exporter: sglang}
        annotations:
          summary: "{{ $labels.instance }} keeps getting requests that the other side does not get"
          description: Check the router, and that the decode servers can reach the prefill servers.

      - alert: DisaggLinkFellBack
        expr: increase(sglang:disagg_fallbacks_total[1h]) > 0
        labels: {severity: warning, exporter: sglang}
        annotations:
          summary: "{{ $labels.instance }} has made a link that is slower than it should be"
          description: Its log says why, after "is a fallback".

  - name: disagg-library
    rules:
      - alert: DisaggTransfersFailing
        expr: increase(disagg_failures_total{cause!="cancelled"}[5m]) > 0
        for: 10m
        labels: {severity: critical, exporter: library}
        annotations:
          summary: "Transfers keep failing on {{ $labels.rank }}, as {{ $labels.cause }}"
          description: The failed requests' errors say why.

      - alert: DisaggLeasesExpiring
        expr: increase(disagg_expired_leases_total[5m]) > 0
        for: 10m
        labels: {severity: warning, exporter: library}
        annotations:
          summary: "{{ $labels.rank }} keeps getting requests that the other side does not get"
          description: Check the router, and that the decode ranks can reach the prefill ranks.

      # These series appear with their first event, which `increase` does not see. The second line finds a new series.
      - alert: DisaggLinkFellBack
        expr: |
          increase(disagg_fallbacks_total[1h]) > 0
            or (disagg_fallbacks_total unless disagg_fallbacks_total offset 1h)
        labels: {severity: warning, exporter: library}
        annotations:
          summary: "{{ $labels.rank }} has fallen back to a slower link, over {{ $labels.transport }}"
          description: Its log says why, after "is a fallback".

      - alert: DisaggCacheCorrupted
        expr: |
          increase(disagg_failures_total{cause="corrupt"}[1h]) > 0
            or (disagg_failures_total{cause="corrupt"} unless disagg_failures_total offset 1h)
        labels: {severity: critical, exporter: library}
        annotations:
          summary: "Bytes were altered on their way to or from {{ $labels.rank }}"
          description: The request failed. Check the cards, the cables and the memory of both hosts.

      - alert: DisaggLinksBreaking
        expr: increase(disagg_broken_links_total[15m]) > 2
        labels: {severity: warning, exporter: library}
        annotations:
          summary: "The {{ $labels.transport }} links of {{ $labels.rank }} keep breaking"
          description: Its log says why, after "has broken".

      - alert: DisaggPeersRefused
        expr: increase(disagg_refused_connections_total{cause="untrusted"}[5m]) > 0
        for: 10m
        labels: {severity: warning, exporter: library}
        annotations:
          summary: "{{ $labels.rank }} keeps refusing connections that do not prove the cluster secret"
          description: Its log has the address, after "closed a connection from".

      - alert: DisaggPagesQuarantined
        expr: disagg_quarantined_pages > 0
        for: 5m
        labels: {severity: warning, exporter: library}
        annotations:
          summary: "{{ $value }} pages of {{ $labels.rank }} wait for proof that their sender has stopped"
          description: The rank's snapshot names the sender.
