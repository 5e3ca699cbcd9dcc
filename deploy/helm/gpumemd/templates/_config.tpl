{{/* Values are written as JSON, which for strings, counts and lists of them is TOML too. */}}
{{- define "gpumemd.policy" -}}
{{- range $key, $value := omit . "namespaces" "quota" }}
{{ snakecase $key }} = {{ toJson $value }}
{{- end }}
{{- range $device, $size := .quota }}
quota.{{ toJson $device }} = {{ toJson $size }}
{{- end }}
{{- end -}}

{{- define "gpumemd.config" -}}
host_budget = {{ toJson .Values.hostBudget }}
idle_sleep = {{ toJson .Values.idleSleep }}
spares = {{ toJson .Values.spares }}
log_level = {{ toJson .Values.logLevel }}

[metrics]
address = "{{ .Values.metrics.host }}:{{ int .Values.metrics.port }}"

[defaults]
{{- include "gpumemd.policy" .Values.defaults }}
{{- range $name, $tenant := .Values.tenants }}

[tenants.{{ $name }}]
socket_directory = "/run/gpumemd/tenants/{{ $name }}"
{{- include "gpumemd.policy" $tenant }}
{{- end }}
{{- end -}}
