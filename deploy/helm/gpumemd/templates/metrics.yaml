apiVersion: v1
kind: Service
metadata:
  {{- include "gpumemd.metadata" (list . "-metrics" dict) | nindent 2 }}
spec:
  clusterIP: None
  # A daemon that is down must stay a target, or nothing would alert.
  publishNotReadyAddresses: true
  selector:
    {{- include "gpumemd.selector" . | nindent 4 }}
    app.kubernetes.io/component: daemon
  ports:
    - {name: metrics, port: {{ int .Values.metrics.port }}, targetPort: metrics}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gpumemd.metadata" (list . "" .Values.serviceMonitor.additionalLabels) | nindent 2 }}
spec:
  # The rules and the dashboard count on job="gpumemd" and on a label `node`.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "gpumemd.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- end }}
