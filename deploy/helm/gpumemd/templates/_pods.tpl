{{/* What the two DaemonSets share. */}}

{{- define "gpumemd.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsUser: {{ int .Values.userId }}
  runAsGroup: {{ int .Values.userId }}
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- range $key, $value := pick .Values "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "tolerations" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "gpumemd.imageName" -}}
{{- $repository := required "set image.repository to where you pushed the image of deploy/docker/Dockerfile" .Values.image.repository -}}
{{- printf "%s:%s" $repository (default .Chart.AppVersion .Values.image.tag) -}}
{{- end -}}

{{/* Takes (list $ IMAGE). */}}
{{- define "gpumemd.image" -}}
{{- $ := index . 0 -}}
image: {{ index . 1 | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{- define "gpumemd.confinement" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end -}}

{{- define "gpumemd.hostMount" -}}
- {name: host, mountPath: /run/gpumemd}
{{- end -}}

{{- define "gpumemd.hostVolume" -}}
- name: host
  hostPath: {path: {{ .Values.hostDirectory | quote }}, type: DirectoryOrCreate}
{{- end -}}

{{/* An init container. Takes (list $ NAME COMMAND RESOURCES IMAGE). */}}
{{- define "gpumemd.step" -}}
{{- $ := index . 0 -}}
- name: {{ index . 1 }}
  {{- include "gpumemd.image" (list $ (index . 4)) | nindent 2 }}
  command: {{ index . 2 | toJson }}
  resources: {{ index . 3 | toJson }}
  volumeMounts:
    {{- include "gpumemd.hostMount" $ | nindent 4 }}
  securityContext:
    {{- include "gpumemd.confinement" $ | nindent 4 }}
{{- end -}}

{{/*
The kubelet creates the host's directory for root, so one command runs as root, with one
capability. Below it, the closed directories keep the host's other users from the sockets.
Takes (list $ RESOURCES IMAGE).
*/}}
{{- define "gpumemd.prepare" -}}
{{- $ := index . 0 -}}
{{- $id := int $.Values.userId -}}
{{ include "gpumemd.step" (list $ "own" (list "chown" (printf "%d:%d" $id $id) "/run/gpumemd") (index . 1) (index . 2)) }}
      add: [CHOWN]
    runAsUser: 0
    runAsNonRoot: false
{{ include "gpumemd.step" (list $ "close" (list "install" "-d" "-m" "0700" "/run/gpumemd/node" "/run/gpumemd/tenants") (index . 1) (index . 2)) }}
{{- end -}}

{{/*
Takes (list ALIVE READY), two probes' handlers. One that was taken over from fails both: its pod is
then deleted, or, if the successor has gone instead, it is started again and takes over. Freeing a
whole GPU can keep either process busy for half a minute.
*/}}
{{- define "gpumemd.probes" -}}
startupProbe: {{ merge (dict "periodSeconds" 2 "timeoutSeconds" 10 "failureThreshold" 150) (first .) | toJson }}
readinessProbe: {{ merge (dict "periodSeconds" 10 "timeoutSeconds" 10 "failureThreshold" 4) (last .) | toJson }}
livenessProbe: {{ merge (dict "periodSeconds" 10 "timeoutSeconds" 10 "failureThreshold" 9) (first .) | toJson }}
{{- end -}}
