{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpumemd.metadata" (list . "-dashboard" .Values.dashboard.additionalLabels) | nindent 2 }}
data:
  gpumemd.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
