# Scrapes the prefill and decode pods, and loads the alerts. Merge it into your Prometheus's configuration.
rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: disagg
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [disagg]}
        selectors:
          - {role: pod, label: app=disagg-server}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
