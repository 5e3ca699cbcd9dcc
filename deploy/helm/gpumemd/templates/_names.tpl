{{- define "gpumemd.name" -}}
{{- $name := ternary .Release.Name (printf "%s-gpumemd" .Release.Name) (contains "gpumemd" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "gpumemd.selector" -}}
app.kubernetes.io/name: gpumemd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "gpumemd.labels" -}}
{{ include "gpumemd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes (list $ SUFFIX EXTRA_LABELS). */}}
{{- define "gpumemd.metadata" -}}
{{- $ := index . 0 -}}
name: {{ print (include "gpumemd.name" $) (index . 1) | quote }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- merge (include "gpumemd.labels" $ | fromYaml) (index . 2) | toYaml | nindent 2 }}
{{- end -}}
